"""A run folder: its manifest, its plan, and a receipt for each finished shard."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from attrdet.errors import AttrdetError, InputError
from attrdet.recipe import SPLITS, Recipe
from attrdet.store.folder import Folder
from attrdet.store.lease import busy, leased

FORMAT_VERSION = 1
MANIFEST = "run.json"
PLAN = "plan.parquet"

M = TypeVar("M", bound=BaseModel)


class Versioned(BaseModel):
    format_version: int


class Manifest(Versioned):
    recipe: Recipe
    data_settings: dict[str, Any]
    victim_digest: str
    image_size: int
    images: str
    classes: dict[str, int]
    photos: int
    shards: int


class Receipt(BaseModel):
    """What became of some photos. Receipts add up."""

    photos: int = 0
    dropped: Counter[str] = Counter()  # Photos, by reason.
    unreadable: dict[str, str] = {}
    splits: Counter[str] = Counter()  # Photos kept.
    fooled: dict[str, Counter[str]] = {split: Counter() for split in SPLITS}  # Rows, by attack.
    size: int = 0  # Bytes of Parquet.

    @property
    def kept(self) -> int:
        return self.splits.total()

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


def read_versioned(folder: Folder, name: str, model: type[M], newest: int) -> M:
    data = folder.read(name)
    try:
        if Versioned.model_validate_json(data).format_version > newest:
            raise InputError(f"{folder} was written by a newer attrdet; upgrade to open it.")
        return model.model_validate_json(data)
    except ValidationError as error:
        raise InputError(f"{folder}/{name} is damaged or not attrdet's; restore it.") from error


@dataclass
class Run:
    folder: Folder

    @cached_property
    def manifest(self) -> Manifest:
        if not self.folder.exists(MANIFEST):
            raise InputError(f"{self.folder} is not a run; make one with `attrdet generate`.")
        return read_versioned(self.folder, MANIFEST, Manifest, FORMAT_VERSION)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other commands from writing to the run. It ends with the process, or soon after."""
        unlocked = self.folder
        with self._file_lock() if unlocked.local else leased(unlocked) as self.folder:
            self.__dict__.pop("manifest", None)  # It may have changed before the lock was ours.
            try:
                yield
            finally:
                self.folder = unlocked

    @contextmanager
    def _file_lock(self) -> Iterator[Folder]:
        from filelock import FileLock, Timeout

        if self.folder.exists() and not self.folder.is_folder():
            raise InputError(f"{self.folder} is a file; give --out a folder.")
        try:
            with self.folder.faults():
                lock = FileLock(self.folder.path(".lock")).acquire(timeout=0)
        except Timeout:
            raise busy(self.folder) from None
        with lock:
            yield self.folder

    def write_manifest(self, manifest: Manifest) -> None:
        self.folder.write(MANIFEST, manifest.model_dump_json(indent=2).encode())
        self.manifest = manifest

    def read_plan(self) -> pa.Table:
        import pyarrow.parquet as pq  # `status` has no use for it.

        with self.folder.open(PLAN) as file:
            return pq.ParquetFile(file).read()

    def write_plan(self, plan: pa.Table) -> None:
        import pyarrow.parquet as pq

        sink = pa.BufferOutputStream()
        pq.write_table(plan, sink)
        self.folder.write(PLAN, sink.getvalue())

    def publish(self, index: int, parquet: pa.Buffer | None, receipt: Receipt) -> None:
        """The receipt comes last, and marks the shard as finished."""
        if parquet is not None:
            self.folder.write(f"data/{_stem(index)}.parquet", parquet)
            receipt.size = parquet.size
        self.folder.write(f"receipts/{_stem(index)}.json", receipt.model_dump_json().encode())

    def open_shard(self, index: int) -> pa.NativeFile:
        return self.folder.open(f"data/{_stem(index)}.parquet")

    def receipts(self) -> dict[int, Receipt]:
        """Of the finished shards, in order: those whose file is there at the receipt's size."""
        sizes = dict((self.folder / "data").walk())
        names = dict((self.folder / "receipts").walk())
        receipts = {}
        for index in range(self.manifest.shards):
            if (name := f"{_stem(index)}.json") in names:
                try:
                    receipt = Receipt.model_validate_json(self.folder.read(f"receipts/{name}"))
                except ValidationError:
                    continue
                if receipt.size == sizes.get(f"{_stem(index)}.parquet", 0):
                    receipts[index] = receipt
        return receipts

    def complete_receipts(self) -> dict[int, Receipt]:
        receipts = self.receipts()
        if len(receipts) < self.manifest.shards:
            raise AttrdetError(
                f"Only {len(receipts)} of this run's {self.manifest.shards} shards are finished; "
                "run `attrdet generate` again to finish it."
            )
        return receipts

    def detector(self, name: str) -> Folder:
        return self.folder / "detectors" / name

    def detector_names(self) -> list[str]:
        names = (entry.base_name for entry in (self.folder / "detectors").entries())
        return sorted(name for name in names if self.detector(name).exists("config.json"))


def _stem(index: int) -> str:
    return f"shard-{index:05d}"
