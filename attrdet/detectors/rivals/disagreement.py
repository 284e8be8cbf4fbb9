"""How far a prediction gives way when part of the image is hidden."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from attrdet.detectors.rivals.base import Candidate, Features

MEASURES = ("another class's lead", "the rise of that lead", "another class's probability")
SOFT = (
    "A changed label gives no score to set a threshold on, so the score is the best other class's "
    "lead in logits, the rise of that lead, or that class's probability, whichever validates best."
)


def disagreement(before: Tensor, after: Tensor) -> Tensor:
    """N×MEASURES, from two sets of logits. The label has changed where the first is positive."""
    classes = before.argmax(1, keepdim=True)
    was, now = (logits.scatter(1, classes, -torch.inf).amax(1) for logits in (before, after))
    lead = now - after.gather(1, classes)[:, 0]
    return torch.stack([lead, lead - (was - before.amax(1)), now - after.logsumexp(1)], dim=1)


def by_measure(name: str, setting: str, trials: slice) -> Iterator[Candidate]:
    """For a feature of N×trials×MEASURES: the largest disagreement in some of the trials."""

    def score(measure: int, features: Features) -> Tensor:
        return features[name][:, trials, measure].amax(1)

    for measure, words in enumerate(MEASURES):
        yield Candidate(f"{setting}, scored by {words}", partial(score, measure))
