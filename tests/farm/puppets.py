"""A worker that loads no torch and misbehaves on request, and a driver for it."""

import os
import signal
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import ray

from attrdet.farm.actors import Worker
from attrdet.farm.pool import Pool
from attrdet.farm.session import Session


@dataclass(frozen=True)
class Trick:
    """Calls `action` on the worker in the first `times` attempts, which it counts in `folder`."""

    folder: Path
    action: object
    times: int = 1

    def __str__(self):
        return "the trick"

    def __call__(self):
        (self.folder / f"attempt-{os.getpid()}").touch()
        if self.attempts <= self.times:
            self.action()
        return ray.get_runtime_context().get_node_id()

    @property
    def attempts(self):
        return len(list(self.folder.glob("attempt-*")))


class Stage:
    def work(self, task):
        yield task() if callable(task) else task

    def call(self, trick):
        return trick()


class Puppet(Worker):
    stage = Stage()


def crash():
    os._exit(1)


def sleep():
    time.sleep(600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def scribble(folder):
    """Writes for ever, under its process's number, where its code came from."""
    while True:
        Path(folder, str(os.getpid())).write_text(__file__)
        time.sleep(0.05)


def drive(address, folder):
    with Session(address) as session:
        session.imports.append(f"{__name__}:Puppet")
        with Pool("test", Puppet, (), session.slots(1, 1)) as pool:
            list(pool.run([partial(scribble, folder)]))
