"""Ray nodes on one machine, each in namespaces of its own, on a network with no route out."""

import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pyarrow.parquet as pq

from attrdet.store.folder import Folder

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
NETWORK = "10.77.0"
HEAD = f"{NETWORK}.1"
ADDRESS = f"{HEAD}:6379"
VICTIM = "tests.victims:tiny"
INSIDE = "ATTRDET_LAB"
# Once the first process of such a namespace ends, so has all that it started.
UNSHARE = ("unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")


def isolate() -> None:
    """Starts this command afresh in the head's namespaces, under a shell that reaps orphans."""
    if INSIDE not in os.environ:
        command = [*UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", *sys.orig_argv]
        os.execvpe(command[0], command, os.environ | {INSIDE: "1"})


def until(condition: Callable[[], T], seconds: float = 600) -> T:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"Waited {seconds} s in vain.")
        time.sleep(0.05)
    return found


def rows_of(run: Folder) -> list[dict[str, Any]]:
    """Of every file in data/, finished or not, in an order that does not depend on the shards."""
    data = run / "data"
    rows = (row for name, _ in data.walk() for row in pq.read_table(data.open(name)).to_pylist())
    return sorted(rows, key=lambda row: (row["source"], row["attack"]))


def _ip(*lines: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


@dataclass
class Node:
    number: int
    process: subprocess.Popen[bytes]

    def kill(self) -> None:
        """As by a power cut: the cable goes first, so that no peer is told."""
        _ip(f"link delete cable{self.number}")
        self.process.kill()
        self.process.wait()


class Lab:
    """Starts a head. Its nodes have no copy of the code and no credentials for the storage."""

    def __init__(self, scratch: Path, head_cpus: int, **settings: str) -> None:
        _ip("link set lo up", "link add switch address 02:00:00:00:00:01 type bridge")
        _ip(f"address add {HEAD}/24 dev switch", "link set switch up")
        os.environ.update(
            RAY_AUTH_TOKEN=os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            RAY_TMPDIR=str(scratch),
            AWS_EC2_METADATA_DISABLED="true",
            AWS_REGION="us-east-1",
            **settings,
        )
        self.scratch, self._numbers = scratch, count(2)
        self._environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        head = ("--head", f"--num-cpus={head_cpus}", "--dashboard-host=127.0.0.1")
        self._start(1, [], head)

    def add_node(self) -> Node:
        number = next(self._numbers)
        checkouts = (Path(path, name) for path in sys.path for name in ("attrdet", "tests"))
        hidden = sorted({str(path.resolve()) for path in checkouts if path.is_dir()})
        (own := self.scratch / f"node{number}").mkdir()
        script = [
            "set -e",
            f"hostname node{number}",
            f"ip link add eth0 type veth peer name cable{number} netns /proc/self/fd/0",
            f"nsenter --net=/proc/self/fd/0 ip link set cable{number} master switch up",
            f"ip address add {NETWORK}.{number}/24 dev eth0",
            "ip link set lo up && ip link set eth0 up",
            shlex.join(["mount", "--bind", str(own), str(self.scratch / "ray")]),
            *(shlex.join(["mount", "-t", "tmpfs", "none", path]) for path in hidden),
            '"$@"',
        ]
        prefix = [*UNSHARE, "sh", "-c", "\n".join(script), "sh"]
        return Node(number, self._start(number, prefix, (f"--address={ADDRESS}", "--num-cpus=1")))

    def attrdet(self, log: Path, *arguments: object) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "attrdet", *map(str, arguments), "--address", ADDRESS]
        with log.open("ab") as file:
            return subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file)

    def _start(
        self, number: int, prefix: list[str], options: tuple[str, ...]
    ) -> subprocess.Popen[bytes]:
        log = self.scratch / f"node{number}.log"
        own = (f"--node-ip-address={NETWORK}.{number}", f"--object-store-memory={2**27}")
        command = [*prefix, str(ROOT / "cluster/start-node"), *options, *own]
        with log.open("wb") as file, open("/proc/self/ns/net") as network:
            process = subprocess.Popen(
                command, cwd="/", env=self._environment, stdin=network, stdout=file, stderr=file
            )
        until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        if process.poll() is not None:
            sys.exit(log.read_text())
        return process


def actors(node: Node | None = None) -> list[psutil.Process]:
    """The processes that are working on a shard, of one node or of all."""
    every = psutil.Process(node.process.pid if node else None).children(recursive=True)
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if process in every and " ".join(process.info["cmdline"] or ()).startswith("ray::shard")
    ]
