"""Projected gradient descent (Madry et al.) from a random start."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from attrdet.attacks.loop import Attacked, ascend, draw, generators, groups, misleading, per_image
from attrdet.attacks.norms import BALLS
from attrdet.recipe import Pgd
from attrdet.victim import Victim, to_unit


def pgd(
    victim: Victim, settings: Pgd, pixels: Tensor, classes: Tensor, seeds: Sequence[int]
) -> Attacked:
    eps = per_image(torch.tensor(draw(settings.eps, seeds, "eps"), device=victim.device))
    targeted = torch.tensor(draw(settings.targeted, seeds, "targeted"), device=victim.device)

    def attack(steps: int, rows: Tensor) -> Tensor:
        ball = BALLS[settings.norm](to_unit(pixels[rows]), eps[rows])
        noise = torch.stack([ball.sample(pixels.shape[1:], g) for g in generators(seeds, rows)])
        start = ball.project(ball.images + ball.eps * noise.to(victim.device))
        objective = misleading(classes[rows], targeted[rows], victim.traits.num_classes)
        step = settings.step or ball.eps * min(1, 2.5 / steps)
        return ball.round(ascend(victim.network, start, objective, ball, step, steps))

    attacked = torch.empty_like(pixels)
    for steps, rows in groups(draw(settings.steps, seeds, "steps")):
        attacked[rows] = victim.in_batches(partial(attack, steps), rows)
    return Attacked(attacked)
