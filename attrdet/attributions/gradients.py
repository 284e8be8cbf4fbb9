"""The attributions that take one gradient."""

from torch import Tensor

from attrdet.attributions.detail import high_pass
from attrdet.errors import InputError
from attrdet.victim import Victim
from attrdet.victim.guided import Guided
from attrdet.victim.tuning import Objective, gradient


def logit_of(classes: Tensor) -> Objective:
    return lambda logits: logits.gather(1, classes[:, None])[:, 0]


def guided_backprop(victim: Victim, images: Tensor, classes: Tensor) -> Tensor:
    """Springenberg et al."""
    network = victim.network

    def forward(x: Tensor) -> Tensor:
        with Guided() as guide:
            logits = network(x)
        if guide.unguided or not guide.relus:
            found = ", ".join(sorted(guide.unguided)) or "none that it can reach"
            raise InputError(
                f"Guided Backpropagation needs a victim whose activations are ReLUs, and this one "
                f"has {found}; choose another attribution, such as --attribution ig."
            )
        return logits

    return victim.in_batches(lambda x, c: gradient(forward, x, logit_of(c))[1], images, classes)


def detail_attribution(victim: Victim, images: Tensor, classes: Tensor) -> Tensor:
    """The gradient times the image's finest detail: attribution from a blurred baseline."""
    grads = victim.in_batches(
        lambda x, c: gradient(victim.network, x, logit_of(c))[1], images, classes
    )
    return grads * high_pass(images)
