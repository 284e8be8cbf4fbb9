"""What the figures come to, and what they do not show, in plain words."""

from collections.abc import Iterator
from typing import NamedTuple

from attrdet.report.comparison import overlap
from attrdet.report.findings import Findings
from attrdet.report.metrics import wilson
from attrdet.report.stress import Stress, Trial
from attrdet.report.wording import percent, share

FEW_PHOTOS = 250  # With fewer, even a clean sheet leaves room for an error rate above 1.5%.
POOR_CATCH = 0.9
MANY_ALARMS = 0.02


class Limit(NamedTuple):
    claim: str
    evidence: str
    section: str = ""
    grave: bool = False  # A measured failure, and not just something unknown.


def headline(findings: Findings) -> str:
    if not (leading := findings.leading):
        return "This run has figures for no detector of its own; `attrdet train` makes one."
    caught, missed, flagged, passed = (sum(r[k] for r in leading) for k in ("tp", "fn", "fp", "tn"))
    names = {result["detector"] for result in leading}
    if len(names) == 1:
        return (
            f"The detector caught {share(caught, caught + missed)} attacked images, and wrongly "
            f"flagged {share(*findings.clean[names.pop()])} clean photos."
        )
    return (
        f"With one detector for each attack, {share(caught, caught + missed)} attacked images "
        f"were caught, and {share(flagged, flagged + passed)} verdicts on their clean twins "
        "were false alarms."
    )


def limits(findings: Findings) -> list[Limit]:
    """Measured failures come first."""
    found = [*_stress(findings.stress), *_figures(findings), *_thresholds(findings)]
    found.append(
        Limit(
            "One victim, one seed, one collection of photos.",
            "The intervals cover the choice of test photos alone. Accuracy and F1 assume that "
            "half of all images are attacked; where attacks are rare, false alarms weigh far more.",
        )
    )
    return sorted(found, key=lambda limit: not limit.grave)


def _figures(findings: Findings) -> Iterator[Limit]:
    leading = findings.leading
    if weak := [r for r in leading if r["tp"] < POOR_CATCH * (r["tp"] + r["fn"])]:
        misses = "; ".join(f"{r['attack']}, {share(r['fn'], r['tp'] + r['fn'])}" for r in weak)
        yield Limit("Many attacks get through.", f"Missed: {misses}.", "mistakes", True)
    beaten = []
    for ours in leading:
        rivals = (r for r in findings.results if r["detector"] in findings.rivals)
        same = (r for r in rivals if r["attack"] == ours["attack"])
        best = max(same, key=lambda r: r["accuracy"], default=ours)
        if best["accuracy"] > ours["accuracy"]:
            beaten.append(
                f"On {ours['attack']}, {best['detector']} is right on {percent(best['accuracy'])} "
                f"against {percent(ours['accuracy'])}"
                + (", though their intervals overlap." if overlap(best, ours) else ".")
            )
    if beaten:
        yield Limit("A rival does better.", " ".join(beaten), "rivals", True)
    least = min(leading or findings.results, key=lambda r: r["n"], default=None)
    if least and (photos := least["tp"] + least["fn"]) < FEW_PHOTOS:
        low, high = map(percent, least["accuracy_ci"])
        yield Limit(
            "The test is small.",
            f"The figures for {least['attack']} rest on {photos} photo{'s' * (photos != 1)}, so "
            f"the true accuracy may be anywhere from {low} to {high}.",
        )
    tested = {result["attack"] for result in leading}
    if untested := [a for a in findings.run.manifest.recipe.attacks if a not in tested]:
        yield Limit(
            "The verdict leaves attacks out.",
            f"There was no attacked test photo, or no trained detector, for {', '.join(untested)}.",
        )


def _thresholds(findings: Findings) -> Iterator[Limit]:
    configs = {r["detector"]: findings.detectors[r["detector"]] for r in findings.leading}
    for name, config in configs.items():
        if not (calibration := config.calibration):
            continue
        if calibration.supported > calibration.asked:
            yield Limit("Too few photos set the threshold.", f"{calibration}.", "alarms")
        if wilson(*findings.clean[name])[0] > calibration.asked:
            yield Limit(
                "False alarms exceed the aim.",
                f"The threshold was set for {percent(calibration.asked)}, and flags "
                f"{share(*findings.clean[name])} clean test photos.",
                "alarms",
                True,
            )
    if any(config.design == "paper" for config in configs.values()):
        yield Limit(
            "Each detector knows one attack, and is tested on that one.",
            "In use, nobody tells you which to pick. Their thresholds are even odds, and promise "
            "no false-alarm rate.",
        )


def _stress(stress: Stress | None) -> Iterator[Limit]:
    yield _adaptive([t for t in stress.adaptive if t.tried and not t.skipped] if stress else [])
    if stress is None:
        yield Limit(
            "Other attacks and harmless changes were not tried.",
            "Nothing here shows what an attack outside the recipe does, or an innocent JPEG.",
            "unseen",
        )
        return
    for trials, claim, section in (
        (stress.unseen, "An attack that it never saw gets through.", "unseen"),
        (stress.sweep, "Detection depends on the attack's budget.", "budget"),
    ):
        if judged := [trial for trial in trials if trial.fooled]:
            worst = max(judged, key=lambda trial: wilson(trial.evaded, trial.fooled)[0])
            if worst.fooled - worst.evaded < POOR_CATCH * worst.fooled:
                evidence = f"Missed: {_name(worst)}, {share(worst.evaded, worst.fooled)}."
                yield Limit(claim, evidence, section, True)
    changes = (each for each in stress.harmless if each.kind != "clean")
    if noisy := [each for each in changes if each.flagged > MANY_ALARMS * each.images]:
        alarms = "; ".join(f"{each.kind}, {share(each.flagged, each.images)}" for each in noisy)
        yield Limit("Harmless changes raise false alarms.", f"Flagged: {alarms}.", "alarms", True)


def _adaptive(trials: list[Trial]) -> Limit:
    """An attack without a budget can replace the image: it tests the attack, not the detector."""
    controls = [t for t in trials if "unbounded" in t.budget.lower() or (t.eps or 0) >= 255]
    if not (bounded := [trial for trial in trials if trial not in controls]):
        return Limit(
            "No attacker who knows the detector was tried.",
            "Most published detectors fell to the first such attacker. Assume that this one would.",
            "adaptive",
        )
    worst = max(bounded, key=lambda trial: trial.evaded / trial.tried)
    if worst.evaded:
        return Limit(
            "An attacker who knows the detector gets past it.",
            f"{_name(worst)} fooled both the victim and the detector on "
            f"{share(worst.evaded, worst.tried)} photos. A better attack may do more.",
            "adaptive",
            True,
        )
    evidence = "A better attack may succeed."
    if controls and all(trial.evaded < trial.tried for trial in controls):
        evidence = "Even without a budget they did not always win, so they are too weak to tell."
    return Limit("The adaptive attacks failed, which proves no robustness.", evidence, "adaptive")


def _name(trial: Trial) -> str:
    return f"{trial.attack} at {trial.budget}" if trial.budget else trial.attack
