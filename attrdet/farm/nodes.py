"""The nodes of the cluster that the driver has joined."""

import time
from collections.abc import Sequence

import ray
from ray._private.state import available_resources_per_node, total_resources_per_node
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from attrdet.console import say
from attrdet.errors import AttrdetError
from attrdet.farm.failures import explain
from attrdet.farm.sharing import Witness

Node = dict[str, float]

PLACEMENT_SECONDS = 300  # About what a cloud takes to replace a machine.
RELEASE_SECONDS = 5  # For the previous stage's workers to give their resources back.
WAITING = "Waiting for a node with room for a worker."
NOT_PLACED = (
    "No node had room for a worker in time; add nodes or free their resources, and run this again."
)


def alive() -> list[Node]:
    return list(total_resources_per_node().values())


def awaited() -> list[Node]:
    """A new cluster's head often has nothing to give until its other nodes are up."""
    if not _able(alive()):
        say(WAITING)
    deadline = time.monotonic() + PLACEMENT_SECONDS
    while not _able(nodes := alive()):
        if time.monotonic() > deadline:
            raise AttrdetError(NOT_PLACED)
        time.sleep(0.5)
    return nodes


def free() -> list[Node]:
    """What each node has free."""
    total = awaited()
    kind, deadline = _kind(total), time.monotonic() + RELEASE_SECONDS
    while True:
        left = list(available_resources_per_node().values())
        if sum(n.get(kind, 0) for n in left) >= sum(n.get(kind, 0) for n in total):
            return total
        if time.monotonic() > deadline:  # Another job has them. If it has all, queue behind it.
            return left if any(node.get(kind, 0) >= 1 for node in left) else total
        time.sleep(0.2)


def inspect(witnesses: Sequence[Witness]) -> None:
    """Returns once each other node has found the witnesses, or Ray has given it up for lost."""
    kind, here = _kind(awaited()), ray.get_runtime_context().get_node_id()
    calls = {
        _look.options(
            name="check shared files",
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote(witnesses): node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and node["Resources"].get(kind)
    }
    while calls:
        if not (ready := ray.wait(list(calls), timeout=PLACEMENT_SECONDS)[0]):
            raise AttrdetError(
                f"The node {next(iter(calls.values()))} does not answer when asked for the run's "
                "files; check its storage, or take it out of the cluster."
            )
        address = calls.pop(ready[0])
        try:
            ray.get(ready[0])
        except (RayTaskError, RuntimeEnvSetupError) as error:
            raise explain(error, f"Setting up the node {address}") from error
        except RayError:
            continue


@ray.remote(num_cpus=0)
def _look(witnesses: Sequence[Witness]) -> None:
    for witness in witnesses:
        witness.check()


def _kind(nodes: list[Node]) -> str:
    return "GPU" if any(node.get("GPU") for node in nodes) else "CPU"


def _able(nodes: list[Node]) -> bool:
    return any(node.get(_kind(nodes), 0) >= 1 for node in nodes)
