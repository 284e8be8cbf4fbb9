"""Evaluation: hands out tasks to whatever runs them, and writes the report. It loads no torch."""

import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from attrdet.console import progress, say
from attrdet.detectors.config import DetectorConfig, read_config
from attrdet.detectors.rivals import RIVALS, choose
from attrdet.errors import InputError
from attrdet.recipe import names_code, trusted_victim
from attrdet.report.findings import COLUMNS, SCORES
from attrdet.report.metrics import Metrics, aggregate, rival_results, rival_scores, rival_summary
from attrdet.report.page import write_page
from attrdet.stages.contest import Contest
from attrdet.stages.stress import StressTest
from attrdet.stages.tasks import Score, Task, TimeHeatmaps
from attrdet.store.run import METRICS, Run
from attrdet.store.shards import Row

if TYPE_CHECKING:
    import torch

# Given the victim's name and tasks: each task, in any order, with what
# `Evaluator(run, victim, device).work(task)` yields.
RunTasks = Callable[[str | None, Sequence[Task]], Iterable[tuple[Task, Any]]]


def evaluate(
    run: Run, victim: str | None, rivals: str | None, run_tasks: RunTasks, stress: int = 0
) -> Metrics:
    """Writes the files in report/, and returns the metrics. `stress` is a number of photos."""
    named, _ = choose(rivals), run.manifest  # Bad input leaves no lock file behind.
    with run.locked():
        recipe, receipts = run.manifest.recipe, run.complete_receipts()
        detectors, contest = _detectors(run), Contest(run, receipts, named)
        if not (detectors or named or contest.outcomes()):
            raise InputError(f"{run.folder} has no detector; run `attrdet train` first.")
        shards = [index for index, receipt in receipts.items() if receipt.fooled["test"].total()]
        if not shards:
            raise InputError("The test split has no attacked photo; generate from more photos.")
        if named or any(config.design == "default" for config in detectors):
            victim = trusted_victim(recipe.victim, victim)

        trials = StressTest(run, detectors, receipts, stress) if stress else None
        scoring = [Score(config.name, shard) for config in detectors for shard in shards]
        attributions = dict.fromkeys(c.attribution for c in detectors if c.attribution and victim)
        timing = [TimeHeatmaps(attribution, shards[0]) for attribution in attributions]
        tasks: list[Task] = [*contest.extractions(), *timing, *scoring]
        done = dict(_perform("evaluate", run_tasks, victim, tasks))
        for task, (departures, fit) in _perform("fit rivals", run_tasks, victim, contest.fits()):
            contest.record(task, departures, fit)

        scored, outcomes = [row for task in scoring for row in done[task]], contest.outcomes()
        results = aggregate(scored, detectors, recipe.attacks)
        results += [result for outcome in outcomes for result in rival_results(outcome)]
        results.sort(key=lambda result: recipe.attacks.index(result["attack"]))
        if untested := [a for a in recipe.attacks if all(r["attack"] != a for r in results)]:
            say(f"No test photo or no detector for {', '.join(untested)}.")
        metrics = {
            "victim": recipe.victim,
            "split": "test",
            "results": results,
            "rivals": {each.name: rival_summary(each, recipe.attacks) for each in outcomes},
            "seconds_per_image": _costs(
                scored, detectors, {task.attribution: done[task] for task in timing}
            ),
        }
        scored += [row for outcome in outcomes for row in rival_scores(outcome, recipe.attacks)]
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(scored, COLUMNS), sink)
        run.folder.write(SCORES, sink.getvalue())
        run.folder.write(METRICS, json.dumps(metrics, indent=2).encode())
        if trials:
            for strain, found in _perform("stress", run_tasks, victim, trials.pending()):
                trials.record(strain, found)
            trials.publish()
        write_page(run)
    return metrics


def evaluate_in_process(
    run: Run, victim: str | None, device: "torch.device", rivals: str | None = None, stress: int = 0
) -> Metrics:
    """All that the actors would do, without Ray."""
    from attrdet.stages.evaluator import Evaluator

    evaluator = cache(lambda name: Evaluator(run, name, device))

    def run_tasks(name: str | None, tasks: Sequence[Task]) -> Iterator[tuple[Task, Any]]:
        return ((task, value) for task in tasks for value in evaluator(name).work(task))

    return evaluate(run, victim, rivals, run_tasks, stress)


def _detectors(run: Run) -> list[DetectorConfig]:
    detectors = [
        read_config(run.detector(name)).model_copy(update={"name": name})
        for name in run.detector_names()
    ]
    order = {name: place for place, name in enumerate(run.manifest.recipe.attributions)}
    for config in detectors:
        if config.victim_digest != run.manifest.victim_digest:
            raise InputError(f"The detector {config.name} is another victim's; move it away.")
        if config.attribution and config.attribution not in order:
            raise InputError(f"This run has no heat maps for {config.name}; move it away.")
        if config.name in RIVALS or names_code(config.name):
            raise InputError(f"The detector {config.name} has a rival's name; rename its folder.")
    return sorted(detectors, key=lambda config: order.get(config.attribution or "", -1))


def _perform(
    title: str, run_tasks: RunTasks, victim: str | None, tasks: Sequence[Task]
) -> Iterator[tuple[Any, Any]]:
    if not tasks:
        return
    finished, results = set(), run_tasks(victim, tasks)
    with progress(title, "tasks", len(tasks)) as update:
        for task, value in results:
            finished.add(task)
            update(len(finished))
            yield task, value


def _costs(
    scored: Sequence[Row], detectors: Sequence[DetectorConfig], heatmaps: Mapping[str, float]
) -> dict[str, float]:
    """Seconds per image. A detector whose heat maps were not timed has no figure."""
    costs = {}
    for config in detectors:
        seconds = [row["seconds"] for row in scored if row["detector"] == config.name]
        making = heatmaps.get(config.attribution) if config.attribution else 0.0
        if seconds and making is not None:
            costs[config.name] = statistics.median(seconds) + making
    return costs
