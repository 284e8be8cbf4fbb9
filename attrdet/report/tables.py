"""The paper's Tables I and II, and AUROC, for a run."""

from collections.abc import Sequence

from attrdet.report.metrics import Result

TABLES = (
    ("Table I: accuracy in %", "accuracy", 100, 2),
    ("Table II: F1", "f1", 1, 3),
    ("AUROC", "auroc", 1, 3),
)


def tables(results: Sequence[Result]) -> str:
    """A row per attribution method, or per detector that has none, and a column per attack."""
    cells = {(r["attribution"] or r["detector"], r["attack"]): r for r in results}
    names, attacks = (list(dict.fromkeys(key[i] for key in cells)) for i in (0, 1))
    sizes = {r["attack"]: r["n"] for r in results}
    blocks = []
    for title, metric, scale, digits in TABLES:
        rows = [["", *(f"{attack} (n={sizes[attack]})" for attack in attacks)]]
        for name in names:
            row = [name]
            for attack in attacks:
                if result := cells.get((name, attack)):
                    values = (result[metric], *result[f"{metric}_ci"])
                    row.append("{} [{}, {}]".format(*(f"{scale * v:.{digits}f}" for v in values)))
                else:
                    row.append("-")
            rows.append(row)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        blocks.append("\n".join([f"{title}, on the test split [95% interval]", *lines]))
    return "\n\n".join(blocks)
