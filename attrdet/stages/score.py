"""Scores the test rows of one shard with one detector."""

import time
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import torch

from attrdet.attributions import heatmaps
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
        self._warm: set[str] = set()

    def work(self, task: tuple[str, int]) -> Iterator[list[Row]]:
        """Yields once, so that a second attempt can never count a row twice."""
        name, shard = task
        detector, scored = self._detector(name), []
        with self.run.open_shard(shard) as file:
            rows = read_rows(file, "test", detector.config.attack, detector.design.column)
            for batch in batched(rows, chunk_size(self.device)):
                pictures = stack((decode_png(row["picture"]) for row in batch), self.device)
                if name not in self._warm:  # Loading is no part of the cost per image.
                    detector.examine(self.victim, pictures[:1])
                    self._warm.add(name)
                started = time.perf_counter()
                scores = detector.examine(self.victim, pictures).scores.tolist()
                common = {"detector": name, "seconds": (time.perf_counter() - started) / len(batch)}
                scored += [
                    common | {"source": row["source"], "attack": row["attack"], "score": s}
                    for row, s in zip(batch, scores, strict=True)
                ]
        yield scored

    def time_heatmaps(self, attribution: str, shard: int) -> float:
        """Seconds per image, on a few of the shard's."""
        victim, settings = self.victim(), self.run.manifest.recipe.attribution_settings
        with self.run.open_shard(shard) as file:
            rows = islice(read_rows(file, "test", None, "image"), chunk_size(self.device) // 2)
            pixels = stack((decode_png(row["picture"]) for row in rows), self.device)
        classes = victim.predict(pixels)
        heatmaps(victim, [attribution], settings, pixels[:1], classes[:1])[attribution].cpu()
        started = time.perf_counter()
        heatmaps(victim, [attribution], settings, pixels, classes)[attribution].cpu()
        return (time.perf_counter() - started) / len(pixels)

    def _load(self, name: str) -> Trained:
        return Trained(self.run.detector(name), self.device, self.run.manifest.recipe.precision)
