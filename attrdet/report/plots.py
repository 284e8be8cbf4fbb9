"""The page's plots, as SVG. Users' names never enter one: titles and legends are the page's."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from sklearn.metrics import roc_curve

from attrdet.report.comparison import figure, method
from attrdet.report.findings import Findings
from attrdet.report.metrics import wilson
from attrdet.report.stress import Trial

INK, BLUE, ORANGE, GREEN, GREY = "#1b2230", "#0072b2", "#d55e00", "#009e73", "#98a0ad"
OTHERS = ("#cc79a7", "#e69f00", "#56b4e9", "#7b52ab", "#8c564b", "#8a9a1b", "#6b7280")
STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "attrdet",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "grid.color": "#e8eaee",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


class Key(NamedTuple):
    name: str
    colour: str
    dashed: bool = False
    note: str = ""


@dataclass
class Plot:
    title: str
    keys: list[Key] = field(default_factory=list)
    svg: bytes = b""

    def line(self, axes: Axes, x: Any, y: Any, key: Key, **style: Any) -> None:
        axes.plot(x, y, "--" if key.dashed else "-", color=key.colour, clip_on=False, **style)
        self.keys.append(key)

    @contextmanager
    def drawing(self, width: float, height: float) -> Iterator[Axes]:
        with matplotlib.style.context(["default", STYLE]):
            canvas, file = Figure((width, height)), io.BytesIO()
            # Fixed margins: working them out would draw everything twice.
            yield canvas.add_axes((0.55 / width, 0.42 / height, 1 - 0.7 / width, 1 - 0.52 / height))
            canvas.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        self.svg = file.getvalue()


def roc_curves(findings: Findings) -> list[Plot]:
    ours = sorted({method(r) for r in findings.results if r["detector"] in findings.detectors})
    fixed = {"default": INK, "ig": GREEN, "gbp": ORANGE, "idg": BLUE}
    colours = dict(zip([*findings.rivals, *(n for n in ours if n not in fixed)], cycle(OTHERS)))
    plots = [Plot(attack) for attack in findings.attacks]
    for plot in plots:
        with plot.drawing(3.3, 2.7) as axes:
            chance = np.linspace(0, 10, 50) ** 2
            axes.plot(chance, chance, ":", color=GREY, linewidth=1)
            results = (r for r in findings.results if r["attack"] == plot.title)
            for result in sorted(results, key=lambda r: -r["auroc"]):
                benign, attacked = (rows["score"].to_numpy() for rows in findings.pairs(result))
                labels = np.repeat([0, 1], [len(benign), len(attacked)])
                x, y = _roc(labels, np.concatenate([benign, attacked]))
                name, rival = method(result), result["detector"] in findings.rivals
                key = Key(name, (fixed | colours)[name], rival, " ".join(figure(result, "auroc")))
                layer = 3 if rival else 5 if name == "default" else 4
                plot.line(axes, x, y, key, linewidth=1 if rival else 1.7, zorder=layer)
                point = 100 * result["fp"] / len(benign), 100 * result["tp"] / len(attacked)
                axes.plot(*point, "o", color=key.colour, ms=4.5, clip_on=False, zorder=layer)
            axes.set_xscale("function", functions=(lambda x: np.sqrt(np.abs(x)), np.square))
            axes.set(xlim=(0, 100), ylim=(0, 100), xticks=(0, 1, 5, 10, 25, 50, 100))
            axes.set(xlabel="False alarms, %", ylabel="Attacks caught, %")
    return plots


def _roc(labels: Any, scores: Any) -> tuple[Any, Any]:
    """In %. Tied scores make a slope, which takes points along it to bend with the axis."""
    x, y, _ = roc_curve(labels, scores)
    along = np.union1d(x + y, np.linspace(0, 2, 200))
    return 100 * np.interp(along, x + y, x), 100 * np.interp(along, x + y, y)


def sweeps(trials: list[Trial]) -> list[Plot]:
    """Detection against ε, for each attack of the sweep."""
    ran = sorted((t for t in trials if t.eps and t.tried), key=lambda trial: trial.eps or 0)
    plots = [Plot(attack) for attack in dict.fromkeys(trial.attack for trial in ran)]
    for plot in plots:
        tried = [trial for trial in ran if trial.attack == plot.title]
        judged = [trial for trial in tried if trial.fooled]
        budgets, eps = (np.array([t.eps for t in each], float) for each in (tried, judged))
        with plot.drawing(4.2, 2.7) as axes:
            bounds = np.reshape([wilson(t.fooled - t.evaded, t.fooled) for t in judged], (-1, 2))
            axes.fill_between(eps, *(100 * bounds.T), color=BLUE, alpha=0.14, linewidth=0)
            caught = [100 - 100 * t.evaded / t.fooled for t in judged]
            strict = [100 - 100 * t.evaded_strict / t.fooled for t in judged]
            fooled = [100 * t.fooled / t.tried for t in tried]
            for x, y, key in (
                (eps, caught, Key("Caught, with its interval", BLUE)),
                (eps, strict, Key("Caught at 5% false alarms", GREEN, True)),
                (budgets, fooled, Key("Attempts that fool the victim", GREY, True)),
            ):
                plot.line(axes, x, y, key, marker="o", ms=3.5)
            axes.set(xscale="log", ylim=(0, 100), xlabel="ε, in levels of 255", ylabel="%")
            axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
            axes.xaxis.set_minor_locator(NullLocator())
    return plots


def training_curves(findings: Findings) -> list[Plot]:
    plots = []
    for name, history in findings.histories.items():
        config, plot = findings.detectors[name], Plot(name)
        epochs = [epoch["epoch"] for epoch in history]
        with plot.drawing(3.3, 1.9) as axes:
            for column, key in (
                ("train_loss", Key("Training", GREY)),
                ("validation_loss", Key("Validation", BLUE)),
            ):
                plot.line(axes, epochs, [e[column] for e in history], key, marker=".", ms=3)
            axes.axvline(config.epoch, color=ORANGE, linestyle="--", linewidth=1)
            note = f"{100 * config.validation_accuracy:.2f}% on validation"
            plot.keys.append(Key(f"Epoch {config.epoch}, kept", ORANGE, True, note))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            axes.yaxis.set_major_locator(MaxNLocator(4))
            # A network from scratch can start with a loss that would flatten all the rest.
            losses = [e[c] for e in history for c in ("train_loss", "validation_loss")]
            top = min(np.nanmax(losses), 4 * np.nanmedian(losses) + 1)
            axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, 1.05 * top or 1))
            for line in axes.lines:
                line.set_clip_on(True)
        plots.append(plot)
    return plots
