"""One connection to Ray for all the stages of a command, made when the first one needs it."""

import logging
import os
import time
from contextlib import ExitStack
from typing import Any

from attrdet.console import say
from attrdet.errors import AttrdetError, gist
from attrdet.farm.embedded import embedded_ray, environment
from attrdet.farm.slots import Slots, fit

QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
RELEASE_SECONDS = 5  # For the previous stage's workers to give their resources back.


class Session(ExitStack):
    def __init__(self, address: str | None = None, cpus: int | None = None) -> None:
        """`cpus` is the number for each worker; by default they share what there is."""
        super().__init__()
        self.address, self.cpus = address or os.environ.get("RAY_ADDRESS"), cpus
        self._connected = False

    def slots(self, wanted: int | None, useful: int) -> Slots:
        return fit(self.nodes(), wanted, useful, self.cpus)

    def nodes(self) -> list[dict[str, float]]:
        """What each node has free. The first call connects; Ray may be imported only after it."""
        if not self._connected:
            self._connect()
            self._connected = True
        from ray._private.state import available_resources_per_node, total_resources_per_node

        total = list(total_resources_per_node().values())
        kind = "GPU" if any(node.get("GPU") for node in total) else "CPU"
        deadline = time.monotonic() + RELEASE_SECONDS
        while True:
            free = list(available_resources_per_node().values())
            if sum(n.get(kind, 0) for n in free) >= sum(n.get(kind, 0) for n in total):
                return total
            if time.monotonic() > deadline:  # Another job has them. If it has all, queue behind it.
                return free if any(node.get(kind, 0) >= 1 for node in free) else total
            time.sleep(0.2)

    def _connect(self) -> None:
        if self.address in (None, "", "local"):
            self.enter_context(embedded_ray(**QUIET))
            return
        self.enter_context(environment({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}))
        import ray

        self.callback(ray.shutdown)
        try:
            context = ray.init(self.address, **QUIET)
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise AttrdetError(
                f"Cannot join the Ray cluster at {self.address} ({gist(error)}); "
                "check the address and RAY_AUTH_TOKEN."
            ) from error
        if context.dashboard_url:
            say(f"Ray dashboard: http://{context.dashboard_url}")
