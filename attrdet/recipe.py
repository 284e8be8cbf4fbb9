"""Every setting of an experiment: frozen, validated and fingerprinted."""

import hashlib
import json
import math
import os
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from attrdet.errors import InputError, gist

Precision = Literal["auto", "fp32"]
Baseline = Literal["mean", "black"]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")
BENIGN = "none"

T = TypeVar("T")
Many = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,)),
    Field(min_length=1),
]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
                raise cause from None
            name = ".".join(part for part in first["loc"] if isinstance(part, str))
            if first["type"] == "extra_forbidden":
                raise InputError(f"Unknown setting {name}; remove it or fix its name.") from None
            reason = first["msg"][0].lower() + first["msg"][1:]
            raise InputError(f"Fix the setting {name}: {reason}.") from None


class Pgd(Settings):
    """Where a setting has several values, each photo draws one."""

    norm: Literal["linf", "l2"]
    eps: Many[Positive]
    step: Positive | None = None  # By default min(eps, 2.5 · eps / steps).
    steps: Many[Count]
    targeted: Many[bool]
    grain: Many[Count] = (1,)  # The size in pixels of the finest change that a step aims at.
    rescue_steps: Annotated[int, Field(ge=0)] = 0  # For a success that rounding to 8 bits undoes.


class Lavan(Settings):
    area: Many[Fraction]
    step: Many[Positive] = (0.05,)
    steps: Count = 250
    targeted: Many[bool] = (False,)


def patch_side(area: float, size: int) -> int:
    return math.ceil(math.sqrt(area) * size)


class Torchattack(Settings):
    name: str
    arguments: dict[str, Any] = {}
    together: Count = 1  # Images in one call. Above 1, their random choices depend on each other.


AttackSettings = Pgd | Lavan | Torchattack

ATTACKS: dict[str, Pgd | Lavan] = {
    "pgd-linf": Pgd(norm="linf", eps=(8 / 255,), step=2 / 255, steps=(50,), targeted=(True,)),
    "pgd-l2": Pgd(norm="l2", eps=(1.0,), step=0.2, steps=(50,), targeted=(True,), rescue_steps=10),
    "lavan-1": Lavan(area=(0.01,)),
    "lavan-2": Lavan(area=(0.02,)),
    "lavan-3": Lavan(area=(0.03,)),
    "mix-linf": Pgd(
        norm="linf",
        eps=tuple(levels / 255 for levels in (1, 2, 4, 8, 16)),
        steps=(1, 3, 10, 20),
        targeted=(False, True),
    ),
    "mix-l2": Pgd(
        norm="l2", eps=(0.25, 0.5, 1.0, 2.0, 4.0), steps=(3, 10, 20), targeted=(False, True)
    ),
    "mix-coarse": Pgd(
        norm="linf",
        eps=tuple(levels / 255 for levels in (4, 8, 16)),
        steps=(6,),
        grain=(2, 4, 8),
        targeted=(False,),
    ),
    "mix-patch": Lavan(
        area=(0.01, 0.02, 0.04), step=(0.05, 0.1, 0.2), steps=40, targeted=(False, False, True)
    ),
}
ATTRIBUTIONS = ("ig", "gbp", "idg", "detail")


class Selection(Settings):
    rgb_only: bool = False
    correct_only: bool = False
    max_subject: Fraction = 1.0
    splits: Many[Split] = SPLITS


class Attribution(Settings):
    """The settings that the attribution methods share."""

    baseline: Baseline = "mean"
    points: Annotated[int, Field(ge=3)] = 50


class Training(Settings):
    detectors: Literal["default", "paper"] = "default"
    architecture: str = "resnet101"  # Of the paper's detectors: any timm architecture.
    ranks: Count | None = None
    epochs: Count = 10
    batch_size: Annotated[int, Field(ge=2)] = 32
    micro_batch: Annotated[int, Field(ge=3)] | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: Positive = 3e-3
    schedule: Literal["cosine", "step"] = "cosine"
    step_epochs: Count = 30
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    false_alarms: Annotated[float, Field(gt=0, lt=1)] = 0.005  # Of the default detector.
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60


