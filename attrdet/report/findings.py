"""All that a run's files say about its detectors, read once for the page."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from attrdet.detectors.config import DetectorConfig, read_config
from attrdet.errors import InputError
from attrdet.recipe import BENIGN
from attrdet.report.metrics import Result
from attrdet.report.stress import STRESS, Stress
from attrdet.store.receipt import Receipt
from attrdet.store.run import METRICS, Run

SCORES = "report/scores.parquet"
COLUMNS = pa.schema(
    dict.fromkeys(("detector", "source", "attack", "fitted_for"), pa.string())
    | {"score": pa.float64()}
)


@dataclass
class Findings:
    run: Run

    @cached_property
    def metrics(self) -> dict[str, Any]:
        if not self.run.folder.exists(METRICS):
            raise InputError(f"{self.run.folder} has no figures; run `attrdet evaluate` first.")
        return json.loads(self.run.folder.read(METRICS))

    @property
    def results(self) -> list[Result]:
        return self.metrics["results"]

    @property
    def rivals(self) -> dict[str, dict[str, Any]]:
        return self.metrics.get("rivals", {})

    @cached_property
    def detectors(self) -> dict[str, DetectorConfig]:
        """The run's own, with `default` first."""
        names = dict.fromkeys(r["detector"] for r in self.results)
        ours = sorted((n for n in names if n not in self.rivals), key=lambda n: n != "default")
        return {name: read_config(self.run.detector(name)) for name in ours}

    @cached_property
    def leading(self) -> list[Result]:
        """For each attack, the result that the verdict rests on. The test split has no say."""

        def rank(result: Result) -> tuple[bool, float]:
            name = result["detector"]
            return name == "default", self.detectors[name].validation_accuracy

        ours = [r for r in self.results if r["detector"] in self.detectors]
        groups = ([r for r in ours if r["attack"] == a] for a in self.attacks)
        return [max(group, key=rank) for group in groups if group]

    @property
    def attacks(self) -> list[str]:
        tested = {result["attack"] for result in self.results}
        return [attack for attack in self.run.manifest.recipe.attacks if attack in tested]

    @cached_property
    def receipts(self) -> dict[int, Receipt]:
        return self.run.receipts()

    @cached_property
    def total(self) -> Receipt:
        return Receipt.total(self.receipts.values())

    @cached_property
    def stress(self) -> Stress | None:
        """None also where it is about weights or a threshold that have been replaced since."""
        if not self.run.folder.exists(STRESS):
            return None
        stress = Stress.model_validate_json(self.run.folder.read(STRESS))
        config = self.detectors.get(stress.detector)
        judged_by = (stress.weights_digest, stress.threshold)
        return stress if config and (config.weights_digest, config.threshold) == judged_by else None

    @cached_property
    def histories(self) -> dict[str, list[dict[str, float]]]:
        histories = {}
        for name, config in self.detectors.items():
            if self.run.folder.exists(path := f"logs/{name}/history.json"):
                record = json.loads(self.run.folder.read(path))
                if record["fingerprint"] == config.fingerprint:
                    histories[name] = record["epochs"]
        return histories

    @cached_property
    def _scores(self) -> pa.Table:
        with self.run.folder.open(SCORES) as file:
            return pq.read_table(file, schema=COLUMNS)

    def scores(self, detector: str, attack: str) -> pa.Table:
        return self._scores.filter(
            (pc.field("detector") == detector) & (pc.field("attack") == attack)
        )

    def pairs(self, result: Result) -> tuple[pa.Table, pa.Table]:
        """The benign and the attacked rows that a result was measured on."""
        fitted = pc.field("fitted_for").is_null() | (pc.field("fitted_for") == result["attack"])
        benign, attacked = (
            self.scores(result["detector"], attack).filter(fitted)
            for attack in (BENIGN, result["attack"])
        )
        return benign.filter(pc.is_in(benign["source"], attacked["source"])), attacked

    @cached_property
    def clean(self) -> dict[str, tuple[int, int]]:
        """By detector: how many benign test photos it flagged, and of how many."""
        counts = {}
        for name, config in self.detectors.items():
            scores = self.scores(name, BENIGN)["score"].to_numpy()
            counts[name] = int((scores > config.threshold).sum()), len(scores)
        return counts
