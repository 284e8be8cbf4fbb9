"""Messages and progress, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

LOG_SECONDS = 15


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(
    title: str, unit: str, total: int, done: int = 0, warms_up: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the amount done. A log gets a line now and then, not a bar.

    With `warms_up`, the rate counts from the first call: preparation came before it.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = (TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}"))
    started = logged = time.monotonic()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(f"{done}/{total} {unit}", total=total, completed=done)

        def update(completed: float) -> None:
            nonlocal logged, started, done, warms_up
            now = time.monotonic()
            if warms_up and completed < total:
                started, done, warms_up = now, int(completed), False
                bar.update(task, completed=completed, description=f"{done}/{total} {unit}")
            if (rate := (completed - done) / max(now - started, 1e-3)) <= 0 or bar.finished:
                return
            left = timedelta(seconds=round((total - completed) / rate))
            text = f"{int(completed)}/{total} {unit}, {rate:.2f} {unit}/s, {left} left"
            bar.update(task, completed=completed, description=text)
            if not console.is_terminal and (now - logged > LOG_SECONDS or completed >= total):
                logged = now
                say(f"{title}: {text}")

        yield update
