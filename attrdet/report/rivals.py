"""What a rival achieved on a run, as RUN/rivals/NAME/outcome.json holds it."""

from pydantic import BaseModel


class Fit(BaseModel):
    """A rival, fitted and tuned for one attack."""

    setting: str
    threshold: float
    validation_accuracy: float
    certified_accuracy: float | None  # Over all benign test photos.
    seconds_per_image: float
    scores: list[tuple[str, str, float]]  # Each test image's source, attack and score.


class Outcome(BaseModel):
    name: str
    version: str  # Of the rival's code and weights.
    data: str  # The fingerprint of the shards.
    departures: list[str] = []
    fits: dict[str, Fit] = {}
    not_applicable: dict[str, str] = {}
