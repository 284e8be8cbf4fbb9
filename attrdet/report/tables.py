"""The paper's Tables I and II, AUROC, the rivals' certificates and costs, and stress trials."""

from collections.abc import Sequence

from attrdet.report.metrics import Metrics
from attrdet.report.stress import Stress, Trial

TABLES = (
    ("Table I: accuracy in %", "accuracy", 100, 2),
    ("Table II: F1", "f1", 1, 3),
    ("AUROC", "auroc", 1, 3),
)


def tables(metrics: Metrics) -> str:
    """A row per attribution method, or per detector that has none, and a column per attack."""
    results, rivals = metrics["results"], metrics["rivals"]
    cells = {(r["attribution"] or r["detector"], r["attack"]): r for r in results}
    names = [*dict.fromkeys(name for name, _ in cells if name not in rivals), *rivals]
    sizes = {r["attack"]: r["n"] for r in results}
    blocks = []
    for title, metric, scale, digits in TABLES:
        rows = [["", *(f"{attack} (n={n})" for attack, n in sizes.items())]]
        for name in names:
            row = [name]
            for attack in sizes:
                if result := cells.get((name, attack)):
                    values = (result[metric], *result[f"{metric}_ci"])
                    row.append("{} [{}, {}]".format(*(f"{scale * v:.{digits}f}" for v in values)))
                else:
                    row.append("n/a" if name in rivals else "-")
            rows.append(row)
        blocks.append(_table(f"{title}, on the test split [95% interval]", rows))
    return "\n\n".join(blocks + (_of_rivals(metrics) if rivals else []))


def stress_tables(stress: Stress) -> str:
    header = ["", "Budget", "Steps", "Fooled", "Unflagged", "Unflagged at 5% false alarms", "AUROC"]
    groups = {
        "Attacks that the detector was not trained on": stress.unseen,
        "Untargeted PGD by budget": stress.sweep,
        "Attacks that know the detector": stress.adaptive,
    }
    blocks = [_table(title, [header, *map(_trial, trials)]) for title, trials in groups.items()]
    alarms = [[each.kind, f"{each.flagged} of {each.images}"] for each in stress.harmless]
    return "\n\n".join([*blocks, _table("False alarms", alarms)])


def _trial(trial: Trial) -> list[str]:
    if trial.skipped:
        return [trial.attack, *"-----", trial.skipped]
    return [
        trial.attack,
        trial.budget or "-",
        str(trial.steps or "-"),
        *(f"{n} of {trial.tried}" for n in (trial.fooled, trial.evaded, trial.evaded_strict)),
        "-" if trial.auroc is None else f"{trial.auroc:.3f}",
    ]


def _of_rivals(metrics: Metrics) -> list[str]:
    reasons, certified, costs = [], [], dict(metrics["seconds_per_image"])
    for name, rival in metrics["rivals"].items():
        for reason in dict.fromkeys(rival["not_applicable"].values()):
            attacks = (attack for attack, why in rival["not_applicable"].items() if why == reason)
            reasons.append([name, ", ".join(attacks), reason])
        certified += [[name, a, f"{100 * x:.2f}"] for a, x in rival["certified_accuracy"].items()]
        costs[name] = rival["seconds_per_image"]
    blocks = {
        "Not applicable (n/a)": reasons,
        "Certified accuracy in % of benign test photos (not a detection accuracy)": certified,
        "Milliseconds per image": [[n, f"{1000 * s:.2f}"] for n, s in costs.items() if s],
    }
    return [_table(title, rows) for title, rows in blocks.items() if rows]


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])
