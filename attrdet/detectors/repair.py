"""A second opinion on a flagged image: mask its patch, or purify its pixels."""

import io

import numpy as np
import torch
from PIL import Image, ImageFilter

from attrdet.store.images import Pixels, to_array, to_image
from attrdet.victim import Victim, to_unit

MARGIN = 2  # Pixels masked beyond the box, whose edges are known to about that.


def repaired_class(victim: Victim, pixels: Pixels, box: list[int] | None) -> int:
    versions = [_masked(pixels, box)] if box else _purified(pixels)
    images = to_unit(torch.from_numpy(np.stack(versions)).to(victim.device))
    return int(victim.logits(images).log_softmax(1).mean(0).argmax())


def _masked(pixels: Pixels, box: list[int]) -> Pixels:
    """Fills the box with mirror images of what lies around it, which keeps the texture."""
    from scipy.ndimage import distance_transform_edt

    x0, y0, x1, y1 = box
    hole = np.zeros(pixels.shape[1:], bool)
    hole[max(0, y0 - MARGIN) : y1 + MARGIN, max(0, x0 - MARGIN) : x1 + MARGIN] = True
    nearest = distance_transform_edt(hole, return_distances=False, return_indices=True)
    mirrored = (2 * nearest - np.indices(hole.shape)).clip(0, len(hole) - 1)
    rows, columns = np.where(hole[*mirrored], nearest, mirrored)
    return pixels[:, rows, columns]


def _purified(pixels: Pixels) -> list[Pixels]:
    """Without fine colour, off the pixel grid that the attack was made for, and through a JPEG."""
    bright, *colours = to_image(pixels).convert("YCbCr").split()
    colours = [colour.filter(ImageFilter.GaussianBlur(2)) for colour in colours]
    versions = []
    for radius, scale, quality in ((0, 0.8, 50), (0.7, 1.12, 30)):
        image = Image.merge("YCbCr", [bright.filter(ImageFilter.GaussianBlur(radius)), *colours])
        file, side = io.BytesIO(), round(scale * image.width)
        image.resize((side, side)).save(file, "JPEG", quality=quality)
        versions.append(to_array(Image.open(file).resize(image.size)))
    return versions
