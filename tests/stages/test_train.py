import os
import shutil

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from attrdet.detectors.base import Design, Findings
from attrdet.detectors.config import read_config
from attrdet.errors import InputError
from attrdet.recipe import Training
from attrdet.stages.evaluate import evaluate_in_process
from attrdet.stages.examples import Examples, prepare_examples
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import plan_training
from attrdet.stages.train import train_detectors
from attrdet.stages.trainer import Trainer
from attrdet.store.images import encode_png
from tests.helpers import CPU, TINY, generate_here, quick_recipe

SGD = Training(optimizer="sgd", learning_rate=0.1, batch_size=22, micro_batch=3, schedule="step")


class Plain(Design):
    """Without batch norm, whose statistics are each rank's own."""

    def __init__(self):
        super().__init__(x=3)
        generator = torch.Generator().manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 1))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.1, generator=generator)

    def inputs(self, victim, pictures):
        return {"x": pictures}

    def forward(self, inputs):
        return Findings(self.body(self.standardise["x"](inputs["x"]))[:, 0])


def data():
    x = 5 + 2 * torch.randn(22, 3, 8, 8, generator=torch.Generator().manual_seed(1))
    return {"x": x, "label": torch.arange(22) % 2}


def two_steps(rank, count, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=count)
    examples = Examples([{name: values[rank::count] for name, values in data().items()}])
    trainer = Trainer(Plain(), SGD, "fp32", Ranks(CPU, rank, count))
    trainer.standardise(examples)
    for number in range(2):
        trainer.epoch(examples, number, seed=0)
    dist.destroy_process_group()
    return {name: tensor.tolist() for name, tensor in trainer.design.state_dict().items()}


def test_several_ranks_with_accumulation_take_the_step_of_one(tmp_path):
    model, batch = Plain(), data()
    std, mean = torch.std_mean(batch["x"], (0, 2, 3), correction=0)
    model.standardise["x"].fit(mean, std)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.1, SGD.momentum, weight_decay=SGD.weight_decay
    )
    for _ in range(2):
        optimizer.zero_grad()
        (model.loss(batch) / 22).backward()
        optimizer.step()

    jobs = [(rank, 4, (tmp_path / "meeting").as_uri()) for rank in range(4)]  # 6, 6, 5 and 5 rows.
    with torch.multiprocessing.get_context("spawn").Pool(4) as pool:
        states = pool.starmap(two_steps, jobs, chunksize=1)
    assert not torch.allclose(model.body[0].weight, Plain().body[0].weight, atol=1e-3)
    for state in states:
        torch.testing.assert_close(
            {k: torch.tensor(v) for k, v in state.items()}, model.state_dict()
        )


@pytest.mark.parametrize("count", [2, 4])
def test_every_rank_gets_both_labels_of_alternating_rows(count):
    pictures = (torch.full((3, 8, 8), i, dtype=torch.uint8).numpy() for i in range(201))
    rows = [
        {"picture": encode_png(each), "label": i % 2, "box": None}
        for i, each in enumerate(pictures)
    ]
    dealt = []
    for rank in range(count):
        examples = prepare_examples(rows, Plain(), None, Ranks(CPU, rank, count), seed=0)
        share = examples.take(range(len(examples)), CPU)
        examples.close()
        assert len(examples) == len(rows[rank::count])
        assert 0.3 < share["label"].float().mean() < 0.7
        dealt += share["x"][:, 0, 0, 0].tolist()
    assert sorted(dealt) == list(range(201))


@pytest.fixture
def run(photos, tmp_path):
    recipe = quick_recipe(training={"epochs": 4, "checkpoint_seconds": 0})
    return generate_here(photos, tmp_path / "run", recipe).run


def test_resuming_gives_the_weights_of_an_unbroken_training(run, tmp_path):
    syllabus = plan_training(run, run.manifest.recipe, TINY)
    epochs = []

    def keep(epoch, folder):
        epochs.append(epoch)
        shutil.copytree(folder, tmp_path / f"epoch-{len(epochs)}")

    train_detectors(syllabus, Ranks(CPU), keep, None)
    unbroken = read_config(run.detector("default"))
    assert unbroken.validation_accuracy == max(epoch["validation_accuracy"] for epoch in epochs)
    assert not plan_training(run, run.manifest.recipe, TINY).detectors

    run.folder.delete("detectors")
    train_detectors(syllabus, Ranks(CPU), keep, tmp_path / "epoch-2")
    assert [epoch["epoch"] for epoch in epochs] == [1, 2, 3, 4, 3, 4]
    assert epochs[-1]["train_loss"] == epochs[3]["train_loss"]
    assert read_config(run.detector("default")) == unbroken
    log = EventAccumulator(run.folder.path("logs/default")).Reload()
    assert [event.step for event in log.Scalars("validation_accuracy")] == [1, 2, 3, 4]


def test_a_run_alone_cannot_make_training_import_code(run):
    with pytest.raises(InputError, match=f"--victim {TINY}"):
        plan_training(run, run.manifest.recipe)


def test_a_detector_for_a_vision_transformer(photos, tmp_path):
    victim = "tests.victims:transformer"
    strong = {"pgd-linf": {"eps": 32 / 255, "step": 8 / 255, "targeted": False}}
    run = generate_here(photos, tmp_path, quick_recipe(victim=victim, attack_settings=strong)).run
    train_detectors(plan_training(run, run.manifest.recipe, victim), Ranks(CPU), lambda *_: 0, None)
    assert evaluate_in_process(run, victim, CPU)["results"][0]["auroc"] > 0.8


def test_too_few_photos(photos, tmp_path):
    run = generate_here(photos, tmp_path, quick_recipe(), limit=1).run
    with pytest.raises(InputError, match="more photos"):
        plan_training(run, run.manifest.recipe, TINY)
