"""report/index.html: one page, made from the run's files, that needs nothing else to open."""

import base64
import json
import platform
import re
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from attrdet.recipe import BENIGN
from attrdet.report import comparison, gallery, plots, published, verdict, wording
from attrdet.report.differences import differences
from attrdet.report.findings import Findings
from attrdet.report.metrics import wilson
from attrdet.store.run import Run

PAGE = "report/index.html"
PACKAGES = ("attrdet", "torch", "torchvision", "timm", "ray", "scikit-learn", "torchattacks")


def write_page(run: Run) -> None:
    findings = Findings(run)
    missed, alarms = gallery.mistakes(findings)
    trained = (config.training for config in findings.detectors.values())
    training = next(filter(None, trained), run.manifest.recipe.training)
    settings = run.manifest.data_settings | {"training": training.model_dump(mode="json")}
    template = _environment().get_template("page.html")
    page = template.render(
        findings=findings,
        manifest=run.manifest,
        stress=findings.stress,
        headline=verdict.headline(findings),
        limits=verdict.limits(findings),
        paper=comparison.paper_tables(findings),
        rankings=comparison.rankings(findings),
        differences=differences(findings),
        rivals=comparison.rival_tables(findings),
        costs=comparison.costs(findings),
        roc_curves=plots.roc_curves(findings),
        sweeps=plots.sweeps(findings.stress.sweep if findings.stress else []),
        training_curves=plots.training_curves(findings),
        gallery=gallery.gallery(findings),
        missed=missed,
        alarms=alarms,
        recipe=json.dumps(settings, indent=2, ensure_ascii=False),
        versions=_versions(),
    )
    run.folder.write(PAGE, page.encode())


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("attrdet.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_without_secrets,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "BENIGN": BENIGN,
        "PAPER_ATTACKS": published.ATTACKS,
        "figure": comparison.figure,
        "wilson": wilson,
    }
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "duration": wording.duration,
        "percent": wording.percent,
    }
    return environment


def _without_secrets(value: Any) -> Any:
    """A URI with a user or a query may hold a password or a token. Markup has been here before."""
    return re.sub(r"://\S*[@?][^\s\"]*", "://…", value) if type(value) is str else value


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions
