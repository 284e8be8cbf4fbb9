"""`attrdet generate` against the stock pipeline."""

import os
import tempfile
from collections import Counter
from pathlib import Path

from attrdet.console import say
from attrdet.farm.slots import WORKER_ENVIRONMENT
from attrdet.stages.status import status_of
from attrdet.store.folder import Folder
from attrdet.store.run import Run
from scripts.benchmark.measure import Measured, print_table, run_module
from scripts.benchmark.stages import PAPER
from scripts.benchmark.subjects import RANDOM_RESNET101, gather_photos

STOCK, STAGES = "scripts.benchmark.stock", "scripts.benchmark.stages"
AS_A_WORKER = os.environ | WORKER_ENVIRONMENT
PRECISIONS = ("auto", "fp32")


def generate(
    photos: Path | None = None,
    count: int = 16,
    victim: str = "resnet50.tv_in1k",
    offline: bool = False,
) -> None:
    """The paper's three attacks and three attributions. --offline needs no Ray and no download."""
    victim = RANDOM_RESNET101 if offline else victim
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        files = gather_photos(photos, count, scratch / "photos")
        count = len(files)
        batches = run_module(STOCK, victim, scratch).json()
        stock, ours, fooled = [], {}, {}
        # In turn: half of the photos through the stock pipeline, then all through attrdet.
        for precision, half in zip(PRECISIONS, (files[::2], files[1::2]), strict=True):
            stock.append(run_module(STOCK, victim, scratch, *batches, *half))
            out = scratch / precision
            ours[precision] = _ours(victim, precision, scratch / "photos", out, offline)
            fooled[precision] = status_of(Run(Folder.at(out)))["fooled"]
            say(f"stock: {stock[-1].seconds:.0f} s; {precision}: {ours[precision].seconds:.0f} s")
        stages = run_module(STAGES, "stages", victim, "auto", scratch / "photos", env=AS_A_WORKER)

    seconds, successes = Counter[str](), Counter[str]()
    for measured in stock:
        seconds.update(measured.json()["seconds"])
        successes.update(measured.json()["fooled"])
    total = stock[0].seconds + stock[1].json()["seconds"]["all"]  # Its start-up counts once.
    print(f"\n{victim}, {count} photos; stock batch sizes {batches}")
    print_table(
        [
            "Whole command",
            "Seconds",
            "Speed-up",
            "Peak GB",
            *(f"{a} fooled" for a in PAPER.attacks),
        ],
        ["stock", round(total), 1, max(m.gigabytes for m in stock)]
        + [successes[attack] for attack in PAPER.attacks],
        *(
            [
                f"--precision {p}",
                round(m.seconds),
                total / m.seconds,
                m.gigabytes,
                *fooled[p].values(),
            ]
            for p, m in ours.items()
        ),
    )
    rows = []
    for stage, mine in stages.json()["seconds"].items():
        theirs = seconds[stage] / (count if stage in PAPER.attacks else successes.total())
        rows.append([stage, theirs, mine, theirs / mine])
    print_table(["Seconds per image", "Stock", "attrdet", "Speed-up"], *rows)
    gradient, matrix = stages.json()["rates"].values()
    print(
        f"\nA gradient runs at {gradient:.0f} GFLOP/s in {stages.json()['dtype']}: "
        f"{gradient / matrix:.0%} of the matrix rate of {matrix:.0f}."
    )


def _ours(victim: str, precision: str, photos: Path, out: Path, offline: bool) -> Measured:
    if offline:
        return run_module(STAGES, "whole", victim, precision, photos, out, env=AS_A_WORKER)
    flags = [f"--attack={name}" for name in PAPER.attacks]
    flags += [f"--attribution={name}" for name in PAPER.attributions]
    flags += [f"--victim={victim}", f"--precision={precision}"]
    return run_module("attrdet", "generate", photos, "--out", out, *flags)
