"""One rank's part in training a run's detectors, with checkpoints and logs."""

import json
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path

import safetensors.torch
import torch

from attrdet.detectors import trained
from attrdet.detectors.base import VictimSource
from attrdet.detectors.calibration import Calibration, tolerant_threshold
from attrdet.detectors.config import CONFIG, DetectorConfig, read_config
from attrdet.errors import InputError
from attrdet.recipe import Split
from attrdet.seeds import derive, seeded
from attrdet.stages.checkpoint import Checkpoint, Epoch
from attrdet.stages.examples import Examples, prepare_examples
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import Syllabus
from attrdet.stages.trainer import Scored, Trainer
from attrdet.store.run import Run
from attrdet.victim import Victim

# Every rank calls it after each epoch; the first sometimes passes a checkpoint's folder.
Report = Callable[[Epoch, Path | None], None]


def victim_of(run: Run, name: str | None, device: torch.device) -> VictimSource:
    @cache
    def load() -> Victim:
        assert name is not None
        manifest = run.manifest
        victim = Victim.load(name, manifest.image_size, manifest.recipe.precision, device)
        return victim.expect(manifest.victim_digest)

    return load


def train_detectors(syllabus: Syllabus, ranks: Ranks, report: Report, resume: Path | None) -> None:
    victim = victim_of(syllabus.run, syllabus.victim, ranks.device)
    for config in syllabus.detectors:
        folder = syllabus.run.detector(config.name)
        saved = folder.exists(CONFIG) and read_config(folder).fingerprint == config.fingerprint
        if ranks.total(torch.tensor(saved)) == 0:  # Else it was finished before a restart.
            _train(syllabus, config, victim, ranks, report, resume)


def _train(
    syllabus: Syllabus,
    config: DetectorConfig,
    victim: VictimSource,
    ranks: Ranks,
    report: Report,
    resume: Path | None,
) -> None:
    recipe, run = syllabus.recipe, syllabus.run
    seed = derive(recipe.seed, config.name)
    with seeded(seed):
        design = trained.build(config, ranks.device)
    trainer = Trainer(design, recipe.training, recipe.precision, ranks)
    state = Checkpoint(config.fingerprint)

    def examples(split: Split) -> closing[Examples]:
        rows = syllabus.rows(split, config.attack, design.column)
        return closing(prepare_examples(rows, design, victim, ranks, seed))

    with examples("train") as train, examples("validation") as validation:
        trainer.standardise(train)
        if resume:
            state.restore(resume, trainer)
        size = float(ranks.total(torch.tensor(len(train))))
        checkpointed = time.monotonic()
        for number in range(len(state.history), recipe.training.epochs):
            started = time.monotonic()
            loss = trainer.epoch(train, number, seed)
            if not math.isfinite(loss):
                raise InputError(f"Training {config.name} diverged; lower its learning_rate.")
            rate = size / (time.monotonic() - started)
            scored = trainer.score(validation)
            epoch = {
                "epoch": number + 1,
                "train_loss": loss,
                "validation_loss": scored.loss(),
                "validation_accuracy": scored.accuracy(),
                "images_per_second": rate,
            }
            state.record(epoch, trainer)
            with tempfile.TemporaryDirectory(prefix="attrdet-") as scratch:
                due = time.monotonic() - checkpointed >= recipe.training.checkpoint_seconds
                if ranks.index == 0:
                    _log(run, config, state.history)
                    if due:
                        state.save(Path(scratch), trainer)
                report(epoch, Path(scratch) if due and ranks.index == 0 else None)
                checkpointed = time.monotonic() if due else checkpointed
        config.epoch = int(state.best["epoch"])
        config.validation_accuracy = state.best["validation_accuracy"]
        if config.design == "default":  # The paper's keep the threshold of even odds.
            design.load_state_dict(state.best_weights)
            calibrate(config, trainer.score(validation), recipe.training.false_alarms)
    if ranks.index == 0:
        trained.save(run.detector(config.name), config, safetensors.torch.save(state.best_weights))


def calibrate(config: DetectorConfig, validation: Scored, rate: float) -> None:
    clean = validation.scores[~validation.attacked & ~validation.changed].tolist()
    changed = validation.scores[validation.changed].tolist()
    config.threshold = tolerant_threshold(clean, changed, rate)
    config.calibration = Calibration.on(clean, rate)


def _log(run: Run, config: DetectorConfig, history: list[Epoch]) -> None:
    """Rewritten whole each time, so a resumed training leaves no epoch twice."""
    from tensorboardX import SummaryWriter

    with tempfile.TemporaryDirectory(prefix="attrdet-") as scratch:
        with SummaryWriter(scratch) as writer:
            for epoch in history:
                for name in epoch.keys() - {"epoch"}:
                    writer.add_scalar(name, epoch[name], int(epoch["epoch"]))
        events = next(Path(scratch).iterdir()).read_bytes()
    run.folder.write(f"logs/{config.name}/events.out.tfevents", events)
    record = {"fingerprint": config.fingerprint, "epochs": history}
    run.folder.write(f"logs/{config.name}/history.json", json.dumps(record, indent=1).encode())
