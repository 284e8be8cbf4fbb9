"""One round of hardening: retrains a run's default detector with adaptive examples, then attacks
both detectors afresh on validation photos. The new one is saved as RUN/detectors/hardened.

    python -m scripts.harden RUN [--photos 50]
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import typer
from torch import Tensor

from attrdet import Detector
from attrdet.recipe import Split, fingerprint
from attrdet.report.stress import Trial
from attrdet.stages.ranks import Ranks
from attrdet.stages.stresser import Stresser
from attrdet.stages.syllabus import Syllabus, plan_training
from attrdet.stages.train import train_detectors
from attrdet.store.folder import Folder
from attrdet.store.images import Pixels, decode_png, encode_png, to_image
from attrdet.store.run import Run
from attrdet.store.shards import Row
from scripts.benchmark.measure import print_table

BUDGETS = {"2/255": 2, "8/255": 8, "patch": None}
TRAINING_ROUNDS, FRESH_ROUNDS = 1, 4  # 10 and 100 steps.


@dataclass(frozen=True)
class Extended(Syllabus):
    extra: list[Row]

    def rows(self, split: Split, attack: str | None, picture: str | None) -> Iterator[Row]:
        yield from super().rows(split, attack, picture)
        yield from self.extra if split == "train" else ()


def harden(run_folder: Path, photos: int = 50) -> None:
    run = Run(Folder.at(run_folder))
    recipe, plain = run.manifest.recipe, Detector(run.detector("default"))
    syllabus = plan_training(run, recipe)
    extra = list(_adaptive_rows(plain, list(_benign(syllabus, "train"))))
    mark = fingerprint(plain.config.weights_digest)
    config = plain.config.model_copy(update={"name": "hardened", "fingerprint": mark})
    planned = replace(syllabus, victim=recipe.victim, detectors=[config])
    extended = Extended(**vars(planned), extra=extra)
    train_detectors(extended, Ranks(plain.device), lambda *_: None, None)
    fresh = list(islice(_benign(syllabus, "validation"), photos))
    print_table(
        ["Detector", "Ordinary attacks missed", *(f"Beaten at {name}" for name in BUDGETS)],
        _line(plain, syllabus, fresh),
        _line(Detector(run.detector(config.name)), syllabus, fresh),
    )


def _benign(syllabus: Syllabus, split: Split) -> Iterator[tuple[str, Pixels]]:
    rows = syllabus.rows(split, None, "image")
    return ((row["source"], decode_png(row["picture"])) for row in rows if not row["label"])


def _adaptive_rows(detector: Detector, photos: list[tuple[str, Pixels]]) -> Iterator[Row]:
    """Each photo meets one of the budgets."""
    for first, eps in enumerate(BUDGETS.values()):
        stresser = Stresser(detector, photos[first :: len(BUDGETS)])
        *_, (_, found) = islice(stresser.adapt(eps), TRAINING_ROUNDS)
        fooled = detector.victim.predict(found) != stresser.classes
        for before, after in zip(stresser.pixels[fooled].cpu(), found[fooled].cpu(), strict=True):
            box = None if eps else _extent((before != after).any(0))
            yield {"label": 1, "box": box, "picture": encode_png(after.numpy())}


def _extent(mask: Tensor) -> list[int]:
    places = mask.nonzero().flip(1)
    return [*places.amin(0).tolist(), *(places.amax(0) + 1).tolist()]


def _line(detector: Detector, syllabus: Syllabus, photos: list[tuple[str, Pixels]]) -> list[str]:
    rows = (row for row in syllabus.rows("validation", None, "image") if row["label"])
    missed = [not v.attacked for v in detector(to_image(decode_png(r["picture"])) for r in rows)]
    cells, stresser = [f"{sum(missed)} of {len(missed)}"], Stresser(detector, photos)
    for eps in BUDGETS.values():
        *_, (_, found) = islice(stresser.adapt(eps), FRESH_ROUNDS)
        trial = stresser.tally(Trial(attack="", budget=""), found)
        cells.append(f"{trial.evaded} of {trial.tried} ({trial.evaded_strict} at 5%)")
    return [detector.config.name, *cells]


if __name__ == "__main__":
    typer.run(harden)
