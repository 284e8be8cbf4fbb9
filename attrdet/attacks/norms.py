"""The L∞ and L2 balls around a batch of images. `eps` is N×1×1×1."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Linf:
    images: Tensor
    eps: Tensor

    @staticmethod
    def sample(shape: torch.Size, generator: torch.Generator) -> Tensor:
        """A random point of the unit ball."""
        return 2 * torch.rand(shape, generator=generator) - 1

    def direction(self, grad: Tensor) -> Tensor:
        return grad.sign()

    def project(self, x: Tensor) -> Tensor:
        return (self.images + (x - self.images).clamp(-self.eps, self.eps)).clamp(0, 1)

    def round(self, x: Tensor) -> Tensor:
        """The nearest 8-bit image inside the ball."""
        levels = (self.eps * 255 + 1e-4).floor()
        return to_pixels(self.images + ((x - self.images) * 255).clamp(-levels, levels) / 255)


@dataclass(frozen=True)
class L2:
    images: Tensor
    eps: Tensor

    @staticmethod
    def sample(shape: torch.Size, generator: torch.Generator) -> Tensor:
        noise = torch.randn(shape, generator=generator)
        return noise / noise.norm() * torch.rand((), generator=generator)

    def direction(self, grad: Tensor) -> Tensor:
        return grad / (_length(grad) + 1e-10)

    def project(self, x: Tensor) -> Tensor:
        delta = x - self.images
        return (self.images + delta * (self.eps / _length(delta)).clamp(max=1)).clamp(0, 1)

    def round(self, x: Tensor) -> Tensor:
        """An 8-bit image inside the ball: rounding adds length, so shrink by just enough first."""
        delta = (x - self.images) * 255
        budget = (self.eps.double() * 255).square()
        fits, too_large = torch.zeros_like(self.eps), torch.full_like(self.eps, 2.0)
        for _ in range(14):
            scale = ((fits + too_large) / 2).clamp(max=1)
            squares = (delta * scale).round().square().sum((1, 2, 3), True, dtype=torch.float64)
            inside = squares <= budget
            fits, too_large = scale.where(inside, fits), too_large.where(inside, scale)
        return to_pixels(self.images + (delta * fits).round() / 255)


BALLS: dict[str, type[Linf] | type[L2]] = {"linf": Linf, "l2": L2}


def to_pixels(x: Tensor) -> Tensor:
    return (x * 255).round().clamp(0, 255).to(torch.uint8)


def _length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True)
