"""Attacks: 8-bit images in, 8-bit images within their budget out."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from attrdet.attacks import external
from attrdet.attacks.lavan import lavan
from attrdet.attacks.loop import Attacked
from attrdet.attacks.pgd import pgd
from attrdet.recipe import AttackSettings, Lavan, Pgd, Torchattack
from attrdet.victim import Victim

KINDS: dict[type, Callable[[Victim, Any, Tensor, Tensor, Sequence[int]], Attacked]] = {
    Pgd: pgd,
    Lavan: lavan,
    Torchattack: external.torchattack,
}


def attack(
    victim: Victim, settings: AttackSettings, pixels: Tensor, classes: Tensor, seeds: Sequence[int]
) -> Attacked:
    """Pushes each image out of its class. Its seed alone decides its random choices."""
    return KINDS[type(settings)](victim, settings, pixels, classes, seeds)


def check_attack(victim: Victim, settings: AttackSettings) -> None:
    """Raises InputError now for an attack that could not run later."""
    if isinstance(settings, Torchattack):
        external.build(victim, settings)
