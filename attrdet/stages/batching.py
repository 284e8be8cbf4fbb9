"""From streams of things to batches of tensors."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from attrdet.store.images import Pixels

T = TypeVar("T")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def stack(pictures: Iterable[Pixels], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(list(pictures))).contiguous().to(device)


def chunk_size(device: torch.device) -> int:
    """How many pictures to give a detector at a time."""
    return 8 if device.type == "cpu" else 64
