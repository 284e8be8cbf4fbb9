"""The actors' classes. torch is imported inside them, never on the driver."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import ray

from attrdet.console import say
from attrdet.farm import metrics
from attrdet.farm.sharing import Witness
from attrdet.farm.watchdog import Beat, Watchdog, end_with_parent


class Worker:
    """Its stage is built at the first call, so that a mistake arrives as that call's error."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self._watchdog = arguments, Watchdog()
        end_with_parent()

    def build(self, *arguments: Any) -> Any:
        raise NotImplementedError

    @cached_property
    def stage(self) -> Any:
        import torch

        # Ray hides the other GPUs from an actor that has one, but none from an actor without.
        gpu = ray.get_gpu_ids() and torch.cuda.is_available()
        return self.build(*self.arguments, torch.device("cuda" if gpu else "cpu"))

    def serve(self, what: str, patience: float, method: str, *arguments: Any) -> Iterator[Beat]:
        """Runs one of the methods below under the watchdog, and logs it for the dashboard."""

        def values() -> Iterator[Any]:
            yield from getattr(self, method)(*arguments) or ()

        started = time.monotonic()
        say(f"{what} began.")
        yield from self._watchdog.follow(what, values(), patience)
        say(f"{what} took {time.monotonic() - started:.1f} s.")

    def start(self, witnesses: Sequence[Witness]) -> None:
        for witness in witnesses:  # Its node may have joined after the others were checked.
            witness.check()
        _ = self.stage

    def ask(self, method: str, *arguments: Any) -> Iterator[Any]:
        yield getattr(self.stage, method)(*arguments)

    def work(self, task: Any) -> Iterator[Any]:
        yield from self.stage.work(task)


class Generator(Worker):
    def build(self, *arguments: Any) -> Any:
        from attrdet.stages.generate import ShardMaker

        maker = ShardMaker(*arguments)
        self._metrics = metrics.Generation(maker.recipe.attacks)
        return maker

    def work(self, task: Any) -> Iterator[Any]:
        started = time.monotonic()
        yield from self.stage.work(task)
        self._metrics.record(self.stage.run.receipt(task.index), time.monotonic() - started)