class Recipe(Settings):
    victim: str = "resnet50.tv_in1k"
    image_size: Annotated[int, Field(ge=16)] | None = None
    precision: Precision = "auto"
    seed: int = 0
    selection: Selection = Selection()
    attacks: Many[str] = ("mix-linf", "mix-l2", "mix-coarse", "mix-patch")
    attack_settings: dict[str, dict[str, Any]] = {}
    attributions: Many[str] = ("detail",)
    attribution_settings: Attribution = Attribution()
    training: Training = Training()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for names in (self.attacks, self.attributions):
            if len(set(map(slug, names))) < len(names):
                raise InputError(f"A name is repeated in {', '.join(names)}; give each once.")
        for name in (*self.attacks, *self.attack_settings):
            self.attack(name)
        for name in self.attributions:
            if name not in ATTRIBUTIONS and not re.fullmatch(r"captum:\w+", name):
                raise InputError(
                    f"Unknown attribution {name!r}; use {', '.join(ATTRIBUTIONS)} or captum:NAME."
                )
        return self

    def attack(self, name: str) -> AttackSettings:
        changes = dict(self.attack_settings.get(name, {}))
        base = str(changes.pop("like", name))
        if name != BENIGN and base in ATTACKS:
            return ATTACKS[base].parse(ATTACKS[base].model_dump() | changes)
        if name != BENIGN and re.fullmatch(r"torchattacks:\w+", base):
            own = {"name": base.partition(":")[2], "together": changes.pop("together", 1)}
            return Torchattack.parse(own | {"arguments": changes})
        raise InputError(f"Unknown attack {base!r}; use {', '.join(ATTACKS)} or torchattacks:NAME.")

    def data_settings(self) -> dict[str, Any]:
        """All that the stored rows depend on."""
        return self.model_dump(mode="json", exclude={"training", "attack_settings"}) | {
            "attacks": {name: self.attack(name).model_dump(mode="json") for name in self.attacks},
            "attributions": sorted(self.attributions),
        }

    def changed(self, changes: Mapping[str, Any]) -> "Recipe":
        return Recipe.parse(merge(self.model_dump(), changes))


def load_recipe(name: str, start: Recipe | None = None) -> Recipe:
    """A built-in recipe, or a TOML file: its changes to the `base` that it names, or to `start`."""
    if name == "default":
        return Recipe()
    if name in ("paper", "demo"):
        return Recipe.parse(read_toml(Path(__file__).parent / "recipes" / f"{name}.toml"))
    if "://" in name:  # Not quoted: it may hold keys.
        raise InputError("A recipe cannot be a URI; give the path of a TOML file.")
    if not Path(name).is_file():
        raise InputError(f"Unknown recipe {name!r}; use default, paper or the path of a TOML file.")
    values = read_toml(Path(name))
    if start and "base" not in values:
        return start.changed(values)
    base = values.pop("base", "default")
    if base not in ("default", "paper"):
        raise InputError(f"Unknown base {base!r} in {name}; use default or paper.")
    return load_recipe(base).changed(values)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not readable UTF-8 TOML ({gist(error)}); fix it.") from error


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables are merged, and None changes nothing."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key, {}), Mapping):
            merged[key] = merge(merged.get(key, {}), value)
        elif value is not None:
            merged[key] = value
    return merged


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def slug(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name).lower()


def names_code(victim: str) -> bool:
    """Whether loading this victim imports a module of the user's."""
    return bool(re.fullmatch(r"[\w.]+:\w+", victim))


def search_working_folder() -> None:
    """For the modules that users name. An installed command does not look there by itself."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def trusted_victim(stored: str, given: str | None) -> str:
    """The victim to load for a run or detector: a file alone cannot make us import its code."""
    if given is None and names_code(stored):
        raise InputError(
            f"The victim {stored} is Python code, which attrdet imports only when you name it; "
            f"pass --victim {stored} (victim= in Python)."
        )
    return given or stored
