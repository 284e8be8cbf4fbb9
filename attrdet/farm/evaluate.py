"""Evaluation: a pool of actors scores the test split, and the driver aggregates."""

import json
import posixpath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from attrdet.console import progress, say
from attrdet.detectors.config import read_config
from attrdet.errors import InputError
from attrdet.farm.session import Session
from attrdet.recipe import trusted_victim
from attrdet.report.metrics import Result, aggregate
from attrdet.store.run import Run


def evaluate(session: Session, run: Run, workers: int | None, victim: str | None) -> list[Result]:
    """Writes report/metrics.json and report/scores.parquet, and returns the results."""
    recipe, receipts = run.manifest.recipe, run.complete_receipts()
    detectors = [
        read_config(run.detector(name)).model_copy(update={"name": name})
        for name in run.detector_names()
    ]
    if not detectors:
        raise InputError(f"{run.folder} has no detector; run `attrdet train` first.")
    order = {attribution: place for place, attribution in enumerate(recipe.attributions)}
    detectors.sort(key=lambda config: order.get(config.attribution or "", -1))
    for config in detectors:
        if config.victim_digest != run.manifest.victim_digest:
            raise InputError(f"The detector {config.name} is another victim's; move it away.")
    shards = [index for index, receipt in receipts.items() if receipt.fooled["test"].total()]
    if not shards:
        raise InputError("The test split has no attacked photo; generate from more photos.")
    if any(config.design == "default" for config in detectors):
        victim = trusted_victim(recipe.victim, victim)

    tasks = [(config.name, shard) for config in detectors for shard in shards]
    slots = session.slots(workers, len(tasks))
    from attrdet.farm.actors import Scorer
    from attrdet.farm.pool import Pool

    scores: dict[tuple[str, int], list[dict[str, Any]]] = {}
    name = f"evaluate-{posixpath.basename(run.folder.root)}"
    with (
        Pool(name, Scorer, (run, victim), slots) as pool,
        progress("evaluate", "shards", len(tasks)) as update,
    ):
        for task, rows in pool.run(tasks):
            scores[task] = rows
            update(len(scores))
    scored = [row for task in tasks for row in scores[task]]
    results = aggregate(scored, detectors, recipe.attacks)
    results.sort(key=lambda result: recipe.attacks.index(result["attack"]))
    if untested := [a for a in recipe.attacks if all(r["attack"] != a for r in results)]:
        say(f"No test photo or no detector for {', '.join(untested)}.")
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(scored), sink)
    run.folder.write("report/scores.parquet", sink.getvalue())
    metrics = {"victim": recipe.victim, "split": "test", "results": results}
    run.folder.write("report/metrics.json", json.dumps(metrics, indent=2).encode())
    return results
