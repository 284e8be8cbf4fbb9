"""Accuracy, F1 and AUROC, with 95% intervals that stay honest at a perfect score."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from scipy.optimize import brentq
from sklearn.metrics import roc_auc_score

from attrdet.detectors.config import DetectorConfig
from attrdet.recipe import BENIGN
from attrdet.report.rivals import Outcome

Result = dict[str, Any]
Metrics = dict[str, Any]  # As report/metrics.json holds them.
Z = 1.959964


def aggregate(
    scored: Iterable[Mapping[str, Any]], detectors: Sequence[DetectorConfig], attacks: Sequence[str]
) -> list[Result]:
    """One result per detector and attack, over the attacked images and their benign twins."""
    rows = defaultdict(list)
    for row in scored:
        rows[row["detector"]].append((row["source"], row["attack"], row["score"]))
    return [
        result
        for config in detectors
        for attack in attacks
        if (
            result := _result(
                config.name, config.attribution, attack, rows[config.name], config.threshold
            )
        )
    ]


def rival_results(outcome: Outcome) -> list[Result]:
    return [
        result
        for attack, fit in outcome.fits.items()
        if (result := _result(outcome.name, None, attack, fit.scores, fit.threshold))
    ]


def rival_scores(outcome: Outcome, attacks: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {"detector": outcome.name, "source": s, "attack": a, "score": score, "fitted_for": attack}
        for attack in attacks
        if attack in outcome.fits
        for s, a, score in outcome.fits[attack].scores
    ]


def rival_summary(outcome: Outcome, attacks: Sequence[str]) -> dict[str, Any]:
    """All that is not detection accuracy. A rival that applies to no attack has no cost."""
    fits = {attack: outcome.fits[attack] for attack in attacks if attack in outcome.fits}
    seconds = [fit.seconds_per_image for fit in fits.values()]
    return {
        "departures": outcome.departures,
        "seconds_per_image": statistics.median(seconds) if seconds else None,
        "not_applicable": {a: outcome.not_applicable[a] for a in attacks if a not in fits},
        "certified_accuracy": {
            a: fit.certified_accuracy
            for a, fit in fits.items()
            if fit.certified_accuracy is not None
        },
        "tuned": {
            a: fit.model_dump(include={"setting", "validation_accuracy"}) for a, fit in fits.items()
        },
    }


def _result(
    detector: str,
    attribution: str | None,
    attack: str,
    scores: Sequence[tuple[str, str, float]],
    threshold: float,
) -> Result | None:
    benign, attacked = ({s: x for s, a, x in scores if a == kind} for kind in (BENIGN, attack))
    if not attacked:
        return None
    figures = measure([benign[source] for source in attacked], list(attacked.values()), threshold)
    names = {"detector": detector, "attack": attack, "attribution": attribution}
    return names | {"threshold": threshold} | figures


def measure(benign: Sequence[float], attacked: Sequence[float], threshold: float) -> Result:
    tp, fp = (sum(score > threshold for score in scores) for scores in (attacked, benign))
    fn, tn = len(attacked) - tp, len(benign) - fp
    n = len(benign) + len(attacked)
    auroc = float(roc_auc_score([0] * len(benign) + [1] * len(attacked), [*benign, *attacked]))
    return {
        "n": n,
        "accuracy": (tp + tn) / n,
        "accuracy_ci": wilson(tp + tn, n),
        "f1": 2 * tp / (2 * tp + fp + fn),
        # F1 is 2J / (1 + J) of the proportion J = TP / (TP + FP + FN).
        "f1_ci": [2 * j / (1 + j) for j in wilson(tp, tp + fp + fn)],
        "auroc": auroc,
        "auroc_ci": auroc_interval(auroc, len(benign), len(attacked)),
        "tp": tp,
        "fp": fp,
        "tn": tn,
        "fn": fn,
    }


def wilson(hits: int, trials: int) -> list[float]:
    centre = (hits + Z**2 / 2) / (trials + Z**2)
    half = Z * math.sqrt(hits * (trials - hits) / trials + Z**2 / 4) / (trials + Z**2)
    return [centre - half if hits else 0.0, centre + half if hits < trials else 1.0]


def auroc_interval(auroc: float, negatives: int, positives: int) -> list[float]:
    """The values that a score test with Hanley and McNeil's variance does not reject."""

    def excess(area: float) -> float:
        others = (negatives + positives) / 2 - 1
        spread = 1 + others * ((1 - area) / (2 - area) + area / (1 + area))
        return (auroc - area) ** 2 - Z**2 * area * (1 - area) * spread / (negatives * positives)

    inside = min(max(auroc, 1e-12), 1 - 1e-12)
    return [
        float(brentq(excess, 0, inside)) if auroc > 0 else 0.0,
        float(brentq(excess, inside, 1)) if auroc < 1 else 1.0,
    ]
