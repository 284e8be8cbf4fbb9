"""The counts that each finished shard leaves."""

from collections import Counter
from collections.abc import Iterable

from pydantic import BaseModel

from attrdet.recipe import SPLITS


class Receipt(BaseModel):
    """What became of some photos. Receipts add up."""

    photos: int = 0
    dropped: Counter[str] = Counter()  # Photos, by reason.
    unreadable: dict[str, str] = {}
    splits: Counter[str] = Counter()  # Photos kept.
    fooled: dict[str, Counter[str]] = {split: Counter() for split in SPLITS}  # Rows, by attack.
    size: int = 0  # Bytes of Parquet.
    sha256: str | None = None  # Of the Parquet file, if there is one.
    run: str = ""  # The manifest's id.

    @property
    def kept(self) -> int:
        return self.splits.total()

    def drop_unreadable(self, source: str, why: str) -> None:
        self.dropped["unreadable"] += 1
        self.unreadable[source] = why

    @staticmethod
    def total(receipts: Iterable["Receipt"]) -> "Receipt":
        total = Receipt()
        for receipt in receipts:
            total.photos += receipt.photos
            total.size += receipt.size
            for counts in ("dropped", "unreadable", "splits"):
                getattr(total, counts).update(getattr(receipt, counts))
            for split, attacks in receipt.fooled.items():
                total.fooled[split].update(attacks)
        return total
