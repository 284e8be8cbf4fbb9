"""One round of hardening: retrains a run's default detector with adaptive examples, then attacks
both detectors afresh on validation photos. The new one is saved as RUN/detectors/hardened.

    python -m scripts.harden RUN [--examples 500] [--photos 50]
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, islice
from pathlib import Path

import typer
from torch import Tensor

from attrdet import Detector
from attrdet.recipe import Split, fingerprint
from attrdet.report.metrics import measure
from attrdet.report.stress import Trial
from attrdet.stages.ranks import Ranks
from attrdet.stages.stresser import ROUNDS, Stresser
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
    extra: Callable[[], list[Row]]  # Not called if the detector is trained already.

    def rows(self, split: Split, attack: str | None, picture: str | None) -> Iterator[Row]:
        yield from super().rows(split, attack, picture)
        yield from self.extra() if split == "train" else ()


def harden(run_folder: Path, examples: int = 500, photos: int = 50) -> None:
    run = Run(Folder.at(run_folder))
    recipe, plain = run.manifest.recipe, Detector(run.detector("default"))
    syllabus = plan_training(run, recipe)
    known = list(islice(_benign(syllabus, "train"), examples))
    extra = cache(lambda: list(_adaptive_rows(plain, known)))
    mark = fingerprint(plain.config.weights_digest, examples)
    config = plain.config.model_copy(update={"name": "hardened", "fingerprint": mark})
    planned = replace(syllabus, victim=recipe.victim, detectors=[config])
    extended = Extended(**vars(planned), extra=extra)
    train_detectors(extended, Ranks(plain.device), lambda *_: None, None)
    hardened = Detector(run.detector(config.name))
    print_table(
        ["Detector", "Ordinary attacks missed", "AUROC"],
        *(_ordinary(each, syllabus) for each in (plain, hardened)),
    )
    fresh = list(islice(_benign(syllabus, "validation"), photos))
    old, new = Stresser(plain, fresh), Stresser(hardened, fresh)
    for name, eps in BUDGETS.items():
        stale, afresh = (
            [found for _, found in islice(each.adapt(eps), FRESH_ROUNDS)] for each in (old, new)
        )
        print_table(
            [f"Beaten at {name}", *(f"{n} steps" for n in accumulate(ROUNDS[:FRESH_ROUNDS]))],
            ["default", *(_beaten(old, found) for found in stale)],
            ["hardened, by the same images", *(_beaten(new, found) for found in stale)],
            ["hardened, afresh", *(_beaten(new, found) for found in afresh)],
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


def _ordinary(detector: Detector, syllabus: Syllabus) -> list[str]:
    def scores(label: int) -> list[float]:
        rows = (row for row in syllabus.rows("validation", None, "image") if row["label"] == label)
        return [v.score for v in detector(to_image(decode_png(row["picture"])) for row in rows)]

    benign, attacked = scores(0), scores(1)
    result = measure(benign, attacked, detector.config.threshold)
    return [detector.config.name, f"{result['fn']} of {len(attacked)}", f"{result['auroc']:.4f}"]


def _beaten(stresser: Stresser, attacked: Tensor) -> str:
    trial = stresser.tally(Trial(attack="", budget=""), attacked)
    return f"{trial.evaded} of {trial.tried} ({trial.evaded_strict} at 5%)"


if __name__ == "__main__":
    typer.run(harden)
