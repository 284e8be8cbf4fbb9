"""Named actors that take tasks from a queue on the driver, one at a time each."""

import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from attrdet.console import say
from attrdet.errors import AttrdetError, InputError, gist
from attrdet.farm.actors import Worker
from attrdet.farm.slots import Slots

ATTEMPTS = 3
PLACEMENT_SECONDS = 180
NOT_PLACED = (
    "No worker was placed in time; free some of the cluster's resources and run this again."
)


@dataclass(frozen=True)
class _Job:
    actor: Any
    task: Any = None  # None while the actor waits for its resources.
    attempt: int = 1


class Pool(AbstractContextManager["Pool"]):
    def __init__(self, name: str, kind: type[Worker], arguments: tuple[Any, ...], slots: Slots):
        self._name = f"{name}-{uuid.uuid4().hex[:4]}"  # Ray wants names unique, across reruns too.
        self._class, self._arguments, self._slots = ray.remote(kind), arguments, slots
        self.actors: list[Any] = []
        self._jobs: dict[Any, _Job] = {}
        for _ in range(slots.count):
            self._spawn()

    def __exit__(self, *exception: Any) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the stage on the first actor that is placed."""
        try:
            return ray.get(self._jobs[self._next()].actor.ask.remote(method, *arguments))
        except RayError as error:
            raise explain(error, "A worker's start") from error

    def run(self, tasks: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Each task with each value that its work yields. A failed task starts over."""
        fresh, idle = iter(tasks), deque[Any]()
        retries: deque[_Job] = deque()
        upcoming = next(fresh, None)
        while upcoming is not None or retries or self._busy():
            call = self._next()
            job = self._jobs.pop(call)
            try:
                if job.task is None:
                    ray.get(call)
                    idle.append(job.actor)
                elif (result := next(call, None)) is None:
                    idle.append(job.actor)
                else:
                    value = ray.get(result)
                    self._jobs[call] = job
                    yield job.task, value
            except RayError as error:
                problem = explain(error, f"Work on {job.task}" if job.task else "A worker's start")
                if isinstance(problem, InputError) or job.attempt == ATTEMPTS:
                    raise problem from error
                say(f"{problem} Trying again on a new worker.")
                ray.kill(job.actor)
                self._spawn(1 if job.task else job.attempt + 1)
                if job.task:
                    retries.append(_Job(None, job.task, job.attempt + 1))
            while idle and (retries or upcoming is not None):
                if retries:
                    job = retries.popleft()
                else:
                    job, upcoming = _Job(None, upcoming), next(fresh, None)
                actor = idle.popleft()
                self._jobs[actor.work.remote(job.task)] = _Job(actor, job.task, job.attempt)

    def _spawn(self, attempt: int = 1) -> None:
        actor: Any = self._class.options(
            name=f"{self._name}-{len(self.actors)}",
            num_cpus=self._slots.cpus,
            num_gpus=int(self._slots.gpu),
            runtime_env={"env_vars": self._slots.environment()},
        ).remote(*self._arguments)
        self.actors.append(actor)
        self._jobs[actor.__ray_ready__.remote()] = _Job(actor, attempt=attempt)
        actor.start.remote()  # All load at once. If this fails, so does the next call.

    def _busy(self) -> bool:
        return any(job.task is not None for job in self._jobs.values())

    def _next(self) -> Any:
        deadline = time.monotonic() + PLACEMENT_SECONDS
        while not (ready := ray.wait(list(self._jobs), timeout=1)[0]):
            if not self._busy() and time.monotonic() > deadline:
                raise AttrdetError(NOT_PLACED)
        return ready[0]


def explain(error: BaseException, what: str) -> AttrdetError:
    """Our own error out of Ray's wrapping, or else a sentence that names the cause."""
    cause = getattr(error, "cause", None) or error
    if isinstance(cause, AttrdetError):
        return cause
    return AttrdetError(f"{what} failed ({type(cause).__name__}: {gist(cause)}).")
