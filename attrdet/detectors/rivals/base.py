"""What evaluation asks of a rival."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from attrdet.detectors.base import VictimSource
from attrdet.recipe import AttackSettings, Lavan

Features = Mapping[str, Tensor]  # Each has one row per image.


@dataclass(frozen=True)
class Pairs:
    """Row i of both comes from the same photo."""

    benign: Features
    attacked: Features


@dataclass(frozen=True)
class Candidate:
    """A rival at one choice of its hyperparameters. The validation split picks among them."""

    setting: str
    score: Callable[[Features], Tensor]  # Higher is more suspect.
    # From benign photos' features, their true classes and the threshold: which are certified.
    certify: Callable[[Features, Tensor, float], Tensor] | None = None


@dataclass
class Rival(ABC):
    victim: VictimSource
    size: int  # Of the images.
    attacks: Mapping[str, AttackSettings]  # The run's.
    weights: str | None = None  # A file that the user named.
    learns: ClassVar[bool] = True  # If not, its `train` has no rows, which saves 60% of the work.

    @abstractmethod
    def departures(self) -> list[str]:
        """From its paper, one sentence each."""

    def objection(self, attack: AttackSettings) -> str | None:
        """Why it does not apply to this attack, if it does not."""
        return None

    @abstractmethod
    def features(self, images: Tensor) -> Features:
        """All that any candidate needs to know of a batch of images in [0, 1]."""

    @abstractmethod
    def candidates(self, train: Pairs, attack: AttackSettings) -> Iterator[Candidate]: ...


def patches_only(attack: AttackSettings) -> str | None:
    return None if isinstance(attack, Lavan) else "It detects patches only."
