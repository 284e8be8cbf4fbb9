"""The fast copy of a classifier: fused, channels-last and 16-bit, as far as each part applies."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from attrdet.victim import cone
from attrdet.victim.fusion import fuse
from attrdet.victim.hardware import true_fp32
from attrdet.victim.windows import Reframe, Window

Forward = Callable[[Tensor], Tensor]
Objective = Callable[[Tensor], Tensor]  # From logits, one number per image.


class Network(nn.Module):
    """Images in [0, 1] to fp32 logits, computed in `dtype`."""

    def __init__(self, body: nn.Module, dtype: torch.dtype, layout: torch.memory_format) -> None:
        super().__init__()
        self.body, self.dtype, self.layout = body, dtype, layout
        self.error = 0.0  # The largest on the probe, as a share of the largest logit.

    @property
    def fused(self) -> bool:
        return isinstance(self.body, fx.GraphModule)

    @true_fp32()
    def forward(self, images: Tensor) -> Tensor:
        with self._autocast(images):
            return self.body(images.contiguous(memory_format=self.layout)).float()

    def clear_classes(self, logits: Tensor) -> Tensor:
        """The top classes of its own logits; −1 where fp32 might put another one first."""
        first, second = logits.topk(2).values.unbind(1)
        safe = max(1e-2 if self.dtype == torch.float32 else 0.1, 10 * self.error)
        return logits.argmax(1).where(first - second > safe * logits.abs().amax(1), -1)

    @true_fp32()
    def of_patch(self, images: Tensor, patch: Window) -> Forward:
        """The logits of `images` as a function of what `patch` holds."""
        if not isinstance(self.body, fx.GraphModule):
            paste = Reframe(patch, Window.whole(images), images)
            return lambda contents: self(paste(contents))
        with self._autocast(images):
            restricted = cone.restrict(self.body, images, patch)

        def forward(contents: Tensor) -> Tensor:
            with self._autocast(contents):
                return restricted(contents).float()

        return forward

    def _autocast(self, x: Tensor) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(x.device.type, self.dtype if half else None, enabled=half)


@true_fp32()
def gradient(forward: Forward, x: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """Each image's objective, and its gradient with respect to that image."""
    with torch.inference_mode(False), torch.enable_grad():
        x = x.detach().requires_grad_()
        logits = forward(x)
        detached = logits.detach().requires_grad_()
        values = objective(detached)
        (seed,) = torch.autograd.grad(values.sum(), detached)
        # A confident prediction's loss has a gradient far below fp16's range. Each image's is
        # carried through the network at a size near 16, by a power of two, which loses no bits.
        largest = seed.abs().amax(1, keepdim=True).clamp(min=2.0**-120)
        scale = torch.exp2(4 - largest.log2().ceil())
        (grad,) = torch.autograd.grad(logits, x, seed * scale)
    return values.detach(), grad / scale[..., None, None]


@true_fp32()
def tune(model: nn.Module, probe: Tensor, dtypes: list[torch.dtype]) -> Network:
    """The fastest copy of `model` that agrees with it on `probe`; at worst, `model` itself."""
    expected = model(probe)
    for dtype in dtypes:
        for fused in (True, False):
            try:
                network = _copy(model, probe, dtype, fused)
                if _agrees(network, probe, expected):
                    return network
            except Exception:  # A model's own code can fail in any way under tracing or autocast.
                continue
    return Network(model, torch.float32, torch.contiguous_format)


def _copy(model: nn.Module, probe: Tensor, dtype: torch.dtype, fused: bool) -> Network:
    body = copy.deepcopy(model)
    if fused:
        body = fuse(body, probe[:1], dtype)
    layers = [(name, m) for name, m in body.named_modules() if type(m) in (nn.Linear, nn.Conv2d)]
    for name, layer in layers if dtype != torch.float32 else ():
        if layer is layers[-1][1] and isinstance(layer, nn.Linear):
            body.set_submodule(name, _Fp32(layer))
        else:
            layer.to(dtype)
    return Network(body.eval(), dtype, torch.channels_last)


def _agrees(network: Network, probe: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.1
    _, grad = gradient(network, probe, lambda logits: logits.amax(1))
    errors = network(probe) - expected
    network.error = float(errors.abs().max() / expected.abs().max())
    return bool(
        errors.norm() <= tolerance * expected.norm() and grad.isfinite().all() and grad.any()
    )


class _Fp32(nn.Module):
    """Keeps the last layer out of autocast: IDG takes differences of nearby logits."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float())
