"""`attrdet train` against a plain fp32 loop on the same network."""

import json
import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

from attrdet.stages.generate import generate_in_process
from attrdet.stages.planning import plan_work
from attrdet.stages.ranks import Ranks
from attrdet.stages.syllabus import plan_training
from attrdet.stages.train import train_detectors
from attrdet.store.folder import Folder
from attrdet.store.run import Run
from attrdet.victim.hardware import default_device
from scripts.benchmark.measure import best_seconds, print_table, run_module
from scripts.benchmark.stages import PAPER
from scripts.benchmark.subjects import gather_photos


def train(
    count: int = 200, architecture: str = "resnet101", epochs: int = 3, offline: bool = False
) -> None:
    """One of the paper's detectors, on the heat maps of `count` photos. --offline needs no Ray."""
    recipe = PAPER.changed(
        {
            "victim": "scripts.benchmark.subjects:linear",
            "attacks": "pgd-linf",
            "attack_settings": {"pgd-linf": {"steps": 1, "targeted": False}},
            "attributions": "detail",
            "selection": {"max_subject": 1},
            "training": {"architecture": architecture, "epochs": epochs, "learning_rate": 0.001},
        }
    )
    with tempfile.TemporaryDirectory() as name:
        scratch, device = Path(name), default_device()
        gather_photos(None, count, scratch / "photos")
        run = Run(Folder.at(scratch / "run"))
        generate_in_process(plan_work(Folder.at(scratch / "photos"), run, recipe), device)
        before = _plain_rates(architecture)
        if offline:
            train_detectors(plan_training(run, recipe), Ranks(device), lambda *_: None, None)
        else:
            whole = run_module("attrdet", "train", run.folder)
            print(f"The whole command took {whole.seconds:.0f} s and {whole.gigabytes:.1f} GB.")
        plain = {n: max(rate, before[n]) for n, rate in _plain_rates(architecture).items()}
        history = json.loads(run.folder.read("logs/detail-pgd-linf/history.json"))["epochs"]
    # The first epoch compiles kernels, as does the plain loop's first step, which is not timed.
    ours = (epochs - 1) / sum(1 / epoch["images_per_second"] for epoch in history[1:])
    print_table(
        [architecture, "Images a second", "attrdet's speed-up"],
        *([f"plain fp32 loop, batch {n}", rate, ours / rate] for n, rate in plain.items()),
        ["attrdet train", ours, ""],
    )


def _plain_rates(architecture: str) -> dict[int, float]:
    """By batch size, on all cores, with the images already in memory."""
    device = default_device()
    model = timm.create_model(architecture, num_classes=2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=1e-4)
    sizes = (4, 8, 32) if device.type == "cpu" else (64, 128, 256)
    images = torch.randn(max(sizes), 3, 224, 224, device=device)
    labels = torch.randint(2, (max(sizes),), device=device)

    def step(size: int) -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(images[:size]), labels[:size]).backward()
        optimizer.step()

    return {size: size / best_seconds(partial(step, size), 1) for size in sizes}
