"""The paper's choice of photos, and each photo's split."""

import numpy as np

from attrdet.recipe import Recipe, Split
from attrdet.seeds import derive
from attrdet.store.images import Photo, Pixels


def rejection(photo: Photo, recipe: Recipe) -> str | None:
    """Why the photo is dropped, as far as that can be told without the victim."""
    selection = recipe.selection
    if split_of(photo, recipe.seed) not in selection.splits:
        return "other split"
    if selection.rgb_only and not photo.colour:
        return "not RGB"
    if selection.max_subject < 1 and subject_share(photo.pixels) > selection.max_subject:
        return "subject too large"
    return None


def subject_share(pixels: Pixels) -> float:
    """The area of the box around the pixels darker than Otsu's threshold, after a 5×5 blur."""
    from skimage.filters import gaussian, threshold_otsu

    grey = np.tensordot((0.299, 0.587, 0.114), pixels, axes=1)
    smooth = gaussian(grey, sigma=1.1, truncate=2 / 1.1, mode="mirror").round().astype(np.uint8)
    rows, columns = np.nonzero(smooth <= threshold_otsu(smooth))
    return float((np.ptp(rows) + 1) * (np.ptp(columns) + 1) / smooth.size)


def split_of(photo: Photo, seed: int) -> Split:
    """60/20/20 by the photo's contents, so that its copies stay together."""
    fifth = derive(seed, "split", photo.digest) % 5
    return "train" if fifth < 3 else "validation" if fifth == 3 else "test"
