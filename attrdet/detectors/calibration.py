"""A threshold for a false-alarm rate, from the scores of benign photos (split conformal)."""

import math
from collections.abc import Sequence

from pydantic import BaseModel

STRICT = 0.05


class Calibration(BaseModel):
    asked: float
    photos: int
    strict_threshold: float  # For STRICT false alarms, at which adaptive attacks are compared.

    @staticmethod
    def on(scores: Sequence[float], rate: float) -> "Calibration":
        strict = threshold_for(scores, max(rate, STRICT))
        return Calibration(asked=rate, photos=len(scores), strict_threshold=strict)

    @property
    def supported(self) -> float:
        """The expected rate on like photos is at most this: n of them support 1 / (n + 1)."""
        return max(self.asked, 1 / (self.photos + 1))

    def __str__(self) -> str:
        if self.supported == self.asked:
            return f"calibrated for {self.asked:.2%} false alarms on {self.photos} benign photos"
        return (
            f"{self.photos} benign photos support a false-alarm rate of {self.supported:.2%}, "
            f"not {self.asked:.2%}, which takes {math.ceil(1 / self.asked) - 1}"
        )


def threshold_for(scores: Sequence[float], rate: float) -> float:
    """With too few scores for `rate`: above them all, and never below even odds."""
    ordered, rank = sorted(scores, reverse=True), math.floor(rate * (len(scores) + 1) + 1e-9)
    return ordered[min(rank, len(ordered)) - 1] if rank else max([0.0, *ordered[:1]])


def tolerant_threshold(clean: Sequence[float], changed: Sequence[float], rate: float) -> float:
    """For `rate` on clean photos, and for no more than twice that on harmlessly changed ones."""
    return max(
        threshold_for(clean, rate), threshold_for(changed, 2 * rate) if changed else -math.inf
    )
