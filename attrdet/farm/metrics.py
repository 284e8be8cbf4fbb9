"""What Ray exports to Prometheus for attrdet, each as ray_attrdet_NAME."""

from collections.abc import Sequence
from functools import cache

from ray.util.metrics import Counter, Gauge

from attrdet.store.receipt import Receipt


@cache
def _counter(name: str, description: str, *tags: str) -> Counter:
    return Counter(f"attrdet_{name}", description, tags)


@cache
def _gauge(name: str, description: str, *tags: str) -> Gauge:
    return Gauge(f"attrdet_{name}", description, tags)


def failed(stage: str) -> None:
    failures = _counter("failures", "Attempts that failed, healed or not", "stage")
    failures.inc(tags={"stage": stage})


class Generation:
    """One worker's figures."""

    def __init__(self, attacks: Sequence[str]) -> None:
        self._attacks, self._total = attacks, Receipt()

    def record(self, receipt: Receipt, seconds: float) -> None:
        rate = _gauge("photos_per_second", "Of a worker's latest shard")
        photos = _counter("photos", "Photos finished: kept, or why not", "outcome")
        success = _gauge("attack_success", "The share of a worker's photos that fooled", "attack")
        rate.set(receipt.photos / seconds)
        for outcome, count in {"kept": receipt.kept, **receipt.dropped}.items():
            if count:
                photos.inc(count, {"outcome": outcome})
        self._total = total = Receipt.total([self._total, receipt])
        for attack in self._attacks if total.kept else ():
            fooled = sum(attacks[attack] for attacks in total.fooled.values())
            success.set(fooled / total.kept, {"attack": attack})
