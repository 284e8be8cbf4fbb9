"""Small classifiers with fixed random weights, to name as `tests.victims:NAME`."""

import os
import time
from pathlib import Path

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.second = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width))
        self.inner, self.outer = nn.ReLU(), nn.ReLU()

    def forward(self, x):
        return self.outer(self.second(self.inner(self.first(x))) + x)


def tiny(activation=nn.ReLU, seed=0):
    """Ten classes at 32 pixels, with batch-norm statistics that spread its predictions."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), activation()),
            *(Block(16), nn.Conv2d(16, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(16 * 8 * 8, 10)),
        )
        model[1].running_mean.copy_(
            model[0].bias.detach() + model[0].weight.detach().sum((1, 2, 3)) / 2
        )
        model[1].running_var.fill_(0.01)
    model.input_size = 32
    return model.eval()


def other():
    return tiny(seed=1)


def smooth():
    return tiny(nn.GELU)


def transformer():
    from timm.models.vision_transformer import VisionTransformer

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = VisionTransformer(32, 8, num_classes=10, embed_dim=32, depth=2, num_heads=2)
    model.input_size = 32
    return model.eval()


class Branching(nn.Module):
    """Its control flow depends on the data, so it cannot be traced."""

    input_size = 32

    def __init__(self):
        super().__init__()
        self.body = tiny()

    def forward(self, x):
        return self.body(x if x.sum() >= 0 else -x)


class Gated(Branching):
    """While the folder $GATE exists, each real batch leaves a note there and waits."""

    def forward(self, x):
        gate = Path(os.environ["GATE"])
        if len(x) > 2 and gate.exists():
            (gate / str(os.getpid())).touch()
            while gate.exists():
                time.sleep(0.05)
        return super().forward(x)
