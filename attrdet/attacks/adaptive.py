"""Orthogonal PGD (Bryniarski et al.): an attack on a classifier and its detector together."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attrdet.attacks.loop import per_image
from attrdet.attacks.norms import to_pixels
from attrdet.victim import to_unit
from attrdet.victim.hardware import true_fp32

Judge = Callable[[Tensor], tuple[Tensor, Tensor]]  # From images, the logits and the scores.

MARGIN = 0.25  # Logits to spare, so that a success in 16 bits is one in fp32.
MOMENTUM = 0.75
SCALE = 64  # Keeps small gradients inside fp16's range.


@dataclass(frozen=True)
class Bounds:
    """Each pixel's range: an L∞ ball, or a patch, or anything at all."""

    lower: Tensor
    upper: Tensor


@true_fp32()
def orthogonal_pgd(
    judge: Judge, pixels: Tensor, classes: Tensor, bounds: Bounds, step: float, steps: int
) -> Tensor:
    """Of the 8-bit iterates that fool the victim, the least suspect; with none, the last one.

    Each step serves the victim's margin until it is fooled and the detector's score after that,
    with the other's gradient projected out. Steps keep the gradient's shape, since its sign would
    put noise where it does no good, and their root mean square falls from `step` to a tenth.
    """
    x, best, free = to_unit(pixels), pixels, bounds.upper > bounds.lower
    lowest, velocity = x.new_full((len(x),), torch.inf), torch.zeros_like(x)
    for number in range(steps):
        pixels = to_pixels(x)
        margin, score, *grads = _probe(judge, to_unit(pixels), classes)
        fooled = margin < -MARGIN
        better = fooled & (score < lowest)
        best = pixels.where(per_image(better | lowest.isinf()), best)
        lowest = score.where(better, lowest)

        victims, detectors = (_unit(grad.nan_to_num() * free) for grad in grads)
        goal = detectors.where(per_image(fooled), victims)
        other = victims.where(per_image(fooled), detectors)
        velocity = MOMENTUM * velocity + _unit(goal - other * _dot(goal, other))
        length = step * 0.1 ** (number / steps) * _dot(free, free).sqrt()
        x = (x - length * _unit(velocity)).clamp(bounds.lower, bounds.upper)
    return best


def _probe(judge: Judge, images: Tensor, classes: Tensor) -> tuple[Tensor, ...]:
    """The class's margin over the next, the detector's score, and the gradient of each."""
    with torch.enable_grad():
        logits, score = judge(images.requires_grad_())
        others = logits.scatter(1, classes[:, None], -torch.inf).amax(1)
        margin = logits.gather(1, classes[:, None])[:, 0] - others
        grads = [
            torch.autograd.grad(SCALE * value.sum(), images, retain_graph=value is margin)[0]
            for value in (margin, score)
        ]
    return margin.detach(), score.detach(), *grads


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2, 3), keepdim=True)


def _unit(x: Tensor) -> Tensor:
    return x / (_dot(x, x).sqrt() + 1e-20)
