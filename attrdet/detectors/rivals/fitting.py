"""Logistic regression, and the choice of a candidate and its threshold."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import auc, roc_curve
from torch import Tensor

from attrdet.detectors.rivals.base import Candidate, Features, Pairs

COMPONENTS = 512
STRENGTHS = (1e-3, 1e-2, 1e-1, 1.0, 10.0)  # scikit-learn's C.
REGRESSION = (
    f"The logistic regression sees the first {COMPONENTS} principal components of the "
    "standardised features, and its L2 penalty is tuned."
)


def regressions(
    setting: str, view: Callable[[Features], Tensor], train: Pairs
) -> Iterator[Candidate]:
    """One for each strength of the penalty, on what `view` makes of the features."""
    x = torch.cat([view(train.benign), view(train.attacked)]).flatten(1).float()
    mean, deviation = x.mean(0), x.std(0)
    deviation = deviation.where(deviation > 1e-12, 1)
    x = (x - mean) / deviation
    _, _, axes = torch.svd_lowrank(x, q=min(COMPONENTS, *x.shape))
    components = (x @ axes).double().cpu().numpy()
    labels = np.repeat([0, 1], len(x) // 2)

    def score(weights: Tensor, bias: float, features: Features) -> Tensor:
        return (view(features).flatten(1).float() - mean) / deviation @ weights + bias

    model = LogisticRegression(solver="newton-cholesky", warm_start=True)
    for strength in STRENGTHS:
        model.set_params(C=strength).fit(components, labels)
        weights = axes @ axes.new_tensor(model.coef_[0])
        bias = float(model.intercept_[0])
        yield Candidate(f"{setting}, C = {strength:g}", partial(score, weights, bias))


@dataclass(frozen=True)
class Tuned:
    candidate: Candidate
    threshold: float
    accuracy: float
    merit: tuple[float, float]


def tune(candidates: Iterable[Candidate], validation: Pairs) -> Tuned:
    """The best by accuracy plus AUROC; among equals, the one that parts the labels furthest."""
    return max((_assess(each, validation) for each in candidates), key=lambda tuned: tuned.merit)


def _assess(candidate: Candidate, validation: Pairs) -> Tuned:
    benign, attacked = (
        candidate.score(features).detach().double().cpu().numpy()
        for features in (validation.benign, validation.attacked)
    )
    labels, scores = np.repeat([0, 1], len(benign)), np.concatenate([benign, attacked])
    alarms, hits, cuts = roc_curve(labels, scores, drop_intermediate=False)
    # Point i flags the scores from cuts[i] up: none at the first, and all at the last.
    accuracies = ((1 + hits - alarms) / 2).round(12)[:-1]
    ties = np.flatnonzero(accuracies == accuracies.max())
    best = ties[len(ties) // 2]
    threshold = (cuts[best] + cuts[best + 1]) / 2 if best else cuts[1]
    separation = (attacked.mean() - benign.mean()) / (attacked.std() + benign.std() + 1e-12)
    merit = (round(accuracies[best] + auc(alarms, hits), 9), separation)
    return Tuned(candidate, float(threshold), float(accuracies[best]), merit)
