"""Feature squeezing (Xu et al.): how far the softmax moves when an image is simplified."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.attributions.detail import blur
from attrdet.detectors.rivals.base import Candidate, Features, Pairs, Rival
from attrdet.recipe import AttackSettings

SEARCH = 7


def quantise(bits: int, images: Tensor) -> Tensor:
    return (images * (2**bits - 1)).round() / (2**bits - 1)


def median(side: int, images: Tensor) -> Tensor:
    """The upper median, by a bubble sort of whole images: torch's own is slow on so few values."""
    values = list(_shifts(images, side))
    for done in range((len(values) + 1) // 2):
        for i in range(len(values) - 1 - done):
            a, b = values[i : i + 2]
            values[i : i + 2] = a.minimum(b), a.maximum(b)
    return values[len(values) // 2]


def non_local_means(strength: int, images: Tensor) -> Tensor:
    """Each pixel's mean over those nearby whose 3×3 surroundings are like its own."""
    total, weights = torch.zeros_like(images), torch.zeros_like(images[:, :1])
    for shifted in _shifts(images, SEARCH):
        distance = blur((shifted - images).square().mean(1, keepdim=True))
        weight = (distance * -((255 / strength) ** 2)).clamp(min=-30).exp()
        total.addcmul_(shifted, weight)
        weights += weight
    return total / weights


FAMILIES: list[dict[str, Callable[[Tensor], Tensor]]] = [
    {f"{bits} bits": partial(quantise, bits) for bits in (3, 4, 5, 6)},
    {f"{side}×{side} median": partial(median, side) for side in (2, 3)} | {"3×3 blur": blur},
    {f"non-local means {strength}": partial(non_local_means, strength) for strength in (4, 12)},
]


class Squeezing(Rival):
    learns = False

    def departures(self) -> list[str]:
        return [
            "One bit depth, one local filter and one non-local filter are chosen on validation "
            "data, and any two of them may be left out.",
            "A 3×3 blur is offered beside the median filters.",
            f"Non-local means searches {SEARCH}×{SEARCH} pixels, in RGB.",
        ]

    def features(self, images: Tensor) -> Features:
        network = self.victim().network
        # Strong attacks saturate the softmax, and fp32 would tie their distances at 2.
        before = network(images).double().softmax(1)
        return {
            name: (network(squeeze(images)).double().softmax(1) - before).abs().sum(1)
            for family in FAMILIES
            for name, squeeze in family.items()
        }

    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]:
        def score(names: list[str], features: Features) -> Tensor:
            return reduce(torch.maximum, (features[name] for name in names))

        for picks in product(*(["", *family] for family in FAMILIES)):
            if names := [name for name in picks if name]:
                yield Candidate(", ".join(names), partial(score, names))


def _shifts(images: Tensor, side: int) -> Iterator[Tensor]:
    size = images.shape[-1]
    padded = F.pad(images, (side // 2, (side - 1) // 2) * 2, mode="replicate")
    return (padded[..., y : y + size, x : x + size] for y, x in product(range(side), repeat=2))
