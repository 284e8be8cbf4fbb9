"""Photos inside tar files and Parquet data sets, which are read without unpacking them."""

import json
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from attrdet.store.images import UnreadableImage, is_image_name
from attrdet.store.names import is_hidden

TAR, PARQUET = ".tar", ".parquet"
ROWS_AT_ONCE = 32
DAMAGED = "a damaged or incomplete archive"


class Member(NamedTuple):
    name: str
    label: str
    size: int | None  # None in Parquet, which tells only by reading the photo.
    offset: int  # The first byte in a tar file, the row in Parquet.


class NamedClass(NamedTuple):
    """A data set's own class, which may be the victim's by its name or by its number."""

    number: int
    among: int
    name: str

    def __str__(self) -> str:
        return f"{self.number}/{self.among} {self.name}"  # No folder's name has a slash.

    @staticmethod
    def parse(label: str) -> "NamedClass | None":
        parts = re.fullmatch(r"(\d+)/(\d+) (.*)", label, re.S)
        return NamedClass(int(parts[1]), int(parts[2]), parts[3]) if parts else None


def is_archive_name(name: str) -> bool:
    return name.lower().endswith((TAR, PARQUET))


def members_of(file: IO[bytes], name: str) -> Iterator[Member]:
    """Raises UnreadableImage after the members that a damaged archive still has."""
    with _damage():
        yield from _in_tar(file, name) if name.lower().endswith(TAR) else _in_parquet(file)


@contextmanager
def _damage() -> Iterator[None]:
    """The files that `Folder.stream` opens raise none of these for a fault of the storage."""
    try:
        yield
    except MemoryError:
        raise
    except (tarfile.TarError, pa.ArrowException, OSError, UnicodeError) as error:
        raise UnreadableImage(DAMAGED) from error


def _in_tar(file: IO[bytes], name: str) -> Iterator[Member]:
    """The label is in a .cls file, as in WebDataset, else it names a folder or the archive."""
    photos: dict[str, tarfile.TarInfo] = {}
    classes: dict[str, str] = {}
    damage = None
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            for info in tar:
                path = posixpath.normpath(info.name).lstrip("/")
                if not info.isreg() or any(map(is_hidden, path.split("/"))):
                    continue
                contents = tar.extractfile(info)
                assert contents
                if is_image_name(path):
                    photos[path] = info
                elif path.lower().endswith(".cls"):
                    classes[_sample(path)] = contents.read(200).decode(errors="replace").strip()
                elif path.lower().endswith(TAR):  # ImageNet's training set is a tar of tars.
                    for inner in _in_tar(contents, path):
                        offset = info.offset_data + inner.offset
                        yield inner._replace(name=f"{path}/{inner.name}", offset=offset)
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE).strip(b"\0"):  # tarfile takes a bad header for the end.
                raise tarfile.ReadError
    except tarfile.TarError as error:
        damage = error
    stem = posixpath.basename(name)[: -len(TAR)]
    end = file.seek(0, os.SEEK_END)
    for path, info in photos.items():
        if info.offset_data + info.size <= end:
            folder = posixpath.basename(posixpath.dirname(path))
            place = folder or ("" if stem.isdecimal() else stem)  # 00017.tar is no class.
            label = classes.get(_sample(path), "") if classes else place
            yield Member(path, label, info.size, info.offset_data)
    if damage:
        raise damage


def _sample(path: str) -> str:
    return posixpath.splitext(path)[0]


def _in_parquet(file: IO[bytes]) -> Iterator[Member]:
    parquet = _open(file)
    schema = parquet.schema_arrow
    column = _image_column(schema)
    if column is None or {"source", "split", "attack"} <= set(schema.names):  # Or a run's shard.
        return

    def cells(name: str) -> list:
        table = parquet.read([name], use_threads=False).flatten()
        kinds = (pa.types.is_integer, pa.types.is_string, pa.types.is_large_string)
        if len(table.columns) == 1 and any(kind(_plain(table[0].type)) for kind in kinds):
            return table[0].to_pylist()
        return [None] * parquet.metadata.num_rows

    label_column = "labels" if "label" not in schema.names else "label"
    names = _class_names(schema, label_column)
    for row, (path, label) in enumerate(
        zip(cells(f"{column}.path"), cells(label_column), strict=True)
    ):
        if isinstance(label, int) and 0 <= label < len(names):
            label = NamedClass(label, len(names), names[label])
        name = f"{row}/{posixpath.basename(str(path))}" if path else str(row)
        yield Member(name, "" if label in (None, -1) else str(label), None, row)


def _plain(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _open(file: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def _image_column(schema: pa.Schema) -> str | None:
    names = [
        field.name
        for field in schema
        if pa.types.is_struct(field.type)
        and any(
            p.name == "bytes" and p.type in (pa.binary(), pa.large_binary()) for p in field.type
        )
        and field.name != "audio"
    ]
    return "image" if "image" in names else next(iter(names), None)


def _class_names(schema: pa.Schema, column: str) -> list[str]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[column]["names"]))
    except (KeyError, TypeError, ValueError):
        return []


class ParquetRows:
    """Goes on from the last row that it gave, so rows in order cost one pass over their group."""

    def __init__(self, file: IO[bytes]) -> None:
        with _damage():
            self._parquet = _open(file)
        self._column = f"{_image_column(self._parquet.schema_arrow)}.bytes"
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._cells: list[bytes | None] = []
        self._first = self._group_end = 0

    def __getitem__(self, row: int) -> bytes:
        with _damage():
            if not self._first <= row < self._group_end:
                self._start_group(row)
            while row >= self._first + len(self._cells):
                self._first += len(self._cells)
                self._cells, end, self._group_end = [], self._group_end, 0  # In case this fails.
                self._cells = next(self._batches)[0].flatten()[0].to_pylist()
                self._group_end = end
        if (data := self._cells[row - self._first]) is None:
            raise UnreadableImage("a row without an image")
        return data

    def _start_group(self, row: int) -> None:
        metadata, first = self._parquet.metadata, 0
        for group in range(metadata.num_row_groups):
            if row < (end := first + metadata.row_group(group).num_rows):
                self._batches = self._parquet.iter_batches(
                    ROWS_AT_ONCE, [group], [self._column], use_threads=False
                )
                self._cells, self._first, self._group_end = [], first, end
                return
            first = end
        raise UnreadableImage(DAMAGED)
