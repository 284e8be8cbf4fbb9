"""The default detector's score as a differentiable function of the image, for attacking it."""

from typing import Any

import torch
from torch import Tensor

from attrdet.attacks.adaptive import Judge
from attrdet.attributions.detail import LEVEL, denoise
from attrdet.detectors.base import Design
from attrdet.detectors.evidence import direction, measure
from attrdet.victim import Victim
from attrdet.victim.tuning import Forward, gradient

SPAN = LEVEL / 2


def surrogate(victim: Victim, design: Design) -> Judge:
    def judge(images: Tensor) -> tuple[Tensor, Tensor]:
        denoised = denoise(images)
        logits, after = victim.network(images), victim.network(denoised)
        weights = direction(logits, after)
        (grad,) = torch.autograd.grad(after, denoised, 16 * weights.detach(), retain_graph=True)
        grad = _Attribution.apply(denoised, weights, grad / 16, victim.network)
        return logits, design(measure(images, logits, after, grad)).scores

    return judge


class _Attribution(torch.autograd.Function):
    """Passes on `grad`, the gradient of weights · network(images), and differentiates it."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weights: Tensor, grad: Tensor, net: Forward) -> Tensor:
        ctx.call = (images.detach(), weights.detach(), net)
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        images, weights, network = ctx.call
        size = grads[0].square().mean((1, 2, 3), keepdim=True).sqrt() + 1e-20
        logits = []

        def objective(found: Tensor) -> Tensor:
            logits.append(found.detach())
            return (found * weights).sum(1)

        ahead, behind = (
            gradient(network, images + span * grads[0] / size, objective)[1]
            for span in (SPAN, -SPAN)
        )
        scale = size / (2 * SPAN)
        return (ahead - behind) * scale, (logits[0] - logits[1]) * scale[:, 0, 0], None, None
