"""Rectangles of a feature map, at another place in each image of a batch."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Window:
    """`corners` is N×2 (row, column) on the CPU. It may reach past the map, into its padding."""

    corners: Tensor
    size: tuple[int, int]

    @staticmethod
    def whole(feature_map: Tensor) -> "Window":
        n, _, height, width = feature_map.shape
        return Window(torch.zeros(n, 2, dtype=torch.long), (height, width))

    @staticmethod
    def around(start: Tensor, stop: Tensor, feature_map: Tensor) -> "Window":
        """The smallest window inside the map that holds each image's [start, stop)."""
        size = (stop - start).amax(0)
        last = torch.tensor(feature_map.shape[2:]) - size
        return Window(torch.minimum(start, last), (int(size[0]), int(size[1])))

    def same(self, other: "Window") -> bool:
        return self.size == other.size and torch.equal(self.corners, other.corners)

    def rows_in(self, other: "Window") -> Tensor:
        """For each cell, its row in `other`'s (N·H·W)×C matrix, or -1 where it lies outside."""
        height, width = other.size
        offset = self.corners - other.corners
        y = (offset[:, :1] + torch.arange(self.size[0]))[:, :, None]
        x = (offset[:, 1:] + torch.arange(self.size[1]))[:, None, :]
        rows = (torch.arange(len(offset))[:, None, None] * height + y) * width + x
        return rows.where((y >= 0) & (y < height) & (x >= 0) & (x < width), -1).flatten()


class Reframe:
    """Turns the contents of one window into another's, taking the rest from a clean map."""

    def __init__(self, source: Window, target: Window, clean: Tensor, padding: float = 0) -> None:
        self.source, self.target = source, target
        device = clean.device
        in_clean = target.rows_in(Window.whole(clean)).to(device)
        backdrop = _rows(clean)[in_clean].masked_fill_((in_clean < 0)[:, None], padding)
        in_target = source.rows_in(target)
        self._lost = (in_target < 0).to(device)[:, None] if (in_target < 0).any() else None
        self._back = in_target.clamp(min=0).to(device)
        # Both directions are one index_select of whole rows, which runs at the speed of memcpy.
        self._pool = torch.cat([backdrop.new_empty(len(in_target), clean.shape[1]), backdrop])
        in_source = target.rows_in(source)
        unchanged = len(in_target) + torch.arange(len(in_source))
        self._forth = in_source.where(in_source >= 0, unchanged).to(device)

    def __call__(self, x: Tensor) -> Tensor:
        return _Move.apply(x, self)

    def forward(self, x: Tensor) -> Tensor:
        self._pool[: len(self._back)] = _rows(x)
        return _maps(self._pool.index_select(0, self._forth), self.target)

    def backward(self, grad: Tensor) -> Tensor:
        rows = _rows(grad).index_select(0, self._back)
        return _maps(rows if self._lost is None else rows.masked_fill_(self._lost, 0), self.source)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, reframe: Reframe) -> Tensor:
        ctx.reframe = reframe
        return reframe.forward(x).detach()  # Not a view, so later layers may work in place.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.reframe.backward(grads[0]), None


def _rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


def _maps(rows: Tensor, window: Window) -> Tensor:
    return rows.view(-1, *window.size, rows.shape[1]).permute(0, 3, 1, 2)
