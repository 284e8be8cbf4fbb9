import threading
import time

import pytest

from attrdet.errors import AttrdetError, InputError
from attrdet.farm import watchdog
from attrdet.seeds import derive

PATIENCE = 0.1


def follow(work, patience=PATIENCE):
    return list(watchdog.Watchdog().follow("The work", map(work, [0]), patience))


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def test_a_call_that_waits_is_hung_and_named():
    released = threading.Event()

    def blocked_read(_):
        while not released.is_set():
            time.sleep(0.5)

    with pytest.raises(AttrdetError, match=r"The work hung: its worker \w+ in blocked_read"):
        follow(blocked_read)
    released.set()


def test_a_call_that_computes_is_only_slow():
    beats = follow(lambda _: spin(1.2) or "done", patience=0.5)
    assert beats[-1] == ("done",)
    assert set(beats[:-1]) == {()}


def test_a_call_that_computes_for_ever_is_hung(monkeypatch):
    monkeypatch.setattr(watchdog, "BUSY_FACTOR", 0.5)
    released = threading.Event()

    def endless(_):
        while not released.is_set():
            pass

    with pytest.raises(AttrdetError, match="stayed in"):
        follow(endless)
    released.set()


def test_work_that_moves_on_is_never_hung(monkeypatch):
    """It hardly computes, and yields nothing for twice the patience."""

    class Slow:
        def __repr__(self):
            time.sleep(0.1)
            return "slow"

    def work(_):
        for _ in range(6):
            derive(Slow())  # Any of attrdet's functions.
            time.sleep(0.1)
        return "done"

    monkeypatch.setattr(watchdog, "BUSY_FACTOR", 1)
    assert follow(work, patience=0.6)[-1] == ("done",)


def test_a_bad_patience_is_a_mistake(monkeypatch):
    monkeypatch.setenv(watchdog.VARIABLE, "soon")
    with pytest.raises(InputError, match="seconds"):
        watchdog.patience()
