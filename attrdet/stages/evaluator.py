"""Does any one task of an evaluation."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from attrdet.stages.score import ShardScorer
from attrdet.stages.tasks import Extract, FitRival, Score, Task, TimeHeatmaps
from attrdet.store.run import Run

if TYPE_CHECKING:
    from attrdet.stages.rivals import RivalWorker


class Evaluator:
    def __init__(self, run: Run, victim: str | None, device: torch.device) -> None:
        self.scorer = ShardScorer(run, victim, device)

    @cached_property
    def rivals(self) -> "RivalWorker":
        from attrdet.stages.rivals import RivalWorker  # Only the rivals need scikit-learn.

        return RivalWorker(self.scorer.run, self.scorer.victim, self.scorer.device)

    def work(self, task: Task) -> Iterator[Any]:
        """Yields once."""
        match task:
            case Score(detector, shard):
                yield from self.scorer.work((detector, shard))
            case TimeHeatmaps(attribution, shard):
                yield self.scorer.time_heatmaps(attribution, shard)
            case Extract():
                self.rivals.extract(task)
                yield True
            case FitRival():
                yield self.rivals.fit(task)
