"""Tells hung work from slow work, by watching it rather than by timing it."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

import psutil

from attrdet.errors import AttrdetError, InputError

VARIABLE = "ATTRDET_PATIENCE"
DEFAULT_PATIENCE = 120
BUSY_FACTOR = 30  # A call that computes gets so many times the patience of one that only waits.
IDLE_SHARE = 0.05  # Of one core. Ray's own threads take less.

Beat = tuple[()] | tuple[Any]  # A mere sign of life, or one that carries a value.


def patience() -> float:
    """For how many seconds one call may wait before it counts as hung."""
    text = os.environ.get(VARIABLE, str(DEFAULT_PATIENCE))
    if not text.isdecimal() or not int(text):
        raise InputError(f"{VARIABLE} is {text!r}; set it to a whole number of seconds.")
    return int(text)


def hung(what: str, how: str) -> AttrdetError:
    return AttrdetError(f"{what} hung: {how}; if it was only slow, raise {VARIABLE} (seconds).")


def end_with_parent() -> None:
    """A worker whose Ray was killed would go on writing, where no init process reaps that Ray."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def _cpu_seconds() -> float:
    """Of this process and its children, which a user's code may compute in."""
    seconds = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds


class Watchdog:
    """Slow work moves on through attrdet's code. Hung work stays inside one call that it made."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # Always the same one: torch keeps state per thread.
        self._id = self._thread.submit(threading.get_ident).result()

    def follow(self, what: str, values: Iterator[Any], patience: float) -> Iterator[Beat]:
        while True:
            step = self._thread.submit(lambda: list(islice(values, 1)))
            yield from self._watch(what, step, patience)
            if not step.result():
                return
            yield (step.result()[0],)

    def _watch(self, what: str, step: Future[Any], patience: float) -> Iterator[Beat]:
        place, spent = None, 0.0
        moved = computed = time.monotonic()
        while wait([step], min(5, patience / 8)).not_done:
            now, cpu, before, place = time.monotonic(), _cpu_seconds(), place, self._place()
            if place != before:
                moved = now
            if place != before or abs(cpu - spent) > IDLE_SHARE * patience:
                computed, spent = now, cpu
            if (idle := now - computed > patience) or now - moved > BUSY_FACTOR * patience:
                stack = traceback.extract_stack(self._frame())
                print("".join(stack.format()), file=sys.stderr, flush=True)
                where = f"{stack[-1].name} ({stack[-1].filename}:{stack[-1].lineno})"
                verb = "waited" if idle else "stayed"
                raise hung(what, f"its worker {verb} in {where} for {now - moved:.0f} s")
            yield ()

    def _frame(self) -> FrameType:
        return sys._current_frames()[self._id]

    def _place(self) -> list[tuple[int, int]]:
        return [
            (id(frame), frame.f_lasti)
            for frame, _ in traceback.walk_stack(self._frame())
            if frame.f_globals.get("__name__", "").startswith("attrdet.")
        ]
