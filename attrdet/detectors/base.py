"""What training, scoring and `detect` ask of a detector's design."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attrdet.victim import Victim

Inputs = Mapping[str, Tensor]
VictimSource = Callable[[], Victim]  # Called only by the designs that need the victim.


@dataclass(frozen=True)
class Findings:
    scores: Tensor  # The log-odds of an attack.
    boxes: Tensor | None = None  # N×4 in the victim's pixels; empty where there is no patch.
    classes: Tensor | None = None  # The victim's, as far as making the inputs has shown them.


class Standardise(nn.Module):
    """Each channel to mean 0 and deviation 1 over the training set."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("std", torch.ones(channels))

    def fit(self, mean: Tensor, std: Tensor) -> None:
        self.mean.copy_(mean)
        self.std.copy_(std.where(std > 1e-6, 1))  # A heat map's blue channel is constant.

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return (x - self.mean) / self.std
        x = x.contiguous(memory_format=torch.channels_last)
        return (x - self.mean[:, None, None]) / self.std[:, None, None]


class Design(nn.Module, ABC):
    """A network with the function that makes its inputs, from pictures as a shard stores them."""

    column = "image"  # The shards' column that holds its pictures.
    harmless_copies = 0  # Harmlessly changed copies of each benign image to train on.

    def __init__(self, **channels: int) -> None:
        super().__init__()
        self.standardise = nn.ModuleDict({name: Standardise(n) for name, n in channels.items()})

    def pictures(self, victim: Victim, pixels: Tensor) -> Tensor:
        """What `column` would hold for these images."""
        return pixels

    @abstractmethod
    def inputs(self, victim: VictimSource, pictures: Tensor) -> Inputs:
        """One tensor for each name that was given to the constructor."""

    @abstractmethod
    def forward(self, inputs: Inputs) -> Findings: ...

    def loss(self, batch: Inputs) -> Tensor:
        """Summed over a batch, which holds the inputs and each example's `label` and `box`."""
        return detection_loss(self(batch).scores, batch["label"])


def detection_loss(scores: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(scores, labels.float(), reduction="sum")


def in_fp32(layer: nn.Module, x: Tensor) -> Tensor:
    """For the layers that give scores: in 16 bits, many would tie."""
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float())
