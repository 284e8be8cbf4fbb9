"""The classifier under attack: its unmodified fp32 self, and a tuned copy for gradients."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attrdet.errors import InputError
from attrdet.recipe import Precision
from attrdet.victim import hardware
from attrdet.victim.loading import Traits, load_classifier
from attrdet.victim.tuning import Network, tune

T = TypeVar("T")


class Victim:
    def __init__(
        self,
        model: nn.Module,
        traits: Traits,
        precision: Precision = "auto",
        device: torch.device | None = None,
    ) -> None:
        self.device = device or hardware.default_device()
        self.reference, self.traits, self.precision = model.to(self.device), traits, precision
        self.batch_size = hardware.batch_size(self.device, traits.size)

    @classmethod
    def load(
        cls,
        name: str,
        size: int | None = None,
        precision: Precision = "auto",
        device: torch.device | None = None,
    ) -> "Victim":
        return cls(*load_classifier(name, size), precision, device)

    def expect(self, digest: str) -> "Victim":
        """Runs and detectors belong to one victim's weights."""
        if self.traits.digest != digest:
            raise InputError(
                "This victim's weights are not those that the run or detector was made with; "
                "use the same victim, or start a new run."
            )
        return self

    @cached_property
    def network(self) -> Network:
        return tune(self.reference, self.probe(), hardware.dtypes(self.device, self.precision))

    @cached_property
    def fp32_network(self) -> Network:
        if self.network.dtype == torch.float32:
            return self.network
        return tune(self.reference, self.probe(), [torch.float32])

    def finite(self, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """`compute()`, done again in fp32 if 16 bits overflowed. The victim then stays in fp32."""
        results = compute()
        if self.network.dtype == torch.float16 and not all(
            tensor.isfinite().all() for tensor in results.values()
        ):
            self.network = self.fp32_network
            return compute()
        return results

    def probe(self) -> Tensor:
        """Two smooth synthetic images."""
        coarse = torch.rand(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))
        return F.interpolate(coarse, self.traits.size, mode="bilinear").to(self.device)

    def predict(self, pixels: Tensor, known: Tensor | None = None) -> Tensor:
        """The classes that the unmodified fp32 victim gives to 8-bit images.

        `known` is what `network.clear_classes` has said of them already.
        """
        classes = (
            torch.full((len(pixels),), -1, device=self.device) if known is None else known.clone()
        )
        # Making the fused fp32 copy takes seconds, which a few images do not repay.
        if (unknown := classes < 0).sum() > 2:
            fused = self.fp32_network
            classes[unknown] = self.in_batches(
                lambda batch: fused.clear_classes(fused(to_unit(batch))), pixels[unknown]
            )
        if (close := classes < 0).any():
            classes[close] = self.in_batches(
                lambda x: self.logits(to_unit(x)), pixels[close]
            ).argmax(1)
        return classes

    @hardware.true_fp32()
    def logits(self, images: Tensor) -> Tensor:
        """The unmodified victim's."""
        return self.reference(images)

    def in_batches(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return torch.cat(self.per_batch(function, *tensors))

    def per_batch(self, function: Callable[..., T], *tensors: Tensor) -> list[T]:
        """Maps `function` over batches of the tensors' rows, halving them when memory runs out."""
        results, done, total = [], 0, len(tensors[0])
        while done < total:
            size = min(self.batch_size, total - done)
            try:
                results.append(function(*(tensor[done : done + size] for tensor in tensors)))
                done += size
            except torch.OutOfMemoryError:
                if size == 1:
                    raise
                self.batch_size = size // 2
        return results


def to_unit(pixels: Tensor) -> Tensor:
    """8-bit pixels as floats in [0, 1]."""
    return pixels.contiguous().float() / 255
