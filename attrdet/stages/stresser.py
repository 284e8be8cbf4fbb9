"""Carries out stress trials. The public `Detector` judges every image, in 8 bits."""

import importlib.util
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from attrdet.attacks import attack
from attrdet.attacks.adaptive import Bounds, orthogonal_pgd
from attrdet.attacks.loop import ascend, misleading
from attrdet.attacks.norms import Linf
from attrdet.detectors.harmless import CHANGES
from attrdet.detectors.surrogate import surrogate
from attrdet.recipe import Recipe, patch_side
from attrdet.report.metrics import measure
from attrdet.report.stress import Alarms, Trial
from attrdet.seeds import derive
from attrdet.stages.batching import batched, stack
from attrdet.stages.detect import Detector
from attrdet.stages.stress import UNBOUNDED, Found, Strain
from attrdet.store.images import Pixels, decode_png, to_image
from attrdet.store.run import Run
from attrdet.store.shards import read_rows
from attrdet.victim import to_unit

HARMLESS = 10  # Times as many photos as are attacked: false alarms are rare, and cheap to count.
SWEEP_STEPS = 10
ROUNDS = (10, 15, 25, 50, 100, 200)  # Steps. Each round goes on with the photos not yet won.
PATCH_AREA = 0.03


def perform(run: Run, detector: Detector, strain: Strain) -> Found:
    def photos() -> Iterator[tuple[str, Pixels]]:
        for shard in strain.shards:
            with run.open_shard(shard) as file:
                rows = read_rows(file, "test", None, "image")
                yield from ((r["source"], decode_png(r["picture"])) for r in rows if not r["label"])

    if strain.kind == "harmless":
        return Found(alarms=false_alarms(detector, islice(photos(), HARMLESS * strain.photos)))
    return Stresser(detector, list(islice(photos(), strain.photos))).perform(strain)


def false_alarms(detector: Detector, photos: Iterable[tuple[str, Pixels]]) -> list[Alarms]:
    """On named benign photos: as they are, and after each harmless change."""
    flagged, total = Counter[str](), 0
    for batch in batched(photos, 64):
        images = [(name, to_image(pixels)) for name, pixels in batch]
        flagged["clean"] += sum(v.attacked for v in detector(image for _, image in images))
        for change in CHANGES:
            kind = change.__name__
            changed = (change(x, np.random.default_rng(derive(name, kind))) for name, x in images)
            flagged[kind] += sum(verdict.attacked for verdict in detector(changed))
        total += len(batch)
    return [Alarms(kind=kind, images=total, flagged=n) for kind, n in flagged.items()]


