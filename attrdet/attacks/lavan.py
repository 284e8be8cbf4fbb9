"""LaVAN (Karmon et al.): an unbounded square patch at a random place in each image."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from attrdet.attacks.loop import Attacked, ascend, draw, generators, groups, misleading, per_image
from attrdet.attacks.norms import to_pixels
from attrdet.recipe import Lavan, patch_side
from attrdet.victim import Victim, to_unit
from attrdet.victim.windows import Reframe, Window


class Unbounded:
    def direction(self, grad: Tensor) -> Tensor:
        return grad.sign()

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(0, 1)


def lavan(
    victim: Victim, settings: Lavan, pixels: Tensor, classes: Tensor, seeds: Sequence[int]
) -> Attacked:
    size = pixels.shape[-1]
    sides = [patch_side(area, size) for area in draw(settings.area, seeds, "area")]
    targeted = torch.tensor(draw(settings.targeted, seeds, "targeted"), device=victim.device)
    step = per_image(torch.tensor(draw(settings.step, seeds, "step"), device=victim.device))
    boxes = torch.empty(len(pixels), 4, dtype=torch.long)

    def attack(side: int, rows: Tensor) -> Tensor:
        sources = generators(seeds, rows)
        corners = torch.stack([torch.randint(size - side + 1, (2,), generator=g) for g in sources])
        start = torch.stack([torch.rand(3, side, side, generator=g) for g in sources])
        boxes[rows] = torch.cat([corners.flip(1), corners.flip(1) + side], dim=1)
        images, window = to_unit(pixels[rows]), Window(corners, (side, side))
        patch = ascend(
            victim.network.of_patch(images, window),
            start.to(victim.device),
            misleading(classes[rows], targeted[rows], victim.traits.num_classes),
            Unbounded(),
            step[rows],
            settings.steps,
            keep_best=True,
        )
        return to_pixels(Reframe(window, Window.whole(images), images)(patch))

    attacked = torch.empty_like(pixels)
    for side, rows in groups(sides):
        attacked[rows] = victim.in_batches(partial(attack, side), rows)
    return Attacked(attacked, boxes)
