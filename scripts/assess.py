"""Scores a detector through its public API on the test rows of any runs.

    python -m scripts.assess RUN... [--detector DIR] [--no-harmless] [--no-speed] [--adaptive N]

An attacked image counts only if it fools the detector's own victim.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow.parquet as pq
import torch
import typer
from PIL import Image

from attrdet import Detector, Verdict
from attrdet.detectors.config import BUNDLED
from attrdet.recipe import BENIGN
from attrdet.report.metrics import measure
from attrdet.stages.stress import UNBOUNDED, Strain
from attrdet.stages.stresser import Stresser, false_alarms
from attrdet.store.images import decode_png, to_image
from attrdet.store.shards import Row
from scripts.benchmark.measure import best_seconds, fastest_batch, print_table


def assess(
    runs: list[Path],
    detector: Path = BUNDLED,
    split: str = "test",
    harmless: bool = True,
    speed: bool = True,
    adaptive: int = 0,
) -> None:
    judge, by_attack = Detector(detector), defaultdict[str, dict[str, Row]](dict)
    for row in _rows(runs, split):
        by_attack[row["attack"]][row["source"]] = row
    benign = by_attack.pop(BENIGN)
    clean = dict(zip(benign, judge(map(_image, benign.values())), strict=True))
    print_table(
        ["Attack", "Images", "Detected", "Balanced accuracy", "AUROC", "Boxed", "Repaired"],
        *(
            _attack_line(judge, name, list(rows.values()), clean)
            for name, rows in by_attack.items()
        ),
    )
    if harmless:
        photos = ((source, decode_png(row["image"]["bytes"])) for source, row in benign.items())
        print_table(
            ["Benign images", "Flagged", "Of"],
            *([each.kind, each.flagged, each.images] for each in false_alarms(judge, photos)),
        )
    if speed:
        every = [row for rows in (benign, *by_attack.values()) for row in rows.values()]
        sample = list(map(_image, every[::6]))
        exact = Detector(detector, precision="fp32")
        pairs = list(zip(judge(sample), exact(sample), strict=True))
        for field in ("attacked", "predicted_class"):
            same = sum(getattr(a, field) == getattr(b, field) for a, b in pairs)
            print(f"fp32 agrees on `{field}` for {same} of {len(sample)} images.")
        _print_speed(judge, sample[:32])
    if adaptive:
        _print_adaptive(judge, list(benign.values())[:adaptive])


def _print_adaptive(judge: Detector, rows: list[Row]) -> None:
    stresser = Stresser(judge, [(row["source"], decode_png(row["image"]["bytes"])) for row in rows])
    strains = (Strain("adaptive", eps=eps) for eps in (2, 8, UNBOUNDED, None))
    trials = (trial for strain in strains for trial in stresser.perform(strain).trials)
    print_table(
        ["Budget", "Steps", "Beaten", "Beaten at 5% false alarms"],
        *([each.budget, each.steps, each.evaded, each.evaded_strict] for each in trials),
    )


def _rows(runs: list[Path], split: str) -> Iterator[Row]:
    columns = ["source", "attack", "box", "image"]
    for run in runs:
        yield from pq.read_table(
            run / "data", columns=columns, filters=[("split", "=", split)]
        ).to_pylist()


def _image(row: Row) -> Image.Image:
    return to_image(decode_png(row["image"]["bytes"]))


def _attack_line(
    judge: Detector, name: str, rows: list[Row], clean: dict[str, Verdict]
) -> list[object]:
    cases = [
        (row, verdict, clean[row["source"]].predicted_class)
        for row, verdict in zip(rows, judge(map(_image, rows), repair=True), strict=True)
        if verdict.predicted_class != clean[row["source"]].predicted_class
    ]
    scores = [verdict.score for _, verdict, _ in cases]
    result = measure([verdict.score for verdict in clean.values()], scores, judge.config.threshold)
    balanced = (result["tp"] / len(cases) + result["tn"] / len(clean)) / 2
    boxed = [_overlap(row["box"], verdict.box) >= 0.5 for row, verdict, _ in cases if row["box"]]
    repaired = fmean(verdict.repaired_class == before for _, verdict, before in cases)
    shares = [f"{balanced:.2%}", f"{result['auroc']:.4f}", f"{fmean(boxed):.1%}" if boxed else "-"]
    return [name, len(cases), result["tp"], *shares, f"{repaired:.1%}"]


def _overlap(true: list[int], found: tuple[int, ...] | None) -> float:
    """Intersection over union."""
    boxes = np.array([true, found or (0, 0, 0, 0)])
    shared = (boxes[:, 2:].min(0) - boxes[:, :2].max(0)).clip(min=0).prod()
    return shared / ((boxes[:, 2:] - boxes[:, :2]).prod(1).sum() - shared)


def _print_speed(judge: Detector, images: list[Image.Image]) -> None:
    size = judge.config.image_size
    batch = torch.rand(16, 3, size, size, device=judge.device)
    best = fastest_batch(lambda n: judge.victim.reference(batch[:n]), (1, 2, 4, 8, 16))
    print_table(
        ["Work", "Seconds per image"],
        [
            "stock fp32 forward pass",
            best_seconds(lambda: judge.victim.reference(batch[:best]), 5) / best,
        ],
        ["verdict, in a batch", best_seconds(lambda: judge(images), 5) / len(images)],
        ["verdict, alone", best_seconds(lambda: judge(images[0]), 5)],
    )


if __name__ == "__main__":
    typer.run(assess)