class Stresser:
    """Attacks on some named benign photos."""

    def __init__(self, detector: Detector, photos: Sequence[tuple[str, Pixels]]) -> None:
        assert detector.config.calibration
        self.detector, self.victim = detector, detector.victim
        self.strict = detector.config.calibration.strict_threshold
        self.seeds = [derive("stress", name) for name, _ in photos]
        self.pixels = stack((pixels for _, pixels in photos), self.victim.device)
        verdicts = detector(self.pixels)
        self.benign = [verdict.score for verdict in verdicts]
        self.classes = torch.tensor([v.predicted_class for v in verdicts], device=detector.device)

    def perform(self, strain: Strain) -> Found:
        budget = f"{strain.eps:g}/255" if strain.eps else ""
        trial = Trial(attack=strain.attack, budget=budget, eps=strain.eps)
        if strain.kind == "adaptive":
            if strain.eps in (None, UNBOUNDED):
                trial.budget = "unbounded" if strain.eps else f"{PATCH_AREA:.0%} of the image"
            return Found(trials=list(self._until_won(trial)))
        if strain.eps:
            return Found(trials=[self.tally(trial, self._sweep(strain.eps), SWEEP_STEPS)])
        if ":" in strain.attack and not importlib.util.find_spec("torchattacks"):
            trial.skipped = "Run `pip install --no-deps torchattacks` first."
            return Found(trials=[trial])
        together = {strain.attack: {"together": 256}} if ":" in strain.attack else {}
        settings = Recipe(attack_settings=together).attack(strain.attack)
        attacked = attack(self.victim, settings, self.pixels, self.classes, self.seeds)
        return Found(trials=[self.tally(trial, attacked.pixels)])

    def adapt(self, eps: float | None) -> Iterator[tuple[int, Tensor]]:
        """The steps so far and each photo's best image, after each round. No `eps` is a patch."""
        judge, bounds = surrogate(self.victim, self.detector.design), self._bounds(eps)
        step = min(eps / 4, 0.5) / 255 if eps else 0.15

        def run(steps: int, rows: Tensor) -> Tensor:
            within = Bounds(bounds.lower[rows], bounds.upper[rows])
            return orthogonal_pgd(judge, best[rows], self.classes[rows], within, step, steps)

        best, total = self.pixels.clone(), 0
        lowest = torch.full((len(best),), torch.inf, device=best.device)
        for steps in ROUNDS:
            if len(rows := (lowest > self.strict).nonzero()[:, 0]):
                found = self.victim.in_batches(partial(run, steps), rows)
                scores = self._scores(found, rows)
                better = scores <= lowest[rows]
                best[rows[better]], lowest[rows[better]] = found[better], scores[better]
            yield (total := total + steps), best.clone()

    def tally(self, trial: Trial, attacked: Tensor, steps: int | None = None) -> Trial:
        scores = self._scores(attacked, torch.arange(len(attacked))).tolist()
        fooled = [score for score in scores if score != math.inf]
        counts = {
            "steps": steps,
            "tried": len(scores),
            "fooled": len(fooled),
            "evaded": sum(score <= self.detector.config.threshold for score in fooled),
            "evaded_strict": sum(score <= self.strict for score in fooled),
            "auroc": measure(self.benign, fooled, 0)["auroc"] if fooled else None,
        }
        return trial.model_copy(update=counts)

    def _until_won(self, trial: Trial) -> Iterator[Trial]:
        for steps, found in self.adapt(trial.eps):
            yield (counted := self.tally(trial, found, steps))
            if counted.evaded_strict == counted.tried:
                return

    def _scores(self, attacked: Tensor, rows: Tensor) -> Tensor:
        """Infinite where the victim is not fooled."""
        verdicts = zip(self.detector(attacked), self.classes[rows].tolist(), strict=True)
        scores = [v.score if v.predicted_class != before else math.inf for v, before in verdicts]
        return torch.tensor(scores, device=attacked.device)

    def _bounds(self, eps: float | None) -> Bounds:
        images = to_unit(self.pixels)
        radius = torch.full_like(images, (eps or 0) / 255)
        if eps is None:
            size = images.shape[-1]
            side = patch_side(PATCH_AREA, size)
            for each, seed in zip(radius, self.seeds, strict=True):
                top, left = np.random.default_rng(seed).integers(size - side + 1, size=2)
                each[:, top : top + side, left : left + side] = 1
        return Bounds((images - radius).clamp(min=0), (images + radius).clamp(max=1))

    def _sweep(self, eps: float) -> Tensor:
        """Untargeted PGD. Half a level is one level for a random half of the values."""
        dither = torch.rand(self.pixels.shape[1:], generator=torch.Generator().manual_seed(0))
        radius = ((eps + dither * (eps % 1 > 0)).floor() / 255).to(self.pixels.device)

        def run(pixels: Tensor, classes: Tensor) -> Tensor:
            ball, step = Linf(to_unit(pixels), radius), radius * 2.5 / SWEEP_STEPS
            goal = misleading(classes, classes < 0, self.victim.traits.num_classes)
            network = self.victim.network
            return ball.round(ascend(network, ball.images, goal, ball, step, SWEEP_STEPS))

        return self.victim.in_batches(run, self.pixels, self.classes)
