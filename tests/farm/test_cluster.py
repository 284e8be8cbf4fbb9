"""On a running Ray cluster of four logical CPUs and GPUs."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest
import ray

from attrdet.farm.actors import Generator
from attrdet.farm.embedded import embedded_ray, environment
from attrdet.farm.pool import Pool
from attrdet.farm.ray_train import fit, name_of
from attrdet.farm.slots import Slots
from attrdet.stages.checkpoint import Checkpoint
from attrdet.stages.syllabus import plan_training
from attrdet.store.folder import Folder
from tests.farm.puppets import until
from tests.helpers import ROOT, TINY, attrdet, generate_here, quick_recipe, rows_of, start

GATED = "tests.victims:Gated"
QUICK = """
base = "paper"
attacks = ["pgd-linf"]
attributions = ["gbp"]
precision = "fp32"
attack_settings.pgd-linf.steps = 5
selection.max_subject = 1
training.learning_rate = 0.001
"""


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "quick.toml").write_text(QUICK)
    return folder


@pytest.fixture(scope="module")
def address(scratch):
    variables = {"PYTHONPATH": str(ROOT), "GATE": str(scratch / "gate")}
    with environment(variables), embedded_ray(num_cpus=4, num_gpus=4, include_dashboard=False):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="module")
def generated(address, photos, scratch):
    options = ("--recipe", scratch / "quick.toml", "--victim", TINY, "--address", address)
    _, err = attrdet("generate", photos, "--out", scratch / "four", "--workers", 4, *options)
    return options, err


def test_each_gpu_actor_is_named_and_pinned_to_its_own(address, photos, tmp_path):
    def pinning(_):
        return os.environ["CUDA_VISIBLE_DEVICES"], ray.get_runtime_context().get_actor_name()

    arguments = (Folder.at(photos), Folder.at(tmp_path), quick_recipe())
    with Pool("generate-run", Generator, arguments, Slots(4, 1, True)) as pool:
        found = ray.get([actor.__ray_call__.remote(pinning) for actor in pool.actors])
    assert sorted(devices for devices, _ in found) == ["0", "1", "2", "3"]
    assert len({name for _, name in found if name.startswith("generate-run-")}) == 4


def test_four_workers_store_what_one_does(generated, photos, scratch):
    options, err = generated
    assert "4 workers with one GPU each" in err
    attrdet("generate", photos, "--out", scratch / "one", "--workers", 1, *options)
    assert rows_of(scratch / "four") == rows_of(scratch / "one") != []


def test_resnet101_trains_on_four_ranks(generated, address, scratch):
    run = scratch / "four"
    _, err = attrdet("train", run, "--epochs", 1, "--address", address)
    assert "Training gbp-pgd-linf on 4 workers" in err
    config = json.loads((run / "detectors/gbp-pgd-linf/config.json").read_text())
    assert (config["architecture"], config["epoch"]) == ("resnet101", 1)
    out, _ = attrdet("evaluate", run, "--workers", 1, "--address", address)
    assert "Table I:" in out
    assert "\ngbp " in out


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGINT, "Interrupted"), (signal.SIGTERM, "Ended by SIGTERM")]
)
def test_interrupted_generation_stops_its_workers(
    address, photos, scratch, tmp_path, number, cause
):
    (gate := scratch / "gate").mkdir()
    options = ("--recipe", scratch / "quick.toml", "--address", address, "--workers", 1)
    process = start("generate", photos, "--out", tmp_path, "--victim", GATED, *options)
    try:
        until(lambda: process.poll() is not None or any(gate.iterdir()))
        process.send_signal(number)
        _, err = process.communicate(timeout=120)
        assert process.returncode == 128 + number, err
        assert err.splitlines()[-1].startswith(f"attrdet: {cause}")
        until(lambda: not psutil.pid_exists(int(next(gate.iterdir()).name)), seconds=60)
    finally:
        shutil.rmtree(gate)
    _, err = attrdet("train", tmp_path, "--victim", GATED, code=1)
    assert "shards are finished" in err


def test_a_damaged_checkpoint_is_dropped(address, photos, tmp_path):
    recipe = quick_recipe()
    syllabus = plan_training(generate_here(photos, tmp_path, recipe, limit=20).run, recipe, TINY)
    (folder := tmp_path / "checkpoints" / name_of(syllabus)).mkdir(parents=True)
    (folder / "progress.json").touch()
    (state := Checkpoint("any")).restore(folder, trainer=None)
    assert state.history == []
    (folder / "checkpoint_manager_snapshot.json").touch()  # As by a kill while Ray wrote it.
    assert "damaged" in str(fit(syllabus, Slots(1, 1, False)))
    assert not folder.exists()


def test_a_mistake_on_a_worker_ends_in_one_sentence(address, photos, tmp_path):
    options = ("--victim", "tests.victims:smooth", "--attribution", "gbp", "--workers", 1)
    _, err = attrdet("generate", photos, "--out", tmp_path, "--address", address, *options, code=2)
    assert err.splitlines()[-1].startswith("attrdet: Guided Backpropagation needs")
    assert not Folder.at(tmp_path).entries()


def test_a_mistake_in_training_is_not_retried(address, photos, tmp_path):
    generate_here(photos, tmp_path, quick_recipe())
    options = ("--victim", "tests.victims:other", "--workers", 1, "--address", address)
    _, err = attrdet("train", tmp_path, *options, code=2)
    assert "weights are not those" in err
    assert "Resuming" not in err


def test_interrupted_training_exits_with_130_and_a_rerun_resumes(address, photos, tmp_path):
    generate_here(photos, tmp_path, quick_recipe(training={"epochs": 16, "checkpoint_seconds": 0}))
    arguments = ("train", tmp_path, "--victim", TINY, "--workers", 1, "--address", address)
    log = tmp_path / "logs/default/history.json"

    def epochs():
        return json.loads(log.read_text())["epochs"] if log.exists() else []

    process = start(*arguments)
    while process.poll() is None and len(epochs()) < 5:
        time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 130, err
    first = epochs()[0]
    attrdet(*arguments)
    assert len(epochs()) == 16
    assert epochs()[0] == first  # Its measured speed too, so it was not run again.
