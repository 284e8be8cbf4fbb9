"""Where a run's set-up is not the paper's."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from attrdet.recipe import load_recipe
from attrdet.report import published
from attrdet.report.findings import Findings

# These leave the paper's detectors as they are.
INCIDENTAL = {"detectors", "false_alarms", "checkpoint_seconds", "splits", "rescue_steps"}


class Difference(NamedTuple):
    setting: str
    paper: str
    here: str


def differences(findings: Findings) -> list[Difference]:
    return [each for each in _settings(findings) if each.paper != each.here]


def _settings(findings: Findings) -> Iterator[Difference]:
    manifest, paper = findings.run.manifest, load_recipe("paper")
    recipe, configs = manifest.recipe, findings.detectors.values()
    yield Difference("Victim", paper.victim, recipe.victim)
    yield Difference("Image size", str(published.IMAGE_SIZE), str(manifest.image_size))
    yield Difference(
        "Photos",
        f"{published.PHOTOS:,} of ImageNet's ({published.PHOTOS_IN_TABLE_III:,} in Table III)",
        f"{findings.total.kept:,}",
    )
    yield Difference(
        "Split",
        "60/40 by heat map, so a photo's twins can land on both sides",
        "60/20/20 by photo",
    )
    yield Difference(
        "Figures from", "the split that chose the epoch", "a test split that chose nothing"
    )
    yield Difference("Attacked images", "floating point", "8-bit, as a file holds them")
    yield from _compare("Selection", paper.selection.model_dump(), recipe.selection.model_dump())
    if not set(published.MAIN) <= set(recipe.attacks):
        yield Difference("Attacks", _text(paper.attacks), _text(recipe.attacks))
    for name, settings in manifest.data_settings["attacks"].items():
        if name in published.ATTACKS:
            yield from _compare(name, paper.attack(name).model_dump(), settings)
            if steps := settings.get("rescue_steps"):
                yield Difference(
                    f"{name}: successes that rounding undoes",
                    "no rounding",
                    f"up to {steps} more steps",
                )
    if not set(paper.attributions) <= set(recipe.attributions):
        yield Difference("Attributions", _text(paper.attributions), _text(recipe.attributions))
    if {"ig", "idg"} & set(recipe.attributions):
        settings = (each.attribution_settings.model_dump() for each in (paper, recipe))
        yield from _compare("Attribution", *settings)
    if recipe.precision != "fp32":
        yield Difference("Gradients", "32-bit", "16-bit where the hardware is faster in it")
    if any(config.design == "default" for config in configs):
        yield Difference(
            "Detector",
            "one for each attack and attribution",
            "default is attrdet's own design: one for all attacks, with a calibrated threshold",
        )
    if theirs := [config for config in configs if config.design == "paper"]:
        used = [(config.training or recipe.training).model_dump() for config in theirs]
        training = {name: list(dict.fromkeys(each[name] for each in used)) for name in used[0]}
        yield from _compare("Training", paper.training.model_dump(), training)


def _compare(group: str, paper: Mapping[str, Any], here: Mapping[str, Any]) -> Iterator[Difference]:
    for name, value in paper.items():
        if name not in INCIDENTAL:
            yield Difference(f"{group}: {name}", _text(value), _text(here.get(name)))


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "automatic" if value is None else str(value)
