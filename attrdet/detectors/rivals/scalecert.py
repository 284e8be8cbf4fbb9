"""After ScaleCert (Han et al.): occlude the windows that hold the first layer's top neurons."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival, patches_only
from attrdet.detectors.rivals.disagreement import SOFT, by_measure, disagreement
from attrdet.detectors.rivals.layers import Layers
from attrdet.recipe import AttackSettings

GRID = 56  # Windows lie on a grid of this many cells a side.
SIDES = (9, 12, 16)
SHARES = (0.01, 0.05)
WINDOWS = 3


class ScaleCert(Rival):
    learns = False

    def departures(self) -> list[str]:
        return [
            "ScaleCert has no public code: this is a detector in its style, with no certificate.",
            "The victim is neither pruned nor fine-tuned.",
            "A first-layer position is ranked by the size of its channels, each standardised over "
            "the image.",
            f"Up to {WINDOWS} windows that hold the most top positions are filled with the mean "
            "colour, one at a time; their number, their side and the top share are tuned.",
            SOFT,
        ]

    def objection(self, attack: AttackSettings) -> str | None:
        return patches_only(attack)

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.victim())

    def features(self, images: Tensor) -> Features:
        victim = self.victim()
        logits, (energy,) = self.layers.read(images, self.layers.first, _energy)
        ordered = energy.flatten(1).sort(1, descending=True).values
        fill = images.new_tensor(victim.traits.mean).view(1, 3, 1, 1)
        cells = torch.arange(GRID, device=images.device)
        pixels = torch.arange(self.size, device=images.device) * GRID // self.size
        features = {}
        for share, side in product(SHARES, SIDES):
            cut = ordered[:, math.ceil(share * ordered.shape[1]) - 1, None, None, None]
            top, trials = F.adaptive_avg_pool2d((energy >= cut).float(), GRID), []
            for _ in range(WINDOWS):
                fullest = F.avg_pool2d(top, side, 1).flatten(1).argmax(1)
                top = top * ~_window(cells, fullest, side)
                occluded = torch.where(_window(pixels, fullest, side), fill, images)
                trials.append(disagreement(logits, victim.network(occluded)))
            features[f"top {share:.0%}, side {side}/{GRID}"] = torch.stack(trials, dim=1)
        return features

    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
        for name, count in product(sorted(train.benign), range(1, WINDOWS + 1)):
            yield from by_measure(name, f"{name}, windows: {count}", slice(count))


def _energy(maps: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(maps.float(), (2, 3), correction=0, keepdim=True)
    return ((maps - mean) / (deviation + 1e-6)).abs().mean(1, keepdim=True)


def _window(cells: Tensor, places: Tensor, side: int) -> Tensor:
    """N×1×H×W: the points whose `cells` lie in each image's window."""
    across = GRID - side + 1
    rows, columns = (
        (cells >= start[:, None]) & (cells < start[:, None] + side)
        for start in (places // across, places % across)
    )
    return rows[:, None, :, None] & columns[:, None, None, :]
