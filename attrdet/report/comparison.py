"""The run's figures beside the paper's, and beside its rivals'."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from attrdet.report import published
from attrdet.report.findings import Findings
from attrdet.report.metrics import Result
from attrdet.report.wording import decimal


@dataclass(frozen=True)
class Cell:
    value: str = ""
    interval: str = ""
    published: str = ""
    applies: bool = True


@dataclass(frozen=True)
class Table:
    attacks: Sequence[str]
    rows: dict[str, list[Cell]]

    @property
    def measured(self) -> bool:
        return any(cell.value for row in self.rows.values() for cell in row)


def method(result: Result) -> str:
    """The paper's detectors, one for each attack, share their attribution's row."""
    return result["attribution"] or result["detector"]


def figure(result: Result, metric: str) -> tuple[str, str]:
    """A value and its interval, with the paper's digits."""
    scale, digits = (100, 2) if metric == "accuracy" else (1, 3)
    low, high = (f"{scale * bound:.{digits}f}" for bound in result[f"{metric}_ci"])
    return decimal(scale * result[metric], digits, scale), f"[{low}, {high}]"


def paper_tables(findings: Findings) -> dict[str, Table]:
    ours = [r for r in findings.results if r["detector"] in findings.detectors]
    others = [method(r) for r in ours if r["attack"] in published.MAIN]
    general = [method(r) for r in ours if r["attack"] in published.ATTACKS and not r["attribution"]]
    third = [*published.CERTIFIED, *published.TABLE_III, *general]
    methods, attacks = [*published.TABLE_I, *others], (*published.PATCH, *published.PIXEL)
    return {
        "accuracy": _table(findings, "accuracy", methods, published.MAIN, published.TABLE_I),
        "f1": _table(findings, "f1", methods, published.MAIN, published.TABLE_II),
        "detection": _table(findings, "accuracy", third, attacks, published.TABLE_III),
        "certified": _certified(
            findings, published.CERTIFIED, published.PATCH, published.CERTIFIED
        ),
    }


def rival_tables(findings: Findings) -> dict[str, Table]:
    ours = (method(r) for name in findings.detectors for r in _of(findings, name))
    methods = [*ours, *findings.rivals]
    proved = {
        name: rival.get("certified_accuracy") or {} for name, rival in findings.rivals.items()
    }
    attacks = [a for a in findings.attacks if any(a in each for each in proved.values())]
    return {
        "accuracy": _table(findings, "accuracy", methods, findings.attacks, {}),
        "auroc": _table(findings, "auroc", methods, findings.attacks, {}),
        "certified": _certified(findings, filter(proved.get, proved), attacks, {}),
    }


def costs(findings: Findings) -> dict[str, float]:
    """Seconds per image, by row."""
    seconds: dict[str, list[float]] = {}
    for name, cost in findings.metrics.get("seconds_per_image", {}).items():
        for result in _of(findings, name):
            seconds.setdefault(method(result), []).append(cost)
    rivals = {name: rival.get("seconds_per_image") for name, rival in findings.rivals.items()}
    return {name: fmean(each) for name, each in seconds.items()} | {
        name: cost for name, cost in rivals.items() if cost is not None
    }


def rankings(findings: Findings) -> list[str]:
    """For each attack, whether the paper's best attribution is the best here."""
    sentences = []
    for attack in published.MAIN:
        results = {
            r["attribution"]: r
            for r in findings.results
            if r["attack"] == attack and r["attribution"] in published.TABLE_I
        }
        best = published.BEST[attack]
        if not (theirs := results.pop(best, None)) or not results:
            continue
        other = max(results.values(), key=lambda r: r["accuracy"])
        lead = theirs["accuracy"] - other["accuracy"]
        place = "ahead of" if lead > 0 else "behind" if lead < 0 else "level with"
        doubt = ", but their intervals overlap" if lead and overlap(theirs, other) else ""
        sentences.append(
            f"{published.ATTACKS[attack]}: the paper ranks {best.upper()} first. "
            f"Here it is {place} {other['attribution'].upper()}, the best of the others{doubt}."
        )
    return sentences


def overlap(*results: Result) -> bool:
    lows, highs = zip(*(result["accuracy_ci"] for result in results), strict=True)
    return max(lows) <= min(highs)


def _of(findings: Findings, detector: str) -> list[Result]:
    return [result for result in findings.results if result["detector"] == detector]


def _table(
    findings: Findings,
    metric: str,
    methods: Iterable[str],
    attacks: Sequence[str],
    theirs: published.Figures,
) -> Table:
    measured = {(method(r), r["attack"]): figure(r, metric) for r in findings.results}

    def cell(name: str, attack: str) -> Cell:
        applies = attack not in findings.rivals.get(name, {}).get("not_applicable", {})
        value, interval = measured.get((name, attack), ("", ""))
        return Cell(value, interval, theirs.get(name, {}).get(attack, ""), applies)

    return Table(attacks, {name: [cell(name, a) for a in attacks] for name in methods})


def _certified(
    findings: Findings, rivals: Iterable[str], attacks: Sequence[str], theirs: published.Figures
) -> Table:
    def cell(name: str, attack: str) -> Cell:
        proved = (findings.rivals.get(name, {}).get("certified_accuracy") or {}).get(attack)
        value = "" if proved is None else decimal(100 * proved, 2, 100)
        return Cell(value, published=theirs.get(name, {}).get(attack, ""))

    return Table(attacks, {name: [cell(name, a) for a in attacks] for name in rivals})
