"""torchattacks' attacks, by name."""

import re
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
# These spend their whole budget. Others may stop right at the boundary, which 16 bits would move.
FIXED_BUDGET = re.compile(r"\w*FGSM\w*|\w*PGD\w*|BIM")
OVERSHOOTS = [1.2**power for power in range(24)]


def torchattack(
    victim: Victim, settings: Torchattack, pixels: Tensor, classes: Tensor, seeds: Sequence[int]
) -> Attacked:
    """By default one image at a time: torchattacks draws from the global generators."""
    attack = build(victim, settings)

    def run(rows: Tensor) -> Tensor:
        images, labels = to_unit(pixels[rows]), classes[rows]
        with seeded(seeds[int(rows[0])]), torch.enable_grad():
            found = attack(images, labels).detach()
        return _round(victim, attack, images, found.nan_to_num(), labels)

    groups = torch.arange(len(pixels)).split(settings.together)
    return Attacked(torch.cat([victim.in_batches(run, rows) for rows in groups]))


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
    # torchattacks does not scale its loss, so fp16 would lose a confident prediction's gradient.
    fast = FIXED_BUDGET.fullmatch(settings.name) and victim.network.dtype != torch.float16
    network = victim.network if fast else victim.fp32_network
    try:
        return kind(network, **arguments)
    except (TypeError, ValueError, AssertionError, AttributeError) as error:
        raise InputError(
            f"torchattacks:{settings.name} rejects its settings ({gist(error)}); "
            "fix them under attack_settings in the recipe."
        ) from error


def _round(victim: Victim, attack: Any, images: Tensor, found: Tensor, labels: Tensor) -> Tensor:
    """To 8 bits, within the attack's budget if it has one."""
    name = type(attack).__name__
    norm = str(getattr(attack, "norm", "l2" if name.endswith("L2") else "linf")).lower()
    eps = getattr(attack, "eps", getattr(attack, "max_epsilon", None))

    def rounded(rows: Tensor, overshoot: float) -> Tensor:
        x = images[rows].lerp(found[rows], overshoot)
        if not eps or norm not in BALLS:
            return to_pixels(x)
        ball = BALLS[norm](images[rows], x.new_full((len(x), 1, 1, 1), eps))
        return ball.round(ball.project(x))

    rows = torch.arange(len(images), device=images.device)
    pixels, rows = rounded(rows, 1), rows[(found != images).flatten(1).any(1)]
    for overshoot in OVERSHOOTS if name in MINIMAL else ():
        if len(rows):
            tried = rounded(rows, overshoot)
            fooled = victim.predict(tried) != labels[rows]
            pixels[rows[fooled]], rows = tried[fooled], rows[~fooled]
    return pixels
