"""Jha et al.: hide the most attributed pixels, and see whether the label flips."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.attributions import attribute
from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival
from attrdet.detectors.rivals.disagreement import SOFT, by_measure, disagreement
from attrdet.recipe import AttackSettings, Attribution

POINTS = 10
SHARES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1)
SMOOTHING = {"pixels": 1, "5×5 neighbourhoods": 5}


class Masking(Rival):
    learns = False

    def departures(self) -> list[str]:
        return [
            f"Integrated Gradients takes {POINTS} points from the mean colour, which also fills "
            "the masked pixels.",
            f"The masked share is tuned from {SHARES[0]:.1%} to {SHARES[-1]:.0%}.",
            "Pixels are ranked by their 5×5 neighbourhoods if that validates better.",
            SOFT,
        ]

    def features(self, images: Tensor) -> Features:
        victim = self.victim()
        logits = victim.network(images)
        settings = Attribution(baseline="mean", points=POINTS)
        maps = attribute(victim, ["ig"], settings, images, logits.argmax(1))["ig"]
        sizes = maps.sum(1, keepdim=True).abs()
        fill = images.new_tensor(victim.traits.mean).view(1, 3, 1, 1)
        features = {}
        for name, side in SMOOTHING.items():
            ranked = F.avg_pool2d(sizes, side, 1, side // 2)
            ordered, trials = ranked.flatten(1).sort(1, descending=True).values, []
            for share in SHARES:
                cut = ordered[:, math.ceil(share * self.size**2) - 1, None, None, None]
                masked = torch.where(ranked >= cut, fill, images)
                trials.append(disagreement(logits, victim.network(masked)))
            features[name] = torch.stack(trials, dim=1)
        return features

    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
        for name in SMOOTHING:
            for place, share in enumerate(SHARES):
                yield from by_measure(name, f"{share:.1%} of {name}", slice(place, place + 1))
