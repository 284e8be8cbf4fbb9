"""How time and memory grow with workers and with photos."""

import tempfile
from pathlib import Path

from scripts.benchmark.measure import print_table, run_module
from scripts.benchmark.subjects import gather_photos


def scale(photos: Path | None = None, count: int = 48, victim: str = "resnet50.tv_in1k") -> None:
    """The default recipe: one one-core worker, two, and two on ten times the photos."""
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        gather_photos(photos, 10 * count, scratch / "photos")
        for workers, limit in ((1, count), (2, count), (2, 10 * count)):
            flags = {"workers": workers, "cpus": 1, "limit": limit, "victim": victim}
            flags["out"] = scratch / f"{workers}-{limit}"
            options = (f"--{flag}={value}" for flag, value in flags.items())
            measured = run_module("attrdet", "generate", scratch / "photos", *options)
            seconds = measured.seconds
            rows.append([workers, limit, round(seconds), seconds / limit, measured.gigabytes])
    print_table(["Workers", "Photos", "Seconds", "Seconds per photo", "Peak GB"], *rows)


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
