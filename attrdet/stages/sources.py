"""The forms in which the Python API takes images."""

import os
from collections.abc import Iterable

import torch
from PIL import Image
from torch import Tensor

from attrdet.errors import InputError
from attrdet.store.images import to_image

Source = str | os.PathLike[str] | Image.Image
Images = Source | Tensor | Iterable[Source | Tensor]


def sources_of(images: Images) -> Iterable[Source]:
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if isinstance(images, Tensor):
        return _rows(images)
    if hasattr(images, "shape") or not isinstance(images, Iterable):
        raise InputError(
            f"Cannot judge a {type(images).__name__}; pass paths, PIL images or tensors."
        )
    return (source for each in images for source in sources_of(each))


def _rows(images: Tensor) -> Iterable[Image.Image]:
    batch = (images[None] if images.ndim == 3 else images).detach().cpu()
    if batch.ndim != 4 or batch.shape[1] != 3:
        raise InputError(f"The tensor's shape is {tuple(images.shape)}; pass N×3×H×W.")
    if batch.dtype != torch.uint8:
        if not batch.is_floating_point() or not ((batch > -1e-4) & (batch < 1 + 1e-4)).all():
            raise InputError("The tensor is neither uint8 nor in [0, 1]; pass it unnormalised.")
        batch = (batch.float() * 255).round().byte()
    return map(to_image, batch.numpy())
