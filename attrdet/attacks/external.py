"""torchattacks' attacks, by name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attrdet.attacks.loop import Attacked
from attrdet.attacks.norms import BALLS, to_pixels
from attrdet.errors import InputError, gist
from attrdet.recipe import Torchattack
from attrdet.seeds import seeded
from attrdet.victim import Victim, to_unit

# These stop at the decision boundary, and rounding undoes that: go just far enough to survive it.
MINIMAL = ("CW", "DeepFool", "EADEN", "EADL1", "FAB")
OVERSHOOTS = [1.2**power for power in range(24)]


def torchattack(
    victim: Victim, settings: Torchattack, pixels: Tensor, classes: Tensor, seeds: Sequence[int]
) -> Attacked:
    """One image at a time: torchattacks draws from the global generators."""
    attack = build(victim, settings)
    results = []
    for image, label, seed in zip(to_unit(pixels).split(1), classes.split(1), seeds, strict=True):
        with seeded(seed), torch.enable_grad():
            found = attack(image, label).detach()
        results.append(_round(victim, attack, image, found.nan_to_num(), label))
    return Attacked(torch.cat(results))


def build(victim: Victim, settings: Torchattack) -> Any:
    try:
        import torchattacks
    except ImportError as error:
        raise InputError(
            "torchattacks is not installed; run `pip install --no-deps torchattacks` "
            "(its own pins would downgrade requests)."
        ) from error
    if settings.name not in torchattacks.__all__:
        raise InputError(
            f"torchattacks has no {settings.name!r}; use one of {', '.join(torchattacks.__all__)}."
        )
    kind = getattr(torchattacks, settings.name)
    arguments = dict(settings.arguments)
    if "n_classes" in kind.__init__.__code__.co_varnames:
        arguments.setdefault("n_classes", min(10, victim.traits.num_classes))
    try:
        # Many of these stop right at the decision boundary, which 16 bits would move.
        return kind(victim.fp32_network, **arguments)
    except (TypeError, ValueError, AssertionError, AttributeError) as error:
        raise InputError(
            f"torchattacks:{settings.name} rejects its settings ({gist(error)}); "
            "fix them under attack_settings in the recipe."
        ) from error


def _round(victim: Victim, attack: Any, image: Tensor, found: Tensor, label: Tensor) -> Tensor:
    """To 8 bits, within the attack's budget if it has one."""
    name = type(attack).__name__
    norm = str(getattr(attack, "norm", "l2" if name.endswith("L2") else "linf")).lower()
    eps = getattr(attack, "eps", getattr(attack, "max_epsilon", None))
    ball = BALLS[norm](image, image.new_full((1, 1, 1, 1), eps)) if eps and norm in BALLS else None

    def rounded(x: Tensor) -> Tensor:
        return ball.round(ball.project(x)) if ball else to_pixels(x)

    if name in MINIMAL and not torch.equal(found, image):
        for overshoot in OVERSHOOTS:
            if victim.predict(pixels := rounded(image + overshoot * (found - image))) != label:
                return pixels
    return rounded(found)
