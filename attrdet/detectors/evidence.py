"""What the default detector looks at: how much of a prediction rests on the finest detail."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.attributions.gradients import blur
from attrdet.victim import Victim, to_unit
from attrdet.victim.tuning import gradient

CELL = 4  # The attribution maps' resolution, in pixels.
CHANNELS = {"residual": 3, "attribution": 4, "response": 20}


def evidence(victim: Victim, pixels: Tensor) -> dict[str, Tensor]:
    """Three inputs for each image.

    residual: the image minus its blur, compressed into int8.
    attribution: per cell, the predicted class's attribution from that blur, and its gradient.
    response: how the logits move under two denoisers, and the attribution's totals.
    """
    parts = victim.per_batch(lambda x: victim.finite(lambda: _evidence(victim, x)), pixels)
    return {name: torch.cat([part[name] for part in parts]) for name in CHANNELS}


def _evidence(victim: Victim, pixels: Tensor) -> dict[str, Tensor]:
    images = to_unit(pixels)
    blurred = blur(images)
    residual = images - blurred
    seen = []

    def lead(logits: Tensor) -> Tensor:
        seen.append(logits.detach())
        return _lead(logits, logits.argmax(1, keepdim=True))

    _, grad = gradient(victim.network, images, lead)
    logits = seen[0]
    attribution = (grad * residual).sum(1, keepdim=True)
    strength = grad.abs().mean(1, keepdim=True)
    area = images[0, 0].numel()
    maps = [
        _cells(attribution * area / 50).asinh(),
        _log(_cells(attribution.abs())),
        _log(_cells(strength)),
        _cells(attribution) / (_cells(attribution.abs()) + 1e-12),
    ]
    total = attribution.sum((1, 2, 3))
    lengths = [x.flatten(1).norm(dim=1) + 1e-12 for x in (grad, residual)]
    first, second = logits.topk(2).values.unbind(1)
    response = [
        _log(first - second + 0.02),
        lead(logits).asinh(),
        _log(logits.std(1)),
        total.asinh(),
        (100 * total / lengths[0] / lengths[1]).asinh(),
        *map(_log, lengths),
        _log(_cells(strength).amax((1, 2, 3))),
        *_moves(logits, victim.network(blurred)),
        *_moves(logits, victim.network(_median(images))),
    ]
    return {
        "residual": (20 * (255 * residual).asinh()).round().to(torch.int8),
        "attribution": torch.cat(maps, dim=1).half(),
        "response": torch.stack(response, dim=1),
    }


def _moves(logits: Tensor, denoised: Tensor) -> list[Tensor]:
    top = logits.argmax(1, keepdim=True)
    change = logits - denoised
    change = change - change.mean(1, keepdim=True)
    return [
        _log(change.std(1)),
        _log(change.std(1) / (denoised.std(1) + 1e-6)),
        change.gather(1, top)[:, 0].asinh(),
        _lead(denoised, top).asinh(),
        change.gather(1, denoised.argmax(1, keepdim=True))[:, 0].asinh(),
        (denoised > denoised.gather(1, top)).sum(1).log1p(),
    ]


def _lead(logits: Tensor, classes: Tensor) -> Tensor:
    """The log-odds of each class against all the others."""
    return logits.gather(1, classes)[:, 0] - logits.scatter(1, classes, -torch.inf).logsumexp(1)


def _median(images: Tensor) -> Tensor:
    """The median of three neighbours along each row, then along each column."""
    x = F.pad(images, (1, 1, 1, 1), mode="replicate")
    for dim in (2, 3):
        a, b, c = (x.narrow(dim, start, x.shape[dim] - 2) for start in range(3))
        x = a.minimum(b).maximum(a.maximum(b).minimum(c))
    return x


def _cells(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, CELL, ceil_mode=True)


def _log(x: Tensor) -> Tensor:
    return (x + 1e-7).log()
