"""A run folder: its manifest, its plan, and a receipt for each finished shard."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from attrdet.errors import AttrdetError, InputError
from attrdet.recipe import Recipe
from attrdet.store.folder import Folder
from attrdet.store.lease import busy, leased
from attrdet.store.receipt import Receipt

FORMAT_VERSION = 1
MANIFEST = "run.json"
PLAN = "plan.parquet"
METRICS = "report/metrics.json"

ATTEMPTS = ".attempts"
READERS = 16

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")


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
    id: str = ""  # New whenever the run starts afresh, so that no earlier worker's shard counts.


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

        try:
            file = pa.BufferReader(self.folder.read(PLAN))
            plan = pq.ParquetFile(file, page_checksum_verification=True).read()
        except (pa.ArrowInvalid, OSError) as error:
            raise InputError(f"{self.folder}/{PLAN} is damaged or missing; restore it.") from error
        self._require_plain(plan.schema, PLAN)
        return plan

    def write_plan(self, plan: pa.Table) -> None:
        import pyarrow.parquet as pq

        sink = pa.BufferOutputStream()
        pq.write_table(plan, sink, write_page_checksum=True)
        self.folder.write(PLAN, sink.getvalue())

    @contextmanager
    def attempt(self, task: str) -> Iterator[int]:
        """Yields how many attempts in a row have failed, or never ended."""
        name, before = f"{ATTEMPTS}/{task}", 0
        with suppress(FileNotFoundError, ValueError):
            before = int(self.folder.read(name))
        self.folder.write(name, str(before + 1).encode())
        try:
            yield before
        except InputError:
            self.folder.delete(name)
            raise
        self.folder.delete(name)

    def publish(self, index: int, parquet: pa.Buffer | None, receipt: Receipt) -> None:
        """The receipt comes last, and marks the shard as finished."""
        receipt.run = self.manifest.id
        if parquet is None:
            self.folder.delete(_data(index))
        else:
            self.folder.write(_data(index), parquet)
            receipt.size, receipt.sha256 = parquet.size, hashlib.sha256(parquet).hexdigest()
        self.folder.write(_receipt(index), receipt.model_dump_json().encode())

    def reopen(self, index: int) -> None:
        self.folder.delete(_receipt(index))

    def open_shard(self, index: int) -> pa.NativeFile:
        import pyarrow.parquet as pq

        file = self.folder.open(_data(index))
        with self.folder.faults():
            self._require_plain(pq.read_schema(file), _data(index))
        file.seek(0)
        return file

    def _require_plain(self, schema: pa.Schema, name: str) -> None:
        """Ray registers an Arrow type whose cells are unpickled as they are read."""
        if any("extension<" in str(kind) for kind in schema.types):
            raise InputError(f"{self.folder}/{name} has columns that are not attrdet's; delete it.")

    def receipt(self, index: int) -> Receipt:
        return Receipt.model_validate_json(self.folder.read(_receipt(index)))

    def receipts(self, verify: bool = False) -> dict[int, Receipt]:
        """Of the finished shards, in order: those whose file is there at the receipt's size.

        `verify` reads the files too, and leaves out those that have changed.
        """
        receipts = self.issued()
        damaged = set(self._damaged(receipts, verify))
        return {index: receipt for index, receipt in receipts.items() if index not in damaged}

    def complete_receipts(self) -> dict[int, Receipt]:
        """Raises unless every shard is finished and verified."""
        receipts = self.issued()
        if len(receipts) < self.manifest.shards:
            raise AttrdetError(
                f"Only {len(receipts)} of this run's {self.manifest.shards} shards are finished; "
                "run `attrdet generate` again to finish it."
            )
        if damaged := self._damaged(receipts, verify=True):
            more = f", like {len(damaged) - 1} more shards" if damaged[1:] else ""
            raise AttrdetError(
                f"{self.folder}/{_data(damaged[0])} is damaged or missing{more}; "
                "run `attrdet generate` again to rebuild it."
            )
        return receipts

    def issued(self) -> dict[int, Receipt]:
        """Every receipt, whatever has become of its shard's file."""

        def read(index: int) -> Receipt | None:
            with suppress(ValidationError, FileNotFoundError):
                return self.receipt(index)
            return None

        names = {f"receipts/{name}" for name, _ in (self.folder / "receipts").walk()}
        indices = [index for index in range(self.manifest.shards) if _receipt(index) in names]
        found = zip(indices, _each(read, indices, not self.folder.local), strict=True)
        return {i: receipt for i, receipt in found if receipt and receipt.run == self.manifest.id}

    def _damaged(self, receipts: dict[int, Receipt], verify: bool) -> list[int]:
        sizes = {f"data/{name}": size for name, size in (self.folder / "data").walk()}

        def is_sound(index: int) -> bool:
            receipt = receipts[index]
            if receipt.size != sizes.get(_data(index), 0):
                return False
            if not (verify and receipt.sha256):
                return True
            digest = hashlib.sha256()
            with self.folder.stream(_data(index)) as file:
                while block := file.read(2**23):
                    digest.update(block)
            return digest.hexdigest() == receipt.sha256

        sound = _each(is_sound, receipts, verify)
        return [index for index, ok in zip(receipts, sound, strict=True) if not ok]

    def detector(self, name: str) -> Folder:
        return self.folder / "detectors" / name

    def detector_names(self) -> list[str]:
        names = (entry.base_name for entry in (self.folder / "detectors").entries())
        return sorted(name for name in names if self.detector(name).exists("config.json"))


def _stem(index: int) -> str:
    return f"shard-{index:05d}"


def _data(index: int) -> str:
    return f"data/{_stem(index)}.parquet"


def _receipt(index: int) -> str:
    return f"receipts/{_stem(index)}.json"


def _each(function: Callable[[int], T], indices: Iterable[int], at_once: bool) -> list[T]:
    with ThreadPoolExecutor(READERS) as threads:
        return list((threads.map if at_once else map)(function, indices))
