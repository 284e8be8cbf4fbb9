import json
import shutil

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from attrdet.detectors import trained
from attrdet.detectors.config import planned_detectors
from attrdet.detectors.rivals import RIVALS
from attrdet.errors import InputError
from attrdet.report.tables import tables
from attrdet.stages.evaluate import evaluate, evaluate_in_process
from attrdet.stages.evaluator import Evaluator
from attrdet.stages.tasks import Extract, FitRival, Score
from attrdet.store.folder import Folder
from attrdet.store.run import Run
from tests.helpers import CPU, TINY, generate_here, quick_recipe, rows_of

MINE = "tests.rivals:roughness"


def generate(photos, folder, limit):
    generate_here(photos, folder, quick_recipe(), limit=limit, shard_size=18)


def at(folder):
    return Run(Folder.at(folder))


@pytest.fixture(scope="module")
def evaluated(photos, tmp_path_factory):

    folder = tmp_path_factory.mktemp("run")
    generate(photos, folder, 36)
    (config,) = planned_detectors(at(folder).manifest)
    weights = {k: v.contiguous() for k, v in trained.build(config, CPU).state_dict().items()}
    trained.save(at(folder).detector("default"), config, safetensors.torch.save(weights))
    return folder, evaluate_in_process(at(folder), TINY, CPU, f"all,{MINE}")


@pytest.fixture
def folder(evaluated, tmp_path):
    return shutil.copytree(evaluated[0], tmp_path / "run")


def tasks_of(folder, rivals):
    """Evaluates, and returns the tasks that it took with the metrics."""
    seen, run = [], at(folder)

    def run_tasks(victim, tasks):
        seen.extend(tasks)
        evaluator = Evaluator(run, victim, CPU)
        return ((task, value) for task in reversed(tasks) for value in evaluator.work(task))

    metrics = evaluate(run, TINY, rivals, run_tasks)
    return [task for task in seen if not isinstance(task, Score)], metrics


def test_every_rival_is_scored_on_the_same_test_images(evaluated):
    folder, metrics = evaluated
    assert json.loads((folder / "report/metrics.json").read_text()) == metrics
    results = {(r["detector"], r["attack"]): r for r in metrics["results"]}
    scores = pq.read_table(folder / "report/scores.parquet").to_pylist()
    test = {row["source"] for row in rows_of(folder) if row["split"] == "test"}
    assert {row["source"] for row in scores} <= test
    assert list(metrics["rivals"]) == [*RIVALS, MINE]
    for name, rival in metrics["rivals"].items():
        patches_only = name in ("patchguard++", "scalecert")
        assert list(rival["not_applicable"]) == ["pgd-linf"] * patches_only
        assert list(rival["certified_accuracy"]) == ["lavan-3"] * (name == "patchguard++")
        assert rival["seconds_per_image"] > 0
        assert rival["departures"] or name == MINE
        for attack in {"pgd-linf", "lavan-3"} - set(rival["not_applicable"]):
            result = results[name, attack]
            assert result["n"] == results["default", attack]["n"]
            mine = [r for r in scores if (r["detector"], r["fitted_for"]) == (name, attack)]
            flagged = [
                r for r in mine if r["attack"] == attack and r["score"] > result["threshold"]
            ]
            assert len(flagged) == result["tp"]
    assert results["spectral", "pgd-linf"]["auroc"] > 0.9
    assert metrics["seconds_per_image"]["default"] > 0
    for text in ("n/a", "It detects patches only.", "Certified accuracy", "Milliseconds"):
        assert text in tables(metrics)


@pytest.mark.parametrize("rivals", [None, "all"])
def test_a_rerun_keeps_the_rivals_without_work(evaluated, folder, rivals):
    tasks, metrics = tasks_of(folder, rivals)
    assert not tasks
    assert (metrics["results"], metrics["rivals"]) == tuple(
        evaluated[1][key] for key in ("results", "rivals")
    )


def test_new_photos_retire_old_results_and_only_their_shard_is_read(photos, folder, capsys):
    generate(photos, folder, 40)
    tasks, metrics = tasks_of(folder, "spectral")
    assert [task.shard for task in tasks if isinstance(task, Extract)] == [2]
    assert {result["detector"] for result in metrics["results"]} == {"default", "spectral"}
    assert "Left out ml-loo" in capsys.readouterr().err


def test_a_rival_that_learns_nothing_skips_the_training_split(evaluated):
    files = (evaluated[0] / "rivals/masking").rglob("*.safetensors")
    stored = sum(len(safetensors.torch.load_file(file)["pixels"]) for file in files)
    assert stored == sum(row["split"] != "train" for row in rows_of(evaluated[0]))


def test_a_users_rival_is_run_afresh(folder):
    tasks, _ = tasks_of(folder, MINE)
    assert [type(task) for task in tasks] == [Extract] * 2 + [FitRival] * 2


def test_the_test_split_has_no_say_in_tuning(evaluated, folder):

    (folder / "rivals/spectral/outcome.json").unlink()
    files = sorted((folder / "rivals/spectral").rglob("*.safetensors"))
    for file, shard in zip(files, sorted((folder / "data").iterdir()), strict=True):
        features = safetensors.torch.load(file.read_bytes())
        test = torch.tensor(
            [split == "test" for split in pq.read_table(shard)["split"].to_pylist()]
        )
        for name in ("RGB", "colour differences"):
            features[name][test] = 0
        file.write_bytes(safetensors.torch.save(features))
    before, after = (
        [r for r in metrics["results"] if r["detector"] == "spectral"]
        for metrics in (evaluated[1], tasks_of(folder, "spectral")[1])
    )
    assert [r["threshold"] for r in after] == pytest.approx([r["threshold"] for r in before])
    assert {r["auroc"] for r in after} == {0.5}


@pytest.mark.parametrize("name", ["missing", "one_number", "not_a_number"])
def test_a_broken_rival_is_named_and_nothing_is_lost(folder, name):
    before = (folder / "report/metrics.json").read_bytes()
    with pytest.raises(InputError, match=f"tests.rivals:{name}"):
        evaluate_in_process(at(folder), TINY, CPU, f"tests.rivals:{name}")
    assert (folder / "report/metrics.json").read_bytes() == before
