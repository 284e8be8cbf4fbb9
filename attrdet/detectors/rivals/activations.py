"""Metzen et al.: a small network on one of the victim's inner feature maps."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attrdet.detectors.base import Standardise, detection_loss
from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival
from attrdet.detectors.rivals.fitting import regressions
from attrdet.detectors.rivals.layers import Layers
from attrdet.recipe import AttackSettings

DEPTHS = (0.25, 0.5, 0.75)
SIDE = 7
WIDTH = 96
EPOCHS = 16
PHOTOS = 32  # In a batch, each with its attacked twin.


class Activations(Rival):
    def departures(self) -> list[str]:
        return [
            f"The feature map is averaged down to {SIDE}×{SIDE} cells, so that it can be stored.",
            "It comes from a quarter, a half or three quarters of the victim's depth, as validates "
            "best.",
            f"The network has three convolutions of {WIDTH} channels, pools by mean and maximum, "
            f"and is trained with AdamW for up to {EPOCHS} epochs.",
            "A logistic regression on the three maps' channel means replaces it if that validates "
            "better.",
        ]

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.victim())

    def features(self, images: Tensor) -> Features:
        def shrink(maps: Tensor) -> Tensor:
            return F.adaptive_avg_pool2d(maps.float(), SIDE).clamp(-6e4, 6e4).half()

        _, maps = self.layers.read(images, self.layers.spread(DEPTHS), shrink)
        return {f"map {number}": each for number, each in enumerate(maps, 1)}

    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
        names = sorted(train.benign)

        def means(features: Features) -> Tensor:
            return torch.cat([features[n].mean((2, 3), dtype=torch.float32) for n in names], dim=1)

        def score(network: nn.Module, name: str, features: Features) -> Tensor:
            return torch.cat([network(maps) for maps in features[name].split(256)])

        yield from regressions("channel means", means, train)
        for name in names:
            for epoch, network in _train(train.benign[name], train.attacked[name]):
                yield Candidate(f"{name}, epoch {epoch}", partial(score, network, name))


class _Subnetwork(nn.Module):
    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        standardise = Standardise(sample.shape[1]).to(sample.device)
        standardise.fit(sample.mean((0, 2, 3)), sample.std((0, 2, 3)))
        self.body = nn.Sequential(standardise)
        for inputs, kernel in ((sample.shape[1], 1), (WIDTH, 3), (WIDTH, 1)):
            conv = nn.Conv2d(inputs, WIDTH, kernel, padding=kernel // 2, bias=False)
            self.body.extend([conv, nn.BatchNorm2d(WIDTH), nn.ReLU()])
        self.head = nn.Linear(2 * WIDTH, 1)

    def forward(self, maps: Tensor) -> Tensor:
        x = self.body(maps.float())
        return self.head(torch.cat([x.mean((2, 3)), x.amax((2, 3))], dim=1))[:, 0]


def _train(benign: Tensor, attacked: Tensor) -> Iterator[tuple[int, nn.Module]]:
    """A frozen copy of the network after every second epoch."""
    device, count = benign.device, len(benign)
    network = _Subnetwork(torch.cat([benign[:512], attacked[:512]]).float()).to(device)
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.05)
    batches = math.ceil(count / PHOTOS)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * batches)
    for epoch in range(1, EPOCHS + 1):
        for rows in torch.randperm(count).to(device).tensor_split(batches):
            maps = torch.cat([benign[rows], attacked[rows]])
            labels = torch.arange(len(maps), device=device) >= len(rows)
            optimizer.zero_grad()
            with torch.enable_grad():
                scores = network(maps.flip(3) if torch.rand(()) < 0.5 else maps)
                (detection_loss(scores, labels) / len(maps)).backward()
            optimizer.step()
            schedule.step()
        if epoch % 2 == 0:
            yield epoch, copy.deepcopy(network).eval().requires_grad_(False)
