"""How many workers fit a cluster, and what each one gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from attrdet.console import say
from attrdet.errors import AttrdetError
from attrdet.farm.sharing import Witness

Nodes = Sequence[Mapping[str, float]]

MEMORY_PER_WORKER = 2 * 2**30
MOST_CPUS_PER_GPU = 8

# glibc returns each freed tensor to the kernel, and faults its pages in again for the next one.
_MALLOC = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", f"trim_threshold={2**34}", "hugetlb=1", "arena_max=1")
)
WORKER_ENVIRONMENT = {
    "GLIBC_TUNABLES": _MALLOC,
    # A patch's windows come in many shapes, and oneDNN would keep the code for 1,024 of them.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "256",
}


@dataclass(frozen=True)
class Slots:
    count: int
    cpus: int
    gpu: bool
    most: int = field(default=0, compare=False)  # To grow to, should the cluster grow.
    witnesses: tuple[Witness, ...] = ()  # What each worker must see.

    def __str__(self) -> str:
        each = "one GPU" if self.gpu else f"{self.cpus} CPU{'s' * (self.cpus > 1)}"
        return (
            f"{self.count} worker{'s' * (self.count > 1)} with {each}{' each' * (self.count > 1)}"
        )

    def environment(self) -> dict[str, str]:
        return WORKER_ENVIRONMENT | {"OMP_NUM_THREADS": str(max(1, self.cpus))}

    def room(self, nodes: Nodes) -> int:
        """How many such workers the nodes can hold."""
        if not self.gpu:
            return _room(nodes, self.cpus)
        gpus = (int(node.get("GPU", 0)) for node in nodes)
        if not self.cpus:
            return sum(gpus)
        return sum(map(min, gpus, (int(node.get("CPU", 0) // self.cpus) for node in nodes)))


def _room(nodes: Nodes, cpus: int) -> int:
    return sum(
        min(
            int(node.get("CPU", 0) // cpus), max(1, int(node.get("memory", 0) // MEMORY_PER_WORKER))
        )
        for node in nodes
    )


def fit(nodes: Nodes, wanted: int | None, useful: int, cpus: int | None = None) -> Slots:
    """At most `wanted` workers, no more than there is work for, and none that would wait for ever.

    One per GPU if the cluster has any. Else one per core, or several cores each if fewer are asked.
    """
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]

    capacity = sum(int(node["GPU"]) for node in with_gpus) or _room(nodes, cpus or 1)
    if not capacity:
        raise AttrdetError(
            f"No node of the cluster has {cpus or 1} CPUs or a GPU; add one that has."
        )
    count = min(wanted or capacity, capacity, useful)
    if with_gpus:
        share = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
        cpus = min(share, cpus or MOST_CPUS_PER_GPU)
    elif cpus is None:
        largest = max(int(node.get("CPU", 0)) for node in nodes)
        cpus = max(each for each in range(1, largest + 1) if _room(nodes, each) >= count)
    if wanted and count < wanted:
        reason = "the cluster has room" if count == capacity else "there is work"
        say(f"Asked for {wanted} workers, but {reason} for {count}: running on {count}.")
    return Slots(count, cpus, bool(with_gpus), min(wanted or useful, useful))
