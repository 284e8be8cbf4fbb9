"""Projected gradient descent (Madry et al.) from a random start."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from attrdet.attacks.loop import Attacked, ascend, draw, generators, groups, misleading, per_image
from attrdet.attacks.norms import BALLS, L2, Linf
from attrdet.recipe import Pgd
from attrdet.victim import Victim, to_unit
from attrdet.victim.tuning import Forward


def pgd(
    victim: Victim, settings: Pgd, pixels: Tensor, classes: Tensor, seeds: Sequence[int]
) -> Attacked:
    eps = per_image(torch.tensor(draw(settings.eps, seeds, "eps"), device=victim.device))
    targeted = torch.tensor(draw(settings.targeted, seeds, "targeted"), device=victim.device)

    def ball_of(rows: Tensor) -> Linf | L2:
        return BALLS[settings.norm](to_unit(pixels[rows]), eps[rows])

    def climb(forward: Forward, x: Tensor, rows: Tensor, steps: int, best: bool = False) -> Tensor:
        ball = ball_of(rows)
        objective = misleading(classes[rows], targeted[rows], victim.traits.num_classes)
        step = settings.step or ball.eps * min(1, 2.5 / steps)
        return ascend(forward, x, objective, ball, step, steps, keep_best=best)

    def rescue(x: Tensor, rows: Tensor) -> Tensor:
        """Goes on with the gradient taken at the 8-bit image."""
        ball = ball_of(rows)

        def rounded(x: Tensor) -> Tensor:
            return victim.network(x + (to_unit(ball.round(x.detach())) - x.detach()))

        return ball.round(climb(rounded, x, rows, settings.rescue_steps, best=True))

    def attack(steps: int, rows: Tensor) -> Tensor:
        ball = ball_of(rows)
        noise = torch.stack([ball.sample(pixels.shape[1:], g) for g in generators(seeds, rows)])
        start = ball.project(ball.images + ball.eps * noise.to(victim.device))
        found = climb(victim.network, start, rows, steps)
        result = ball.round(found)
        if settings.rescue_steps and (undone := victim.predict(result) == classes[rows]).any():
            undone &= victim.network(found).argmax(1) != classes[rows]
            if undone.any():
                result[undone] = rescue(found[undone], rows[undone.cpu()])
        return result

    attacked = torch.empty_like(pixels)
    for steps, rows in groups(draw(settings.steps, seeds, "steps")):
        attacked[rows] = victim.in_batches(partial(attack, steps), rows)
    return Attacked(attacked)
