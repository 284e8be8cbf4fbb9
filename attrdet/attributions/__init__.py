"""Attributions of a class's logit, and their heat maps."""

from collections.abc import Callable, Sequence

from torch import Tensor

from attrdet.attributions.external import captum_method
from attrdet.attributions.gradients import detail_attribution, guided_backprop
from attrdet.attributions.heatmap import render
from attrdet.attributions.path import integrate
from attrdet.recipe import Attribution
from attrdet.victim import Victim, to_unit

PATH_METHODS = ("ig", "idg")
METHODS: dict[str, Callable[[Victim, Tensor, Tensor], Tensor]] = {
    "gbp": guided_backprop,
    "detail": detail_attribution,
}


def attribute(
    victim: Victim, names: Sequence[str], settings: Attribution, images: Tensor, classes: Tensor
) -> dict[str, Tensor]:
    """Each named method's N×C×H×W attributions for images in [0, 1]."""
    colour = victim.traits.mean if settings.baseline == "mean" else (0.0, 0.0, 0.0)
    baseline = images.new_tensor(colour).view(1, 3, 1, 1)
    maps = {}
    if set(PATH_METHODS).intersection(names):
        maps = integrate(victim, images, classes, baseline, settings.points, "idg" in names)
    for name in names:
        if name in METHODS:
            maps[name] = METHODS[name](victim, images, classes)
        elif name not in PATH_METHODS:
            maps[name] = captum_method(victim, name.partition(":")[2], images, classes, baseline)
    return {name: maps[name] for name in names}


def heatmaps(
    victim: Victim, names: Sequence[str], settings: Attribution, pixels: Tensor, classes: Tensor
) -> dict[str, Tensor]:
    """What generation stores and what `detect` shows a heat-map detector."""
    maps = victim.finite(lambda: attribute(victim, names, settings, to_unit(pixels), classes))
    return {name: render(attributions) for name, attributions in maps.items()}


def check_attributions(victim: Victim, names: Sequence[str], settings: Attribution) -> None:
    """Raises InputError now for a method that could not run later."""
    image = victim.probe()[:1]
    doubtful = [name for name in names if name not in PATH_METHODS]
    attribute(victim, doubtful, settings, image, image.new_zeros(1).long())
