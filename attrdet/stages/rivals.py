"""One process's work for the rivals: a shard's features, or a fit for one attack."""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pyarrow.parquet as pq
import safetensors.torch
import torch
from torch import Tensor

from attrdet.detectors.base import VictimSource
from attrdet.detectors.rivals import Choice
from attrdet.detectors.rivals.base import Features, Pairs, Rival
from attrdet.detectors.rivals.fitting import tune
from attrdet.detectors.rivals.loading import build
from attrdet.errors import InputError
from attrdet.recipe import BENIGN, SPLITS, Split
from attrdet.report.rivals import Fit
from attrdet.seeds import derive, seeded
from attrdet.stages.batching import stack
from attrdet.stages.tasks import Extract, FitRival
from attrdet.store.images import decode_png
from attrdet.store.run import Run
from attrdet.store.shards import Row
from attrdet.victim import to_unit

# Stored beside the features: the shard's rows that they describe, and the time that each took.
ROWS, SECONDS = "_rows", "_seconds"


class RivalWorker:
    def __init__(self, run: Run, victim: VictimSource, device: torch.device) -> None:
        self.run, self.victim, self.device = run, victim, device
        recipe = run.manifest.recipe
        self.attacks = {name: recipe.attack(name) for name in recipe.attacks}
        self._rival = cache(
            partial(build, victim=victim, size=run.manifest.image_size, attacks=self.attacks)
        )
        self._warm: set[Choice] = set()

    def extract(self, task: Extract) -> None:
        rows = self._rows(task.shard, "attack", "split", "image")
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            pictures = list(threads.map(decode_png, (row["image"]["bytes"] for row in rows)))
        pixels = stack(pictures, self.device)
        for choice, file in task.files:
            rival = self._rival(choice)
            apt = {name for name, attack in self.attacks.items() if not rival.objection(attack)}
            places = [
                i
                for i, row in enumerate(rows)
                if apt and row["attack"] in {BENIGN, *apt} and row["split"] in _splits(rival)
            ]
            features = self._features(choice, rival, pixels[places]) if places else {}
            features[ROWS] = torch.tensor(places, dtype=torch.long)
            self.run.folder.write(file, safetensors.torch.save(features))

    def fit(self, task: FitRival) -> tuple[list[str], Fit | str]:
        """The rival's departures, and its fit or the reason that there is none."""
        rival = self._rival(task.rival)
        return rival.departures(), rival.objection(self.attacks[task.attack]) or self._fit(task)

    def _features(self, choice: Choice, rival: Rival, pixels: Tensor) -> dict[str, Tensor]:
        victim = self.victim()

        def of_batch(batch: Tensor) -> dict[str, Tensor]:
            started = time.perf_counter()
            features = victim.finite(lambda: dict(rival.features(to_unit(batch))))
            if not all(len(x) == len(batch) and x.isfinite().all() for x in features.values()):
                raise InputError(
                    f"The rival {choice.name} did not give finite numbers for each image; "
                    "fix it or leave it out."
                )
            features = {name: x.detach().cpu() for name, x in features.items()}
            seconds = (time.perf_counter() - started) / len(batch)
            return features | {SECONDS: torch.full((len(batch),), seconds)}

        if choice not in self._warm:  # Loading is no part of the cost per image.
            of_batch(pixels[:1])
            self._warm.add(choice)
        return _joined(victim.per_batch(of_batch, pixels))

    def _fit(self, task: FitRival) -> Fit | str:
        rival, (rows, features) = self._rival(task.rival), self._gather(task)
        benign = {row["source"]: i for i, row in enumerate(rows) if row["attack"] == BENIGN}
        attacked = {
            split: [i for i, r in enumerate(rows) if r["split"] == split and r["attack"] != BENIGN]
            for split in SPLITS
        }
        if empty := [split for split in _splits(rival) if not attacked[split]]:
            return f"The {empty[0]} split has no photo with this attack."
        seconds = statistics.median(features.pop(SECONDS).tolist())

        def take(places: Sequence[int]) -> Features:
            return {name: x[list(places)].to(self.device) for name, x in features.items()}

        def pairs(places: Sequence[int]) -> Pairs:
            return Pairs(take([benign[rows[i]["source"]] for i in places]), take(places))

        with seeded(derive(self.run.manifest.recipe.seed, task.rival.name, task.attack)):
            train, validation = pairs(attacked["train"]), pairs(attacked["validation"])
            candidates = rival.candidates(train, self.attacks[task.attack])
            tuned = tune(candidates, validation)

        clean = [i for i in benign.values() if rows[i]["split"] == "test"]
        tested = clean + attacked["test"]
        test, started = take(tested), time.perf_counter()
        scores = tuned.candidate.score(test).tolist()
        seconds += (time.perf_counter() - started) / len(tested)
        certified = None
        if certify := tuned.candidate.certify:
            truth = torch.tensor([rows[i]["true_class"] for i in clean], device=self.device)
            certified = float(certify(take(clean), truth, tuned.threshold).double().mean())
        return Fit(
            setting=tuned.candidate.setting,
            threshold=tuned.threshold,
            validation_accuracy=tuned.accuracy,
            certified_accuracy=certified,
            seconds_per_image=seconds,
            scores=[
                (rows[i]["source"], rows[i]["attack"], score)
                for i, score in zip(tested, scores, strict=True)
            ],
        )

    def _gather(self, task: FitRival) -> tuple[list[Row], dict[str, Tensor]]:
        """The benign rows and the attack's, with their features."""
        rows, parts = [], []
        for shard, file in task.files:
            features = safetensors.torch.load(self.run.folder.read(file))
            stored = self._rows(shard, "source", "split", "attack", "true_class")
            stored = [stored[place] for place in features.pop(ROWS).tolist()]
            kept = [i for i, row in enumerate(stored) if row["attack"] in (BENIGN, task.attack)]
            rows += [stored[i] for i in kept]
            parts += [{name: x[kept] for name, x in features.items()}] if kept else []
        return rows, _joined(parts) if parts else {}

    def _rows(self, shard: int, *columns: str) -> list[Row]:
        with self.run.open_shard(shard) as file:
            return pq.ParquetFile(file).read(list(columns)).to_pylist()


def _splits(rival: Rival) -> Sequence[Split]:
    return SPLITS if rival.learns else ("validation", "test")


def _joined(parts: Sequence[Features]) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts]).contiguous() for name in parts[0]}
