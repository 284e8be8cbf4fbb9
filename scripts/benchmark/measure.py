"""Clocks, memory and tables."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch


@dataclass(frozen=True)
class Measured:
    seconds: float
    gigabytes: float
    stdout: str

    def json(self) -> Any:
        return json.loads(self.stdout.splitlines()[-1])


def run_module(module: str, *arguments: object, env: dict[str, str] | None = None) -> Measured:
    """Runs `python -m module`. Its memory is the peak PSS of its whole process tree."""
    with tempfile.TemporaryFile("w+") as stdout:
        started, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", module, *map(str, arguments)]
        process = psutil.Popen(command, stdout=stdout, env=env)
        while True:
            try:
                if process.wait(timeout=5) != 0:
                    raise subprocess.CalledProcessError(process.returncode, command)
                break
            except psutil.TimeoutExpired:
                with suppress(psutil.Error):
                    tree = [process, *process.children(recursive=True)]
                    peak = max(peak, sum(each.memory_full_info().pss for each in tree))
        seconds = time.perf_counter() - started
        stdout.seek(0)
        return Measured(seconds, peak / 1e9, stdout.read())


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(defaultdict[str, float]):
    """Seconds by name."""

    def __init__(self) -> None:
        super().__init__(float)

    @contextmanager
    def time(self, name: str) -> Iterator[None]:
        started = now()
        yield
        self[name] += now() - started


def best_seconds(function: Callable[[], object], repeats: int = 2) -> float:
    """After one call to warm up."""
    function()
    times = []
    for _ in range(repeats):
        started = now()
        function()
        times.append(now() - started)
    return min(times)


def fastest_batch(step: Callable[[int], object], sizes: Sequence[int]) -> int:
    """The size with the least time per image, of those that fit in memory."""
    times = {}
    with suppress(torch.OutOfMemoryError):
        for size in sizes:
            times[size] = best_seconds(lambda size=size: step(size)) / size  # type: ignore[misc]
    return min(times, key=times.__getitem__)


def print_table(*rows: Sequence[object]) -> None:
    header, *body = rows
    print()
    for row in (header, ["---"] * len(header), *body):
        print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in row), "|")
    sys.stdout.flush()
