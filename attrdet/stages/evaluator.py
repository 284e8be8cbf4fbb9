"""Does any one task of an evaluation."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from attrdet.stages.detect import Detector
from attrdet.stages.score import ShardScorer
from attrdet.stages.stress import Strain
from attrdet.stages.tasks import Extract, FitRival, Score, Task, TimeHeatmaps
from attrdet.store.run import Run

if TYPE_CHECKING:
    from attrdet.stages.rivals import RivalWorker


class Evaluator:
    def __init__(self, run: Run, victim: str | None, device: torch.device) -> None:
        self.run, self.victim, self.device = run, victim, device
        self.scorer = ShardScorer(run, victim, device)

    @cached_property
    def detector(self) -> Detector:
        precision = self.run.manifest.recipe.precision
        return Detector(self.run.detector("default"), self.victim, precision, self.device)

    @cached_property
    def rivals(self) -> "RivalWorker":
        from attrdet.stages.rivals import RivalWorker  # Only the rivals need scikit-learn.

        return RivalWorker(self.run, self.scorer.victim, self.device)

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
            case Strain():
                from attrdet.stages.stresser import perform

                yield perform(self.run, self.detector, task)
