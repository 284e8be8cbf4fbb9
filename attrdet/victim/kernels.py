"""A frozen convolution with its bias, shortcut and ReLU as one operation.

The backward pass yields the input's gradient only, so it needs no saved input. On a CPU both
directions are oneDNN convolutions over weights that were packed once.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from attrdet.victim.guided import guiding

Pair = tuple[int, int]
ONEDNN = torch.ops.mkldnn


class Kernel:
    """The portable implementation: cuDNN on a GPU."""

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        self.weight = conv.weight.detach().to(dtype, memory_format=torch.channels_last)
        self.bias = None if conv.bias is None else conv.bias.detach().to(dtype)
        self.stride, self.dilation, self.groups = conv.stride, conv.dilation, conv.groups

    def forward(self, x: Tensor, shortcut: Tensor | None, padding: Pair, relu: bool) -> Tensor:
        y = F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
        if shortcut is not None:
            y += shortcut
        return y.relu_() if relu else y

    def backward(self, grad: Tensor, shape: torch.Size, padding: Pair) -> Tensor:
        return conv2d_input(
            shape, self.weight, grad, self.stride, padding, self.dilation, self.groups
        )


class OneDnnKernel(Kernel):
    """For ungrouped, undilated convolutions on a CPU."""

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__(conv, dtype)
        self._packs: dict[Hashable, Tensor] = {}

    def forward(self, x: Tensor, shortcut: Tensor | None, padding: Pair, relu: bool) -> Tensor:
        geometry = (padding, self.stride, (1, 1), 1)
        weight = self._packed(
            ("forward", x.shape[2:], padding),
            lambda: ONEDNN._reorder_convolution_weight(self.weight, *geometry, x.shape),
        )
        conv = (weight, self.bias, *geometry)
        if shortcut is None:
            return ONEDNN._convolution_pointwise(x, *conv, "relu" if relu else "none", [], "")
        return ONEDNN._convolution_pointwise.binary(
            x, shortcut, *conv, "add", None, "relu" if relu else None, [], None
        )

    def backward(self, grad: Tensor, shape: torch.Size, padding: Pair) -> Tensor:
        # oneDNN's strided backward pass fills few vector lanes when the input is an RGB image.
        if self.stride == (1, 1) or shape[1] < 16:
            return self._by_phases(grad, shape, padding)
        spare = [
            (shape[2 + i] + 2 * padding[i] - self.weight.shape[2 + i]) % self.stride[i]
            for i in (0, 1)
        ]
        geometry = (padding, spare, self.stride, (1, 1), 1)
        weight = self._packed(
            ("backward", shape[2:], padding),
            lambda: ONEDNN._reorder_convolution_transpose_weight(
                self.weight, *geometry, grad.shape
            ),
        )
        return ONEDNN._convolution_transpose_pointwise(
            grad, weight, None, *geometry, "none", [], ""
        )

    def _by_phases(self, grad: Tensor, shape: torch.Size, padding: Pair) -> Tensor:
        """The gradient as a stride-1 convolution with one group of outputs per stride phase."""
        n, channels, height, width = shape
        (sy, sx), (ky, kx) = self.stride, self.weight.shape[2:]
        ty, tx = -(-ky // sy), -(-kx // sx)  # Taps per phase.
        plain = (sy, sx) == (1, 1)
        border = (ty - 1 - padding[0], tx - 1 - padding[1]) if plain else (ty - 1, tx - 1)
        geometry = (border, (1, 1), (1, 1), 1)

        def pack() -> Tensor:
            weight = F.pad(self.weight, (0, tx * sx - kx, 0, ty * sy - ky))
            weight = weight.reshape(-1, channels, ty, sy, tx, sx).permute(3, 5, 1, 0, 2, 4)
            weight = weight.flatten(0, 2).flip(2, 3).contiguous()
            return ONEDNN._reorder_convolution_weight(weight, *geometry, grad.shape)

        weight = self._packed(("backward", shape[2:], padding), pack)
        out = ONEDNN._convolution_pointwise(grad, weight, None, *geometry, "none", [], "")
        if plain:
            return out
        h, w = out.shape[2:]
        out = out.permute(0, 2, 3, 1).reshape(n, h, w, sy, sx * channels).transpose(2, 3)
        out = out.reshape(n, h * sy, w * sx, channels).permute(0, 3, 1, 2)
        top, left = padding
        return F.pad(out, (-left, left + width - w * sx, -top, top + height - h * sy))

    def _packed(self, key: Hashable, pack: Callable[[], Tensor]) -> Tensor:
        """The best layout depends on the input's size, and a patch's windows come in many sizes."""
        if (weight := self._packs.get(key)) is None:
            if len(self._packs) >= 4:  # Both directions, for whole images and for one window.
                self._packs.clear()
            weight = self._packs[key] = pack()
        return weight


class StemKernel:
    """Forward in fp32 and backward in 16 bits, for the layers before the first max pooling.

    In bf16, neighbouring cells of a smooth region tie, and the pooling then sends the gradient to
    the wrong one. That is most of the noise that 16 bits would add to a heat map.
    """

    def __init__(self, exact: Kernel, fast: Kernel) -> None:
        self.exact, self.fast = exact, fast

    def forward(self, x: Tensor, shortcut: Tensor | None, padding: Pair, relu: bool) -> Tensor:
        return self.exact.forward(x, shortcut, padding, relu)

    def backward(self, grad: Tensor, shape: torch.Size, padding: Pair) -> Tensor:
        return self.fast.backward(grad.to(self.fast.weight.dtype), shape, padding)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Tensor | None,
        kernel: Kernel | StemKernel,
        padding: Pair,
        relu: bool,
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            y = kernel.forward(x, shortcut, padding, relu)
        ctx.call = (kernel, x.shape, padding, relu)
        if relu:
            ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kernel, shape, padding, relu = ctx.call
        grad = grads[0].contiguous(memory_format=torch.channels_last)
        if relu:
            grad = torch.ops.aten.threshold_backward(grad, ctx.saved_tensors[0], 0)
        to_input, to_shortcut = ctx.needs_input_grad[:2]
        return (
            kernel.backward(grad, shape, padding) if to_input else None,
            grad if to_shortcut else None,
            *[None] * 3,
        )


class FusedConv(nn.Module):
    """relu(conv(x) + shortcut); the shortcut and the ReLU are optional."""

    def __init__(self, conv: nn.Conv2d, relu: bool, dtype: torch.dtype, stem: bool = False) -> None:
        super().__init__()
        assert not isinstance(conv.padding, str)
        self.padding, self.stride, self.dilation = conv.padding, conv.stride, conv.dilation
        self.kernel_size, self.relu, self.dtype = conv.kernel_size, relu, dtype
        onednn = (
            conv.weight.is_cpu
            and torch.backends.mkldnn.is_available()
            and (conv.groups, conv.dilation) == (1, (1, 1))
            and all(p < k for p, k in zip(conv.padding, conv.kernel_size, strict=True))
        )
        kind = OneDnnKernel if onednn else Kernel
        self.kernel: Kernel | StemKernel = kind(conv, dtype)
        if stem and dtype != torch.float32:
            self.kernel = StemKernel(kind(conv, torch.float32), kind(conv, dtype))
            self.dtype = torch.float32

    def forward(self, x: Tensor, shortcut: Tensor | None = None, pad: bool = True) -> Tensor:
        x = self._native(x)
        shortcut = None if shortcut is None else self._native(shortcut)
        padding = self.padding if pad else (0, 0)
        if self.relu and guiding():  # Guided Backpropagation has to see the ReLU.
            return torch.relu(_Convolve.apply(x, shortcut, self.kernel, padding, False))
        return _Convolve.apply(x, shortcut, self.kernel, padding, self.relu)

    def _native(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous(memory_format=torch.channels_last)
