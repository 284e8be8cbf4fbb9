"""Kills an actor, a node or the driver at a random point of generation, again and again."""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from attrdet.store.folder import Folder
from scripts.faults.lab import VICTIM, Lab, Node, actors, rows_of, until
from tests.helpers import write_photos

KINDS = ("actor", "node", "driver")
SHARDS, SHARD_SIZE = 12, 4
# Ray takes about a minute to give up on a silent node. `nodes` waits for that.
IMPATIENT = {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "2000"}


def kills(count: int = 30, seed: int = 0) -> None:
    """Each broken run must end with exactly the rows of an unbroken one."""
    draw, failures = random.Random(seed), 0
    kinds = [KINDS[number % len(KINDS)] for number in range(count)]
    draw.shuffle(kinds)
    with tempfile.TemporaryDirectory(prefix="lab-", dir="/tmp", ignore_cleanup_errors=True) as name:
        arena = _Arena(Path(name))
        expected = arena.unbroken()
        print(f"The unbroken run has {len(expected)} rows in {SHARDS} shards.", flush=True)
        print(
            "Round  Killed  At shard  Rows  Lost  Doubled  Equal  Exit codes  Retried", flush=True
        )
        for number, kind in enumerate(kinds, 1):
            after, delay, which = draw.randrange(SHARDS - 3), draw.uniform(0, 0.3), draw.random()
            run = arena.scratch / f"run{number}"
            at, codes = arena.broken(run, kind, after, delay, which)
            rows, log = rows_of(Folder.at(run)), run.with_suffix(".log").read_text()
            keys = Counter((row["source"], row["attack"]) for row in rows)
            lost = sum((row["source"], row["attack"]) not in keys for row in expected)
            print(
                f"{number:5}  {kind:6}  {at:8}  {len(rows):4}  {lost:4}  {len(rows) - len(keys):7}"
                f"  {rows == expected!s:5}  {codes!s:10}  {log.count('Trying again')}",
                flush=True,
            )
            if rows != expected or codes != ([-9, 0] if kind == "driver" else [0]):
                failures += 1
                print(log, flush=True)
    print(f"{count - failures} of {count} broken runs ended with the unbroken run's rows.")
    sys.exit(bool(failures))


class _Arena:
    """A head without workers and two nodes, which all the rounds share."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.lab = scratch, Lab(scratch, head_cpus=0, **IMPATIENT)
        self.nodes = [self.lab.add_node(), self.lab.add_node()]
        self.photos = write_photos(scratch / "photos", SHARDS * SHARD_SIZE)

    def generate(self, run: Path) -> subprocess.Popen[bytes]:
        options = ("--victim", VICTIM, "--precision", "fp32", "--shard-size", SHARD_SIZE)
        log = run.with_suffix(".log")
        return self.lab.attrdet(log, "generate", self.photos, "--out", run, *options)

    def unbroken(self) -> list[dict[str, object]]:
        if self.generate(run := self.scratch / "unbroken").wait():
            sys.exit(run.with_suffix(".log").read_text())
        return rows_of(Folder.at(run))

    def broken(
        self, run: Path, kind: str, after: int, delay: float, which: float
    ) -> tuple[int, list[int]]:
        """How many shards were finished at the kill, and the exit code of each command."""

        def finished() -> int:
            return len(list(run.glob("receipts/*.json")))

        def busy() -> list[tuple[Node, psutil.Process]]:
            if driver.poll() is not None:
                sys.exit(f"It ended before the kill:\n{run.with_suffix('.log').read_text()}")
            return [(node, actor) for node in self.nodes for actor in actors(node)]

        driver = self.generate(run)
        until(lambda: busy() and finished() >= after)
        time.sleep(delay)
        working = until(busy)
        (node, actor), at = working[int(which * len(working))], finished()
        if kind == "actor":
            actor.kill()
        elif kind == "node":
            node.kill()
            self.nodes[self.nodes.index(node)] = self.lab.add_node()
        else:
            driver.kill()
        codes = [driver.wait()]
        return at, [*codes, self.generate(run).wait()] if codes[0] else codes
