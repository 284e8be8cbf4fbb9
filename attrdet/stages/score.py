"""Scores the test rows of one shard with one detector."""

from collections.abc import Iterator
from functools import lru_cache

import torch

from attrdet.detectors.trained import Trained
from attrdet.stages.batching import batched, chunk_size, stack
from attrdet.stages.train import victim_of
from attrdet.store.images import decode_png
from attrdet.store.run import Run
from attrdet.store.shards import Row, read_rows


class ShardScorer:
    def __init__(self, run: Run, victim: str | None, device: torch.device) -> None:
        self.run, self.device = run, device
        self.victim = victim_of(run, victim, device)
        self._detector = lru_cache(maxsize=1)(self._load)

    def work(self, task: tuple[str, int]) -> Iterator[list[Row]]:
        """Yields once, so that a second attempt can never count a row twice."""
        name, shard = task
        detector, scored = self._detector(name), []
        with self.run.open_shard(shard) as file:
            rows = read_rows(file, "test", detector.config.attack, detector.design.column)
            for batch in batched(rows, chunk_size(self.device)):
                pictures = stack((decode_png(row["picture"]) for row in batch), self.device)
                scores = detector.examine(self.victim, pictures).scores.tolist()
                scored += [
                    {"detector": name, "source": row["source"], "attack": row["attack"], "score": s}
                    for row, s in zip(batch, scores, strict=True)
                ]
        yield scored

    def _load(self, name: str) -> Trained:
        return Trained(self.run.detector(name), self.device, self.run.manifest.recipe.precision)
