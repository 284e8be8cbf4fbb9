"""Projected gradient descent (Madry et al.) from a random start."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.attacks.loop import (
    Attacked,
    Threat,
    ascend,
    draw,
    generators,
    groups,
    misleading,
    per_image,
)
from attrdet.attacks.norms import BALLS, L2, Linf
from attrdet.recipe import Pgd
from attrdet.victim import Victim, to_unit
from attrdet.victim.tuning import Forward


@dataclass(frozen=True)
class _Coarse:
    """A ball whose steps follow each image's gradient only down to its grain."""

    ball: Linf | L2
    grains: list[int]

    def smooth(self, x: Tensor) -> Tensor:
        if max(self.grains) == 1:
            return x
        pooled = map(partial(F.avg_pool2d, ceil_mode=True), x.split(1), self.grains)
        return torch.cat([F.interpolate(each, x.shape[2:], mode="bilinear") for each in pooled])

    def direction(self, grad: Tensor) -> Tensor:
        return self.ball.direction(self.smooth(grad))

    def project(self, x: Tensor) -> Tensor:
        return self.ball.project(x)


def pgd(
    victim: Victim, settings: Pgd, pixels: Tensor, classes: Tensor, seeds: Sequence[int]
) -> Attacked:
    eps = per_image(torch.tensor(draw(settings.eps, seeds, "eps"), device=victim.device))
    targeted = torch.tensor(draw(settings.targeted, seeds, "targeted"), device=victim.device)
    grains = torch.tensor(draw(settings.grain, seeds, "grain"))

    def threat_of(rows: Tensor) -> _Coarse:
        ball = BALLS[settings.norm](to_unit(pixels[rows]), eps[rows])
        return _Coarse(ball, grains[rows].tolist())

    def climb(
        forward: Forward, x: Tensor, rows: Tensor, threat: Threat, steps: int, best: bool = False
    ) -> Tensor:
        objective = misleading(classes[rows], targeted[rows], victim.traits.num_classes)
        step = settings.step or eps[rows] * min(1, 2.5 / steps)
        return ascend(forward, x, objective, threat, step, steps, keep_best=best)

    def rescue(x: Tensor, rows: Tensor) -> Tensor:
        """Goes on with the gradient taken at the 8-bit image."""
        threat = threat_of(rows)

        def rounded(x: Tensor) -> Tensor:
            return victim.network(x + (to_unit(threat.ball.round(x.detach())) - x.detach()))

        return threat.ball.round(climb(rounded, x, rows, threat, settings.rescue_steps, best=True))

    def attack(steps: int, rows: Tensor) -> Tensor:
        ball = (threat := threat_of(rows)).ball
        noise = torch.stack([ball.sample(pixels.shape[1:], g) for g in generators(seeds, rows)])
        start = ball.project(ball.images + ball.eps * threat.smooth(noise.to(victim.device)))
        found = climb(victim.network, start, rows, threat, steps)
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
