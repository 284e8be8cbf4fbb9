"""On a Ray head with one CPU and a dashboard, which nodes join and leave, all on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
import requests
from pyarrow import fs
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.job_submission import JobStatus, JobSubmissionClient
from ray.util import state

from attrdet.errors import AttrdetError, InputError
from attrdet.farm import metrics, nodes, watchdog
from attrdet.farm.embedded import embedded_ray, environment
from attrdet.farm.pool import Pool
from attrdet.farm.session import Session
from attrdet.farm.sharing import modules_to_ship, read_witness, written_witness
from attrdet.farm.slots import Slots
from attrdet.store.folder import Folder
from attrdet.store.receipt import Receipt
from tests.farm.puppets import Puppet, Trick, crash, freeze, sleep, until
from tests.helpers import ROOT, generate_here, quick_recipe, rows_of
from tests.s3 import NO_METADATA

ONE = Slots(1, 1, False)
PROMPT = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "metrics_report_interval_ms": 1000,
}


@pytest.fixture(scope="module")
def head():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,  # Ray's sockets go there.
        environment(NO_METADATA),
        embedded_ray(num_cpus=1, _system_config=PROMPT, _temp_dir=short, log_to_driver=False),
    ):
        node = ray._private.worker._global_node
        ray._private.utils.write_ray_address(node.gcs_address, short)  # Jobs look for it there.
        yield node


@pytest.fixture
def add_node(head):
    added = []

    def add():
        ports = ("min_worker_port", "max_worker_port", "node_manager_port")
        parameters = RayParams(
            gcs_address=head.gcs_address,
            temp_dir=tempfile.mkdtemp(dir=head.get_temp_dir_path(), prefix=""),
            num_cpus=1,
            num_gpus=0,
            object_store_memory=80 * 2**20,
            include_log_monitor=False,
            dashboard_agent_listen_port=0,
            **dict.fromkeys(ports, 0),
        )
        added.append(Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False))
        return added[-1]

    yield add
    for node in added:
        lose(node)
    until(lambda: len(nodes.alive()) == 1)


def raylet_of(node):
    return node.all_processes["raylet"][0].process


def lose(node):
    if raylet_of(node).poll() is None:
        raylet = psutil.Process(raylet_of(node).pid)
        for process in (raylet, *raylet.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def run(*tasks, slots=ONE):
    with Pool("test", Puppet, (), slots) as pool:
        return [value for _, value in pool.run(tasks)]


def exported(head):
    port = next(node["MetricsExportPort"] for node in ray.nodes() if node["NodeID"] == head.node_id)
    token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text()
    with suppress(requests.ConnectionError):
        headers = {"Authorization": f"Bearer {token}"}
        return requests.get(f"http://127.0.0.1:{port}", headers=headers, timeout=60).text
    return ""


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (crash, "failed (its worker crashed or was killed)"),
        (sleep, "hung: its worker waited in sleep"),
        (freeze, "hung: its worker gave no sign of life"),
    ],
)
def test_a_dead_or_hung_worker_is_replaced(head, tmp_path, monkeypatch, capsys, action, cause):
    monkeypatch.setenv(watchdog.VARIABLE, "2")
    assert run("before", Trick(tmp_path, action), "after") == ["before", head.node_id, "after"]
    assert f"Work on the trick {cause}" in capsys.readouterr().err


def test_a_pool_heals_a_question_and_serves_again(head, tmp_path):
    with Pool("test", Puppet, (), ONE) as pool:
        assert pool.ask("call", Trick(tmp_path, crash)) == head.node_id
        for tasks in ("ab", "cd"):
            assert [value for _, value in pool.run(tasks)] == list(tasks)


def test_a_lasting_fault_ends_after_three_attempts(head, tmp_path):
    trick = Trick(tmp_path, crash, times=99)
    with pytest.raises(AttrdetError, match=r"Work on the trick failed \(its worker crashed"):
        run(trick)
    assert trick.attempts == 3
    until(lambda: "ray_attrdet_failures_total" in exported(head), seconds=60)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs /dev/full.")
def test_a_full_disk_is_named(head, tmp_path, capsys):
    assert run(Trick(tmp_path, partial(Path("/dev/full").write_text, "data")))
    assert "No space left on device" in capsys.readouterr().err


def test_a_storage_outage_is_named(head, monkeypatch):
    monkeypatch.setattr("attrdet.farm.pool.ATTEMPTS", 1)
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{down.getsockname()[1]}"
        folder = Folder.at(f"s3://key:secret@bucket/run?endpoint_override={server}")
        with pytest.raises(AttrdetError, match="storage of s3://bucket/run failed"):
            run(partial(folder.write, "shard", b"rows"))


def test_generation_is_metered(head):
    def meter():
        fooled = {"train": {"pgd": 2}, "test": {"pgd": 1}}
        receipt = Receipt(photos=5, splits={"train": 4}, dropped={"unreadable": 1}, fooled=fooled)
        metrics.Generation(["pgd"]).record(receipt, seconds=2)

    expected = (
        r"photos_per_second\{.*\} 2.5",
        r'photos_total\{.*outcome="unreadable".*\} 1.0',
        r'attack_success\{.*attack="pgd".*\} 0.75',
    )
    with Pool("test", Puppet, (), ONE) as pool:
        pool.ask("call", meter)
        until(lambda: all(re.search(f"ray_attrdet_{e}", exported(head)) for e in expected), 60)


def test_a_pool_that_cannot_be_placed_gives_up(head, monkeypatch, capsys):
    monkeypatch.setattr(nodes, "PLACEMENT_SECONDS", 1.5)
    with pytest.raises(AttrdetError, match="No node had room"):
        run("task", slots=Slots(1, 2, False))


def test_a_node_that_joins_is_used_and_its_loss_is_healed(head, add_node, tmp_path, capsys):
    joined, started, gate = [], tmp_path / "started", tmp_path / "gate"

    def tasks():
        yield partial(until, gate.exists)  # It holds the head's only CPU.
        joined.append(add_node())
        yield Trick(tmp_path, partial(lose_own_node, raylet_of(joined[0]).pid))

    def lose_own_node(raylet):
        started.write_text(ray.get_runtime_context().get_node_id())
        gate.touch()
        os.kill(raylet, signal.SIGKILL)
        sleep()

    with Pool("test", Puppet, (), Slots(1, 1, False, most=2)) as pool:
        pool.ask("call", int)  # So that the first task goes to the head.
        assert [value for _, value in pool.run(tasks())] == [True, head.node_id]
    assert started.read_text() == joined[0].node_id
    assert "running on 2 workers" in capsys.readouterr().err


def test_files_that_a_node_cannot_see_fail_at_the_start(add_node, tmp_path, monkeypatch):
    add_node()
    until(lambda: len(nodes.alive()) == 2)
    monkeypatch.chdir(tmp_path)
    Path("private").mkdir()
    Path("private/photo.png").touch()
    private = Folder(fs.LocalFileSystem(), "private")  # Only this process has that folder.
    with written_witness(Folder.at("private")) as shared:
        nodes.inspect([shared, read_witness(shared.folder)])
    assert not list(Path("private").glob(".witness*"))
    unseen = read_witness(private)
    with pytest.raises(InputError, match="cannot see private"):
        nodes.inspect([unseen])
    with pytest.raises(InputError, match="cannot see private"):  # As on a node that joins later.
        run("task", slots=Slots(1, 1, False, witnesses=(unseen,)))


@pytest.mark.parametrize("embedded", [False, True])
def test_a_killed_driver_takes_its_workers_along(head, tmp_path, embedded):
    address = "local" if embedded else head.gcs_address
    code = f"from tests.farm.puppets import drive; drive({address!r}, {str(tmp_path)!r})"
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", code, "s3://key:hush@bucket/run"]
    driver = subprocess.Popen(command, cwd=tmp_path, env=environ)
    try:
        note = until(lambda: driver.poll() is None and next(tmp_path.iterdir(), None))
        origin = until(note.read_text)
        left = [psutil.Process(int(note.name)), *psutil.Process(driver.pid).children(True)]
    finally:
        driver.kill()
        driver.wait()
    assert ("py_modules" in origin) != embedded
    if not embedded:
        shown = [job.entrypoint for job in state.list_jobs(f"http://{head.webui_url}")]
        assert any(entrypoint.endswith(" s3://bucket/run") for entrypoint in shown)

    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not running(left[0]), seconds=20)
    for process in left:  # Ray's idle ones linger in a container without an init.
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_only_the_users_own_code_is_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_victim.py").write_text("raise SystemExit")
    job = {"runtime_env": {"py_modules": ["gcs://theirs.zip"]}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))
    names = ["my_victim:build", "torchvision.models:resnet18", "absent:build", "resnet50.tv_in1k"]
    shipped = [str(ROOT / "attrdet"), str(tmp_path / "my_victim.py"), "gcs://theirs.zip"]
    assert modules_to_ship(names) == shipped


def test_a_run_is_not_made_where_ray_would_delete_it(tmp_path):
    inside_a_job = Folder.at(tmp_path / "runtime_resources/working_dir_files/_ray_pkg/runs/default")
    with pytest.raises(InputError, match="Ray deletes"), written_witness(inside_a_job):
        pass


def test_a_wrong_address_fails_at_once():
    with pytest.raises(InputError, match="ray job submit"):
        Session("http://127.0.0.1:8265").nodes()
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(AttrdetError, match="No Ray cluster answers"):
            Session(f"127.0.0.1:{silent.getsockname()[1]}").nodes()


def test_a_submitted_run_loses_a_node_in_generation_and_one_in_training(
    head, add_node, photos, tmp_path, monkeypatch
):
    project, gate, out = tmp_path / "project", tmp_path / "gate", tmp_path / "run"
    monkeypatch.setenv("GATE", str(gate))
    recipe = quick_recipe(
        victim="tests.victims:Gated",
        precision="fp32",
        training={"epochs": 10, "checkpoint_seconds": 0},
    )
    generate_here(photos, tmp_path / "unbroken", recipe, shard_size=4)
    project.mkdir()
    gate.mkdir()
    shutil.copy(ROOT / "tests/victims.py", project / "mine.py")
    (project / "recipe.toml").write_text(
        'victim = "mine:Gated"\nprecision = "fp32"\nattacks = ["pgd-linf", "lavan-3"]\n'
        "attack_settings.pgd-linf.steps = 5\n"
        "attack_settings.lavan-3 = { steps = 10, area = 0.1, step = 0.2 }\n"
        "training = { epochs = 10, checkpoint_seconds = 0 }\n"
    )
    log = out / "logs/default/history.json"

    def epochs():
        return json.loads(log.read_text())["epochs"] if log.exists() else []

    def meanwhile(condition):
        until(lambda: condition() or client.get_job_status(job).is_terminal())
        assert condition(), client.get_job_logs(job)

    first, dashboard = add_node(), f"http://{head.webui_url}"
    client = JobSubmissionClient(dashboard)
    job = client.submit_job(
        entrypoint=f"{sys.executable} -m attrdet run {photos} --out {out} --shard-size 4 "
        "--recipe recipe.toml",
        runtime_env={
            "working_dir": str(project),
            "py_modules": [str(ROOT / "attrdet")],
            "env_vars": {"GATE": str(gate)},
        },
    )
    meanwhile(lambda: len(list(gate.iterdir())) == 2)
    lose(first)
    second = add_node()
    meanwhile(lambda: len(list(gate.iterdir())) == 3)
    shutil.rmtree(gate)
    meanwhile(lambda: len(epochs()) >= 3)
    lose(second)
    early = epochs()[0]
    until(lambda: client.get_job_status(job).is_terminal())

    said = client.get_job_logs(job)
    assert client.get_job_status(job) == JobStatus.SUCCEEDED, said
    for text in ("Trying again", "default on 2 workers", "goes on with 1 worker", "Table I"):
        assert text in said
    assert rows_of(out) == rows_of(tmp_path / "unbroken") != []
    assert (len(epochs()), epochs()[0]) == (10, early)  # Its speed too, so it was not run again.
    assert any(a.name.startswith("generate-run-") for a in state.list_actors(dashboard, limit=999))
    assert "shard 0" in {task.name for task in state.list_tasks(dashboard, limit=9999)}
