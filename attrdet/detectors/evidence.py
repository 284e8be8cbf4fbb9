"""What the default detector looks at: how much of a prediction rests on the finest detail."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attrdet.attributions.detail import LEVEL, blur, denoise, high_pass, to_opponent, unexplained
from attrdet.victim import Victim, to_unit
from attrdet.victim.tuning import gradient

CELL = 4  # The attribution maps' resolution, in pixels.
CHANNELS = {"residual": 3, "attribution": 6, "alignment": 14, "response": 9}


def evidence(victim: Victim, pixels: Tensor) -> dict[str, Tensor]:
    """The four inputs of `measure` in the types that they are stored in, and the clear classes."""

    def compute(pixels: Tensor) -> dict[str, Tensor]:
        images = to_unit(pixels)
        logits = victim.network(images)
        found = measure(images, logits, *trace(victim.network, denoise(images), logits))
        return found | {
            "residual": found["residual"].round().to(torch.int8),
            "attribution": found["attribution"].half(),
            "classes": victim.network.clear_classes(logits),
        }

    parts = victim.per_batch(lambda x: victim.finite(lambda: compute(x)), pixels)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def trace(network: torch.nn.Module, denoised: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The denoised images' logits, and their gradient in the direction of the images' own."""
    seen = []

    def objective(now: Tensor) -> Tensor:
        seen.append(now.detach())
        return (now * direction(logits, seen[0])).sum(1)

    _, grad = gradient(network, denoised, objective)
    return seen[0], grad


def direction(logits: Tensor, denoised: Tensor) -> Tensor:
    """Weights for the classes: half for the predicted one's lead, half for those that moved."""
    top = logits.argmax(1, keepdim=True)
    lead = (-denoised.scatter(1, top, -torch.inf).softmax(1)).scatter(1, top, 1)
    change = _centred(logits - denoised)
    return F.normalize(F.normalize(lead) + F.normalize(change * change.abs()))


def measure(images: Tensor, logits: Tensor, denoised: Tensor, grad: Tensor) -> dict[str, Tensor]:
    """Differentiable in all four arguments; `denoised` and `grad` are what `trace` returns.

    residual: the image's detail, compressed.
    attribution: per cell, the gradient's strength, and its product with the detail.
    alignment: how far that product's total is above chance. An attack is made of such gradients.
    response: how sure the victim is, and how denoising moves its logits.
    """
    detail, grad = high_pass(to_opponent(images)), to_opponent(grad)
    residual, fine_grad = unexplained(detail), high_pass(grad)
    finest, finest_grad = unexplained(high_pass(detail)), high_pass(fine_grad)
    plain, fine, finer = grad * detail, fine_grad * residual, finest_grad * finest
    # Where the photo is smooth, less detail counts for more: a matched filter.
    noise = blur(finest.square(), 2) + (0.2 * LEVEL) ** 2
    even = finer * (noise * (blur(finest_grad.square(), 2) + 1e-16)).rsqrt()
    strength = _cells(grad.abs()).mean(1, keepdim=True)
    maps = [
        _log(strength),
        _log(strength / (strength.mean((2, 3), keepdim=True) + 1e-12)),
        (_colour(_cells(plain)) * images[0, 0].numel() / 5).asinh(),
        *(_colour(_cells(x)) / (_colour(_cells(x.abs())) + 1e-9) for x in (plain, fine)),
        _colour(_cells(even)),
    ]
    products = (plain, fine, finer, even, finer / noise, even * noise.rsqrt())
    alignment = [
        *(_above_chance(band) for x in products for band in (x[:, :1], _colour(x))),
        _log(strength.mean((1, 2, 3))),
        _log(strength.amax((1, 2, 3))),
    ]
    return {
        "residual": 18 * (residual / LEVEL).asinh(),
        "attribution": torch.cat(maps, dim=1),
        "alignment": torch.stack(alignment, dim=1),
        "response": torch.stack(_response(logits, denoised), dim=1),
    }


def _response(logits: Tensor, denoised: Tensor) -> list[Tensor]:
    top, change = logits.argmax(1, keepdim=True), _centred(logits - denoised)
    first, second = logits.topk(2).values.unbind(1)
    spread = (change.var(1) + 1e-6).sqrt()
    return [
        _log(first - second + 0.1),
        _lead(logits, top).asinh(),
        _log(logits.std(1)),
        _log(spread),
        _log(spread / (denoised.std(1) + 1e-6)),
        change.gather(1, top)[:, 0].asinh(),
        _lead(denoised, top).asinh(),
        change.gather(1, denoised.argmax(1, keepdim=True))[:, 0].asinh(),
        (_lead(logits, top) - _lead(denoised, top)).asinh(),
    ]


def _lead(logits: Tensor, classes: Tensor) -> Tensor:
    """The log-odds of each class against all the others."""
    return logits.gather(1, classes)[:, 0] - logits.scatter(1, classes, -torch.inf).logsumexp(1)


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _colour(maps: Tensor) -> Tensor:
    return maps[:, 1:2] + maps[:, 2:]


def _above_chance(terms: Tensor) -> Tensor:
    """Their sum, in deviations of a sum with random signs."""
    terms = terms.flatten(1)
    return (terms.sum(1) / (terms.norm(dim=1) + 1e-9) / 4).asinh()


def _cells(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, CELL, ceil_mode=True)


def _log(x: Tensor) -> Tensor:
    return (x + 1e-7).log()
