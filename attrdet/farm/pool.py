"""Named actors that take tasks from a queue on the driver, one at a time each."""

import itertools
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from attrdet.console import say
from attrdet.errors import AttrdetError, InputError
from attrdet.farm import metrics, nodes, watchdog
from attrdet.farm.actors import Worker
from attrdet.farm.failures import ATTEMPTS, explain
from attrdet.farm.slots import Slots

LOOK_SECONDS = 1  # Between looks for new nodes and silent workers.
START_FACTOR = 15  # Of patience: starting may be one long download.


@dataclass(frozen=True)
class _Job:
    """A call of one of the worker's methods."""

    method: str
    arguments: tuple[Any, ...] = ()
    name: str = "start"
    attempt: int = 1

    @property
    def own(self) -> bool:
        """Whether it belongs to its actor, rather than to the queue."""
        return self.method in ("place", "start")

    def __str__(self) -> str:
        return f"Work on {self.name}" if self.method == "work" else "A worker's start"


@dataclass
class _Call:
    actor: Any
    job: _Job
    patience: float
    heard: float = field(default_factory=time.monotonic)


class Pool(AbstractContextManager["Pool"]):
    """Replaces actors that die or hang, and adds actors while nodes join and work is waiting."""

    def __init__(self, name: str, kind: type[Worker], arguments: tuple[Any, ...], slots: Slots):
        unique = f"{name}-{uuid.uuid4().hex[:4]}"  # Ray wants names unique, across reruns too.
        self._names = (f"{unique}-{number}" for number in itertools.count())
        self._class, self._arguments, self._slots = ray.remote(kind), arguments, slots
        self._stage, self._patience = name.partition("-")[0], watchdog.patience()
        self.actors: list[Any] = []
        self._idle: deque[Any] = deque()
        self._calls: dict[Any, _Call] = {}
        self._queue: deque[_Job] = deque()
        self._looked = self._served = time.monotonic()
        for _ in range(slots.count):
            self._spawn()

    def __exit__(self, *exception: Any) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the stage on the first actor that has started."""
        *_, (_, answer) = self._serve(iter([_Job("ask", (method, *arguments), method)]))
        return answer

    def run(self, tasks: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        """Each task with each value that its work yields. A failed task starts over."""
        for job, value in self._serve(_Job("work", (task,), str(task)[:60]) for task in tasks):
            yield job.arguments[0], value

    def _serve(self, jobs: Iterator[_Job]) -> Iterator[tuple[_Job, Any]]:
        self._served = time.monotonic()
        while True:
            wanted = len(self._idle) + 1 - len(self._queue)  # One more, to know if work is waiting.
            self._queue.extend(itertools.islice(jobs, max(0, wanted)))
            while self._idle and self._queue:
                self._call(self._idle.popleft(), self._queue.popleft())
            if not self._queue and all(call.job.own for call in self._calls.values()):
                return
            for stream in ray.wait(list(self._calls), timeout=LOOK_SECONDS)[0]:
                yield from self._receive(stream)
            if time.monotonic() - self._looked >= LOOK_SECONDS:
                self._end_the_silent()
                self._grow()
                self._mind_placement()
                self._looked = time.monotonic()

    def _receive(self, stream: Any) -> Iterator[tuple[_Job, Any]]:
        call = self._calls.pop(stream)
        try:
            if call.job.method == "place":
                ray.get(stream)
                start = replace(call.job, method="start", arguments=(self._slots.witnesses,))
                self._call(call.actor, start)
                return
            if (message := next(stream, None)) is None:
                self._idle.append(call.actor)
                return
            values = ray.get(message)
        except RayError as error:
            self._fail(call, explain(error, str(call.job)))
            return
        self._calls[stream] = replace(call, heard=time.monotonic())
        yield from ((call.job, value) for value in values)

    def _fail(self, call: _Call, problem: AttrdetError) -> None:
        job = call.job
        metrics.failed(self._stage)
        if isinstance(problem, InputError) or job.attempt == ATTEMPTS:
            raise problem
        say(f"{problem} Trying again on a new worker.")
        ray.kill(call.actor)
        self.actors.remove(call.actor)
        self._spawn(job.attempt + 1 if job.own else 1)
        if not job.own:
            self._queue.appendleft(replace(job, attempt=job.attempt + 1))
        while self._idle:  # Those of a lost node would each use up one of the job's attempts.
            self._place(self._idle.popleft())

    def _spawn(self, attempt: int = 1) -> None:
        actor: Any = self._class.options(
            name=next(self._names),
            num_cpus=self._slots.cpus,
            num_gpus=int(self._slots.gpu),
            runtime_env={"env_vars": self._slots.environment()},
        ).remote(*self._arguments)
        self.actors.append(actor)
        self._place(actor, attempt)

    def _place(self, actor: Any, attempt: int = 1) -> None:
        """Waits, for however long, until the actor has its resources and answers."""
        job = _Job("place", attempt=attempt)
        self._calls[actor.__ray_ready__.remote()] = _Call(actor, job, float("inf"))

    def _call(self, actor: Any, job: _Job) -> None:
        # More with each attempt, so that slow storage gets through in the end.
        patience = self._patience * job.attempt * (START_FACTOR if job.own else 1)
        serve = actor.serve.options(name=job.name)
        stream = serve.remote(str(job), patience, job.method, *job.arguments)
        self._calls[stream] = _Call(actor, job, patience)

    def _end_the_silent(self) -> None:
        """A worker reports its own hangs, unless its whole process or node has frozen."""
        for stream, call in list(self._calls.items()):
            silence = time.monotonic() - call.heard
            if silence > call.patience and not ray.wait([stream], timeout=0)[0]:
                del self._calls[stream]
                how = f"its worker gave no sign of life for {silence:.0f} s"
                self._fail(call, watchdog.hung(str(call.job), how))

    def _grow(self) -> None:
        waiting = any(job.method == "work" for job in self._queue)
        if not waiting or len(self.actors) >= self._slots.most:
            return
        count = min(self._slots.most, self._slots.room(nodes.alive()))
        if count > len(self.actors):
            while len(self.actors) < count:
                self._spawn()
            say(f"The cluster has more room: running on {count} workers.")

    def _mind_placement(self) -> None:
        now = time.monotonic()
        if self._idle or any(call.job.method != "place" for call in self._calls.values()):
            self._served = now
        elif now - self._served > nodes.PLACEMENT_SECONDS:
            raise AttrdetError(nodes.NOT_PLACED)
        elif self._looked - self._served <= nodes.PLACEMENT_SECONDS / 10 < now - self._served:
            say(nodes.WAITING)
