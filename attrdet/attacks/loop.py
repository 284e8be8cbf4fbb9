"""The one gradient loop, and what the attacks built on it share."""

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.seeds import derive
from attrdet.victim.tuning import Forward, Objective, gradient

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Attacked:
    pixels: Tensor  # N×3×H×W, uint8.
    boxes: Tensor | None = None  # N×4, (x0, y0, x1, y1), for patches.


class Threat(Protocol):
    """What an attacker may do."""

    def direction(self, grad: Tensor) -> Tensor: ...

    def project(self, x: Tensor) -> Tensor: ...


def ascend(
    forward: Forward,
    x: Tensor,
    objective: Objective,
    threat: Threat,
    step: Tensor | float,
    steps: int,
    keep_best: bool = False,
) -> Tensor:
    """Projected gradient ascent from `x`. Nothing in it waits for the device."""
    best, highest = x, x.new_full((len(x),), -torch.inf)
    for _ in range(steps):
        values, grad = gradient(forward, x, objective)
        if keep_best:
            best, highest = x.where(per_image(values > highest), best), highest.fmax(values)
        x = threat.project(x + step * threat.direction(grad.nan_to_num_()))
    return x.where(per_image(objective(forward(x)) > highest), best) if keep_best else x


def misleading(classes: Tensor, targeted: Tensor, num_classes: int) -> Objective:
    """Away from each class or, where targeted, towards the class 100 places after it."""
    offset = 100 % num_classes or 1  # With ten classes, 100 places on is the class itself.
    goals = ((classes + offset) % num_classes).where(targeted, classes)
    sign = 1 - 2 * targeted.float()
    return lambda logits: sign * F.cross_entropy(logits, goals, reduction="none")


def draw(choices: Sequence[T], seeds: Sequence[int], purpose: str) -> list[T]:
    """One choice for each seed."""
    return [random.Random(derive(seed, purpose)).choice(choices) for seed in seeds]


def generators(seeds: Sequence[int], rows: Tensor) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seeds[row]) for row in rows.tolist()]


def groups(keys: Sequence[K]) -> Iterator[tuple[K, Tensor]]:
    """Each distinct key, with the rows that have it."""
    for key in dict.fromkeys(keys):
        yield key, torch.tensor([row for row, other in enumerate(keys) if other == key])


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)
