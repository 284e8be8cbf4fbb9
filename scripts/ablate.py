"""Trains a run's default detector with each input blanked, and scores the validation split.

python -m scripts.ablate RUN [--epochs N]
"""

from pathlib import Path

import torch

from attrdet.detectors.base import Inputs
from attrdet.detectors.config import DetectorConfig, planned_detectors
from attrdet.detectors.default import DetailDetector
from attrdet.recipe import Split, Training
from attrdet.report.metrics import measure
from attrdet.seeds import derive, seeded
from attrdet.stages.examples import Examples, prepare_examples
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import plan_training
from attrdet.stages.train import calibrate, victim_of
from attrdet.stages.trainer import Trainer
from attrdet.store.folder import Folder
from attrdet.store.run import Run
from attrdet.victim.hardware import default_device
from scripts.benchmark.measure import print_table

WITHOUT = {
    "Nothing": (),
    "Residual": ("residual",),
    "Response": ("response",),
    "Attribution map": ("attribution",),
    "Alignment": ("alignment",),
    "Attribution map and alignment": ("attribution", "alignment"),
}


class Blanked(DetailDetector):
    def __init__(self, config: DetectorConfig, blank: tuple[str, ...]) -> None:
        super().__init__(config)
        self.blank = blank

    def _assess(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return super()._assess({**inputs, **{name: inputs[name] * 0 for name in self.blank}})


def ablate(run_folder: Path, epochs: int = 5) -> None:
    run, ranks = Run(Folder.at(run_folder)), Ranks(default_device())
    recipe = run.manifest.recipe.changed({"training": {"epochs": epochs}})
    (config,), syllabus = planned_detectors(run.manifest), plan_training(run, recipe)
    victim, seed = victim_of(run, recipe.victim, ranks.device), derive(recipe.seed, config.name)

    def examples(split: Split) -> Examples:
        rows = syllabus.rows(split, None, "image")
        return prepare_examples(rows, DetailDetector(config), victim, ranks, seed)

    data = (examples("train"), examples("validation"))
    print_table(
        ["Without", "Pixel attacks missed", "Patches missed", "AUROC"],
        *(
            [name, *trial(config, blank, recipe.training, ranks, *data)]
            for name, blank in WITHOUT.items()
        ),
    )


def trial(
    config: DetectorConfig,
    blank: tuple[str, ...],
    settings: Training,
    ranks: Ranks,
    train: Examples,
    validation: Examples,
) -> list[str]:
    with seeded(0):
        design = Blanked(config, blank).to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    trainer = Trainer(design, settings, "auto", ranks)
    trainer.standardise(train)
    for number in range(settings.epochs):
        trainer.epoch(train, number, 0)
    calibrate(config, scored := trainer.score(validation), settings.false_alarms)
    patch = torch.cat([b["box"].any(1) for b in validation.batches(64, torch.device("cpu"))])
    missed = scored.scores <= config.threshold
    benign, attacked = (scored.scores[scored.attacked == kind].tolist() for kind in (False, True))
    return [
        *(f"{missed[rows].sum()} of {rows.sum()}" for rows in (scored.attacked & ~patch, patch)),
        f"{measure(benign, attacked, 0)['auroc']:.4f}",
    ]


if __name__ == "__main__":
    import typer

    typer.run(ablate)
