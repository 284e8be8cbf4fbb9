"""The actors' classes. torch is imported inside them, never on the driver."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import ray


class Worker:
    """Its stage is built at the first call, so that a mistake arrives as that call's error."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def build(self, *arguments: Any) -> Any:
        raise NotImplementedError

    @cached_property
    def stage(self) -> Any:
        import torch

        # Ray hides the other GPUs from an actor that has one, but none from an actor without.
        gpu = ray.get_gpu_ids() and torch.cuda.is_available()
        return self.build(*self.arguments, torch.device("cuda" if gpu else "cpu"))

    def start(self) -> None:
        _ = self.stage

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self.stage, method)(*arguments)

    def work(self, task: Any) -> Iterator[Any]:
        yield from self.stage.work(task)


class Generator(Worker):
    def build(self, *arguments: Any) -> Any:
        from attrdet.stages.generate import ShardMaker

        return ShardMaker(*arguments)


class Scorer(Worker):
    def build(self, *arguments: Any) -> Any:
        from attrdet.stages.score import ShardScorer

        return ShardScorer(*arguments)
