"""A second opinion on a flagged image: mask its patch, or purify its pixels."""

import io

import numpy as np
import torch
from PIL import Image, ImageFilter

from attrdet.store.images import Pixels, to_array, to_image
from attrdet.victim import Victim, to_unit

MARGIN = 4  # Pixels masked beyond the box, whose edges are known to about that.


def repaired_class(victim: Victim, pixels: Pixels, box: list[int] | None) -> int:
    versions = [_masked(pixels, box)] if box else _purified(pixels)
    images = to_unit(torch.from_numpy(np.stack(versions)).to(victim.device))
    return int(victim.fp32_network(images).log_softmax(1).mean(0).argmax())


def _masked(pixels: Pixels, box: list[int]) -> Pixels:
    """Fills the box with the mean colour around it."""

    def region(margin: int) -> tuple[slice, slice, slice]:
        x0, y0, x1, y1 = box
        rows, columns = (slice(max(0, a - margin), b + margin) for a, b in ((y0, y1), (x0, x1)))
        return slice(None), rows, columns

    inner, outer = pixels[region(MARGIN)], pixels[region(2 * MARGIN)]
    ring = max(1, outer[0].size - inner[0].size)
    masked = pixels.copy()
    masked[region(MARGIN)] = ((outer.sum((1, 2)) - inner.sum((1, 2))) / ring)[:, None, None]
    return masked


def _purified(pixels: Pixels) -> list[Pixels]:
    """Off the pixel grid that the attack was made for, and through a coarse JPEG."""
    image, versions = to_image(pixels), []
    for scale, quality in ((0.5, 50), (0.62, 35), (0.8, 20)):
        file, side = io.BytesIO(), round(scale * image.width)
        small = image.filter(ImageFilter.MedianFilter(3)).resize((side, side))
        small.save(file, "JPEG", quality=quality)
        versions.append(to_array(Image.open(file).resize(image.size)))
    return versions
