"""One connection to Ray for all the stages of a command, made when the first one needs it."""

import logging
import os
import socket
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from attrdet.console import say
from attrdet.errors import AttrdetError, InputError, gist
from attrdet.farm import watchdog
from attrdet.farm.embedded import embedded_ray, environment, tame
from attrdet.farm.sharing import Witness, modules_to_ship, read_witness, written_witness
from attrdet.farm.slots import Slots, fit
from attrdet.store.folder import Folder

QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
JOINING = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # Our py_modules include those of a submitted job.
}
SUBMIT = "run attrdet on one of its nodes, or send the command there with `ray job submit`"


class Session(ExitStack):
    def __init__(self, address: str | None = None, cpus: int | None = None) -> None:
        """`cpus` is the number for each worker; by default they share what there is."""
        super().__init__()
        self.address, self.cpus = address or os.environ.get("RAY_ADDRESS") or "local", cpus
        self.reads: list[str] = []  # Locations that every worker must see.
        self.writes: list[str] = []
        self.imports: list[str] = []  # Of these names, workers get each `module:function`'s code.
        self._witnesses: tuple[Witness, ...] = ()
        self._connected = False

    def slots(self, wanted: int | None, useful: int) -> Slots:
        """The workers to start now. Fails if a node cannot see what they read and write."""
        self._connect()
        from attrdet.farm import nodes

        nodes.inspect(self._witnesses)
        return replace(fit(nodes.free(), wanted, useful, self.cpus), witnesses=self._witnesses)

    def nodes(self) -> list[dict[str, float]]:
        """What each node has in all. Ray may be imported only after this or `slots`."""
        self._connect()
        from attrdet.farm import nodes

        return nodes.awaited()

    def _connect(self) -> None:
        if self._connected:
            return
        watchdog.patience()
        if self.address == "local":
            self.enter_context(embedded_ray(**QUIET))
        else:
            self._join()
            self._witnesses = (
                *(read_witness(Folder.at(each)) for each in dict.fromkeys(self.reads)),
                *(self.enter_context(written_witness(Folder.at(each))) for each in self.writes),
            )
        self._connected = True

    def _join(self) -> None:
        _knock(self.address)
        self.enter_context(environment(JOINING))
        import ray
        from ray._private.services import find_node_ids

        if not find_node_ids():
            raise InputError(f"This machine is no node of the cluster at {self.address}; {SUBMIT}.")
        tame()
        self.callback(ray.shutdown)
        code = {"py_modules": modules_to_ship(self.imports), "excludes": ["__pycache__"]}
        try:
            context = ray.init(self.address, runtime_env=code, **QUIET)
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise AttrdetError(
                f"Your code cannot be sent to the workers ({getattr(error, 'error_message', '')}); "
                "list its large files in a .rayignore inside the package."
            ) from error
        except ray.exceptions.AuthenticationError as error:
            raise InputError(
                f"The Ray cluster at {self.address} wants another token; set RAY_AUTH_TOKEN to it."
            ) from error
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            raise AttrdetError(
                f"Cannot join the Ray cluster at {self.address} ({gist(error)}); "
                f"check the address, and {SUBMIT}."
            ) from error
        if context.dashboard_url:
            say(f"Ray dashboard: http://{context.dashboard_url}")


def _knock(address: str) -> None:
    """Ray would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if "://" in address or not (host and port):
        raise InputError(f"The Ray address {address} is not the head's HOST:PORT; {SUBMIT}.")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise AttrdetError(
            f"No Ray cluster answers at {address} ({gist(error)}); start it or fix the address."
        ) from error
