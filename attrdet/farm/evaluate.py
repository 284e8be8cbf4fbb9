"""Evaluation: pools of actors do its tasks."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from attrdet.farm.session import Session
from attrdet.report.metrics import Metrics
from attrdet.stages import evaluate as stage
from attrdet.stages.tasks import Task
from attrdet.store.run import Run


def evaluate(
    session: Session,
    run: Run,
    workers: int | None,
    victim: str | None,
    rivals: str | None = None,
    stress: int = 0,
) -> Metrics:
    name = f"evaluate-{posixpath.basename(run.folder.root)}"
    with ExitStack() as pools:

        def run_tasks(victim: str | None, tasks: Sequence[Task]) -> Iterator[tuple[Task, Any]]:
            pools.close()  # Each round of tasks gets as many workers as it can use.
            slots = session.slots(workers, len(tasks))
            from attrdet.farm.evaluator import Evaluator
            from attrdet.farm.pool import Pool

            return pools.enter_context(Pool(name, Evaluator, (run, victim), slots)).run(tasks)

        return stage.evaluate(run, victim, rivals, run_tasks, stress)
