"""Captum's attribution methods, by name, on the unmodified victim."""

import inspect
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attrdet.attributions.gradients import guided_backprop
from attrdet.errors import InputError, gist
from attrdet.seeds import seeded
from attrdet.victim import Victim

BLOCKS = 14  # Perturbation methods remove blocks of a 14×14 grid, not single pixels.
GUIDED = ("GuidedBackprop", "GuidedGradCam", "Deconvolution")


def captum_method(
    victim: Victim, name: str, images: Tensor, classes: Tensor, baseline: Tensor
) -> Tensor:
    import captum.attr

    kind = getattr(captum.attr, name, None)
    if not (isinstance(kind, type) and issubclass(kind, captum.attr.Attribution)):
        raise InputError(f"Captum has no method {name!r}; use a class of captum.attr.")
    if name in GUIDED:
        _check_guidable(victim, name, images[:1], classes[:1])
    convs = [m for m in victim.reference.modules() if isinstance(m, nn.Conv2d)]
    size = images.shape[-1]
    block = -(-size // BLOCKS)
    cells = torch.arange(size, device=images.device) // block
    offered = {
        "baselines": baseline.expand(1, 3, size, size).contiguous(),
        "feature_mask": (cells[:, None] * BLOCKS + cells)[None, None],
        "sliding_window_shapes": (3, block, block),
        "strides": (3, block, block),
        "internal_batch_size": victim.batch_size,
        "perturbations_per_eval": victim.batch_size,
    }
    maps = []
    try:
        method = kind(victim.reference, **_accepted(kind, {"layer": convs[-1]} if convs else {}))
        arguments = _accepted(method.attribute, offered)
        for image, target in zip(images.split(1), classes.tolist(), strict=True):
            with seeded(0), warnings.catch_warnings(action="ignore"):
                found = method.attribute(image.clone().requires_grad_(), target=target, **arguments)
            maps.append(F.interpolate(found.detach().sum(1, True), size, mode="bilinear"))
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"captum:{name} does not run on this victim ({gist(error)}); choose another method."
        ) from error
    return torch.cat(maps)


def _accepted(function: Any, offered: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters}


def _check_guidable(victim: Victim, name: str, images: Tensor, classes: Tensor) -> None:
    guided_backprop(victim, images, classes)
    if not any(isinstance(module, nn.ReLU) for module in victim.reference.modules()):
        raise InputError(f"captum:{name} guides only nn.ReLU modules; use --attribution gbp.")
