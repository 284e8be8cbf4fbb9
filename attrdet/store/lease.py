"""A lock for object stores, which have none.

A command writes a claim and then lists the claims: of two commands, at least one sees the other.
It keeps a heartbeat beside its claim. A claim whose heartbeat has stopped is deleted, and since
every write looks for its claim first, an owner that had only been asleep can write no more.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from attrdet.console import say
from attrdet.errors import AttrdetError
from attrdet.store.folder import Folder, StorageError

BEAT_SECONDS = 2.0
LEASE_SECONDS = 20.0
BEAT = ".beat"


def busy(folder: Folder) -> AttrdetError:
    return AttrdetError(f"Another command is writing to {folder}; wait for it.")


@contextmanager
def leased(folder: Folder) -> Iterator[Folder]:
    """Yields the same folder, for which writing fails once the lease is lost."""
    locks, claim, ended = folder / ".locks", uuid.uuid4().hex, threading.Event()

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(StorageError):  # The work itself reports an outage.
                locks.write(claim + BEAT, b"alive")

    locks.write(claim, b"claimed")
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        _outlast_others(folder, locks, claim)
        yield replace(folder, claim=locks.path(claim))
    finally:
        ended.set()
        heart.join(BEAT_SECONDS)
        with suppress(StorageError):  # Then it expires.
            _withdraw(locks, claim)


def _outlast_others(folder: Folder, locks: Folder, own: str) -> None:
    """Ages are by the server's clock, so the machines' clocks need not agree."""
    first, started = _last_signs(locks), time.monotonic()
    signs, told = first, False
    while others := signs.keys() - {own}:
        if own not in signs or any(signs[claim] != first.get(claim) for claim in others):
            raise busy(folder)
        now = first[own] + time.monotonic() - started
        if (left := max(signs[claim] for claim in others) + LEASE_SECONDS - now) <= 0:
            for claim in others:
                _withdraw(locks, claim)
            return
        if not told:
            say(f"Waiting up to {left:.0f} s to see whether another command still uses {folder}.")
            told = True
        time.sleep(BEAT_SECONDS / 4)
        signs = _last_signs(locks)


def _last_signs(locks: Folder) -> dict[str, float]:
    times = {entry.base_name: entry.mtime_ns / 1e9 for entry in locks.entries()}
    return {
        name: times.get(name + BEAT, written)
        for name, written in times.items()
        if not name.endswith(BEAT)
    }


def _withdraw(locks: Folder, claim: str) -> None:
    locks.delete(claim)
    locks.delete(claim + BEAT)
