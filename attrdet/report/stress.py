"""What `evaluate --stress` found, as report/stress.json holds it."""

from pydantic import BaseModel

STRESS = "report/stress.json"


class Trial(BaseModel):
    """One attack on the stressed photos. Only images that fool the victim are judged."""

    attack: str
    budget: str = ""  # In words, as "8/255" or "3% of the image".
    eps: float | None = None  # In levels of 255, for the sweep.
    steps: int | None = None
    tried: int = 0
    fooled: int = 0
    evaded: int = 0  # Fooled the victim, and passed the detector at its own threshold.
    evaded_strict: int = 0  # The same, at the threshold for 5% false alarms.
    auroc: float | None = None
    skipped: str | None = None  # Why it did not run.


class Alarms(BaseModel):
    kind: str  # "clean", or a harmless change.
    images: int
    flagged: int


class Stress(BaseModel):
    detector: str
    weights_digest: str  # Findings about other weights are out of date.
    threshold: float
    strict_threshold: float
    surrogate: str  # How the adaptive attacks got their gradients, in words.
    unseen: list[Trial]
    sweep: list[Trial]
    adaptive: list[Trial]
    harmless: list[Alarms]
