"""The tasks of an evaluation. Those given out together are independent, and can be repeated."""

from dataclasses import dataclass

from attrdet.detectors.rivals import Choice
from attrdet.stages.stress import Strain


@dataclass(frozen=True)
class Score:
    """One of the run's detectors, on a shard's test rows."""

    detector: str
    shard: int

    def __str__(self) -> str:
        return f"shard {self.shard} with {self.detector}"


@dataclass(frozen=True)
class TimeHeatmaps:
    """Shards hold the heat maps ready, but they are most of what the paper's detectors cost."""

    attribution: str
    shard: int

    def __str__(self) -> str:
        return f"the timing of {self.attribution}"


@dataclass(frozen=True)
class Extract:
    """Some rivals' features of a whole shard, each into its file."""

    shard: int
    files: tuple[tuple[Choice, str], ...]

    def __str__(self) -> str:
        return f"the rivals' features of shard {self.shard}"


@dataclass(frozen=True)
class FitRival:
    """From each shard's file of features to test scores."""

    rival: Choice
    attack: str
    files: tuple[tuple[int, str], ...]

    def __str__(self) -> str:
        return f"{self.rival.name} against {self.attack}"


Task = Score | TimeHeatmaps | Extract | FitRival | Strain
