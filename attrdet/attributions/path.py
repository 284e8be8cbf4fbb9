"""Integrated Gradients (Sundararajan et al.) and Integrated Decision Gradients (Walker et al.).

Both are weighted sums of gradients on the line from the baseline to the image. IG's points are
IDG's pilot pass and the first sample of each of its intervals, so they are computed once.
"""

import torch
from torch import Tensor

from attrdet.attributions.gradients import logit_of
from attrdet.victim import Victim
from attrdet.victim.tuning import gradient


def integrate(
    victim: Victim, images: Tensor, classes: Tensor, baseline: Tensor, points: int, idg: bool
) -> dict[str, Tensor]:
    """IG's attributions and, if asked for, IDG's."""
    together = max(4, victim.batch_size // 8)  # Enough images to fill batches; each holds 30 MB.
    parts = [
        _integrate(victim, x - baseline, c, baseline, points, idg)
        for x, c in zip(images.split(together), classes.split(together), strict=True)
    ]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _integrate(
    victim: Victim, spans: Tensor, classes: Tensor, baseline: Tensor, points: int, idg: bool
) -> dict[str, Tensor]:
    n = len(spans)
    # One row per sample: the even points first, then IDG's others, of which there are fewer.
    grads = spans.new_empty(n * points * (1 + idg), *spans.shape[1:])

    def sample(owners: Tensor, alphas: Tensor, slots: Tensor) -> Tensor:
        x = baseline + alphas.view(-1, 1, 1, 1) * spans[owners]
        logits, grads[slots] = gradient(victim.network, x, logit_of(classes[owners]))
        return logits

    def logits_at(*columns: Tensor) -> Tensor:
        return victim.in_batches(sample, *(column.to(spans.device) for column in columns)).cpu()

    slots = torch.arange(n * points)
    pilot = logits_at(slots // points, (slots % points) / (points - 1), slots)
    maps = {"ig": spans * grads[: n * points].unflatten(0, (n, points)).mean(1)}
    if not idg:
        return maps

    placed = [place_samples(logits) for logits in pilot.view(n, points)]
    intervals, alphas, widths, extra = (torch.stack(column) for column in zip(*placed, strict=True))
    owners = torch.arange(n)[:, None].expand(n, points)
    slots = owners * points + intervals
    slots[extra] = n * points + torch.arange(int(extra.sum()))
    logits = torch.cat([pilot, logits_at(owners[extra], alphas[extra], slots[extra])])
    slopes = logits[slots].diff() / alphas.diff()
    weights = torch.zeros(n, len(logits)).scatter_(1, slots[:, 1:], slopes * widths[:, 1:])
    total = weights.to(spans.device) @ grads[: len(logits)].flatten(1)
    return maps | {"idg": spans * total.view_as(spans)}


def place_samples(logits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As many samples as there are pilot `logits`, densest where the logit climbs fastest.

    For each: its interval, its α, its width, and whether it lies off the pilot's points.
    """
    points = len(logits)
    slopes = logits.double().diff().nan_to_num(0, 0, 0)
    heights = slopes - slopes.min()
    shares = heights if heights.any() else torch.ones_like(heights)
    shares = shares / shares.sum() * points
    counts = shares.floor().long()
    # Spare samples go to empty intervals, and only then to the largest remainders.
    priority = (shares - counts) + (counts == 0)
    counts[priority.argsort(descending=True, stable=True)[: points - int(counts.sum())]] += 1
    intervals = torch.repeat_interleave(counts)
    within = torch.arange(points) - (counts.cumsum(0) - counts)[intervals]
    widths = 1 / ((points - 1) * counts[intervals])
    return intervals, intervals / (points - 1) + within * widths, widths, within > 0
