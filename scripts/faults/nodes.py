"""All three stages on three nodes and S3, with a node lost in generation and one in training."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from attrdet.store.folder import Folder
from scripts.faults.lab import HEAD, VICTIM, Lab, actors, rows_of, until
from tests.helpers import write_photos
from tests.s3 import s3_server

EPOCHS = 16
RECIPE = f"""
victim = "{VICTIM}"
precision = "fp32"
training = {{ epochs = {EPOCHS}, checkpoint_seconds = 0 }}
"""


def nodes(count: int = 160) -> None:
    """It needs SeaweedFS's `weed` on PATH. Ray keeps its default time-outs."""
    with tempfile.TemporaryDirectory(prefix="lab-", dir="/tmp", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        lab = Lab(scratch, head_cpus=1)
        with s3_server(HEAD) as server:
            os.environ.update(server.env)  # For the driver alone.
            photos = server.upload(write_photos(scratch / "photos", count), "photos")
            checks = _run(lab, photos, server.uri)
            logs = (file for file in scratch.rglob("*") if file.is_file())
            secret = server.secret.encode()
            checks["No log holds the S3 secret"] = all(secret not in f.read_bytes() for f in logs)
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    sys.exit(not all(checks.values()))


def _run(lab: Lab, photos: str, uri: Callable[[str], str]) -> dict[str, bool]:
    (recipe := lab.scratch / "recipe.toml").write_text(RECIPE)
    options = (photos, "--recipe", recipe, "--shard-size", 4)
    second, third = lab.add_node(), lab.add_node()
    run, log, started = Folder.at(uri("broken")), lab.scratch / "broken.log", time.monotonic()
    driver = lab.attrdet(log, "run", *options, "--out", uri("broken"))

    def epochs() -> list[dict[str, float]]:
        name = "logs/default/history.json"
        try:
            return json.loads(run.read(name))["epochs"] if run.exists(name) else []
        except json.JSONDecodeError:  # It was replaced meanwhile.
            return epochs()

    def when(condition: Callable[[], object], event: str) -> None:
        until(lambda: driver.poll() is not None or condition())
        if driver.poll() is not None:
            sys.exit(f"It ended before: {event}\n{log.read_text()}")
        print(f"{time.monotonic() - started:4.0f} s  {event}", flush=True)

    when(lambda: len(actors()) == 3, "Three nodes are generating; killing one.")
    second.kill()
    lab.add_node()
    when(lambda: "Trying again" in log.read_text(), "The loss was noticed; a new node has joined.")
    when(lambda: len(epochs()) >= 4, "Four epochs are trained; killing a node.")
    third.kill()
    first = epochs()[0]
    when(lambda: "Training goes on" in log.read_text(), "The loss was noticed.")
    try:
        driver.wait(600)
    except subprocess.TimeoutExpired:
        driver.kill()
    print(f"{time.monotonic() - started:4.0f} s  It has ended, and said:\n{log.read_text()}")
    unbroken = lab.attrdet(
        lab.scratch / "unbroken.log", "generate", *options, "--out", uri("whole")
    )
    rows, said = rows_of(run), log.read_text()
    return {
        "The run ended with exit code 0": driver.returncode == 0,
        "It printed no traceback": "Traceback" not in said,
        f"Its {len(rows)} rows are those of an unbroken run": unbroken.wait() == 0
        and rows == rows_of(Folder.at(uri("whole"))),
        "It trained on three ranks, then on two": "default on 3 workers" in said
        and "goes on with 2 workers" in said,
        "Training resumed rather than began again": len(epochs()) == EPOCHS
        and epochs()[0] == first,
        "It was evaluated": run.exists("report/metrics.json"),
    }
