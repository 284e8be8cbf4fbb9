"""ML-LOO (Yang et al.): the spread of leave-one-out attributions, in many layers."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise, product

import torch
from torch import Tensor

from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival
from attrdet.detectors.rivals.fitting import REGRESSION, regressions
from attrdet.detectors.rivals.layers import Layers
from attrdet.recipe import AttackSettings

GRID = 7
DEPTHS = [step / 8 for step in range(1, 9)]


class LeaveOneOut(Rival):
    def departures(self) -> list[str]:
        return [
            f"It blacks out the {GRID**2} blocks of a {GRID}×{GRID} grid, not each pixel value.",
            f"It reads up to {len(DEPTHS)} evenly spaced blocks of the victim, and the predicted "
            "class's logit as well as its probability.",
            "It takes the logarithms of the interquartile ranges if that validates better.",
            REGRESSION,
        ]

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.victim())

    def features(self, images: Tensor) -> Features:
        classes = self.victim().network(images).argmax(1, keepdim=True)
        names = self.layers.spread(DEPTHS)
        edges = [self.size * step // GRID for step in range(GRID + 1)]
        records = []
        for (top, bottom), (left, right) in product(pairwise(edges), repeat=2):
            occluded = images.clone()
            occluded[..., top:bottom, left:right] = 0
            logits, means = self.layers.read(
                occluded, names, lambda maps: maps.mean((2, 3), dtype=torch.float32)
            )
            outputs = [x.gather(1, classes) for x in (logits, logits.softmax(1))]
            records.append(torch.cat(means + outputs, dim=1))
        # An attribution is the change from the whole image's value, which a range does not see.
        ordered = torch.stack(records, dim=2).sort(2).values
        return {"ranges": ordered[..., 3 * GRID**2 // 4] - ordered[..., GRID**2 // 4]}

    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
        yield from regressions("ranges", lambda f: f["ranges"], train)
        yield from regressions("log ranges", lambda f: (f["ranges"] + 1e-5).log(), train)
