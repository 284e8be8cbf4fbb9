"""How time and memory grow with workers and with photos."""

import tempfile
from pathlib import Path

from scripts.benchmark.measure import print_table, run_module
from scripts.benchmark.subjects import gather_photos


def scale(
    photos: Path | None = None,
    count: int = 48,
    victim: str = "resnet50.tv_in1k",
    large_victim: str = "resnet18.tv_in1k",
    attack: str | None = None,
    growth: bool = True,
) -> None:
    """One one-core worker against two, then ten times the photos."""
    cases = (
        (victim, 1, count),
        (victim, 2, count),
        *((large_victim, 2, n * count) for n in (1, 10) if growth),
    )
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        gather_photos(photos, 10 * count, scratch / "photos")
        for number, (model, workers, limit) in enumerate(cases):
            out = scratch / str(number)
            flags = {"workers": workers, "cpus": 1, "limit": limit, "victim": model, "out": out}
            flags |= {"attack": attack} if attack else {}
            options = (f"--{flag}={value}" for flag, value in flags.items())
            measured = run_module("attrdet", "generate", scratch / "photos", *options)
            # From the plan, which is written once the victim has loaded, to the last receipt.
            last = max(file.stat().st_mtime for file in (out / "receipts").iterdir())
            each = (last - (out / "plan.parquet").stat().st_mtime) / limit
            rows.append([model, workers, limit, measured.seconds, each, measured.gigabytes])
    header = ["Victim", "Workers", "Photos", "Whole command, s", "Per photo after start-up, s"]
    print_table([*header, "Peak GB"], *rows)


def plan(count: int = 1_300_000) -> None:
    """Plans a run over empty files in 1,000 class folders, and times --help and status on it."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for number in range(1000):
            folder = scratch / "photos" / f"n{number:08d}"
            folder.mkdir(parents=True)
            for index in range(number, count, 1000):
                (folder / f"{folder.name}_{index}.JPEG").touch()
        planning = run_module("scripts.benchmark.planning", scratch / "photos", scratch / "run")
        print_table(
            ["Command", "Seconds", "Peak GB"],
            [f"planning {count} photos", planning.seconds, planning.json()],
            ["attrdet --help", run_module("attrdet", "--help").seconds, ""],
            ["attrdet status", run_module("attrdet", "status", scratch / "run").seconds, ""],
        )
