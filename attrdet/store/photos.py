"""Finds the photos below a folder, as files or inside archives, and opens them."""

import errno
import io
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, NamedTuple

from attrdet.console import say
from attrdet.errors import InputError
from attrdet.store import archives
from attrdet.store.folder import Folder
from attrdet.store.images import Photo, UnreadableImage, is_image_name, read_photo
from attrdet.store.names import printable

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
ARCHIVES_AT_ONCE = 16  # On remote storage, where listing one is mostly waiting.
MISSING = "missing"


class Entry(NamedTuple):
    source: str
    label: str
    size: int
    file: bytes | None = None  # Where `source` is not its path: an archive, or a name not in UTF-8.
    offset: int | None = None  # Inside an archive.

    @property
    def path(self) -> str:
        return self.source if self.file is None else os.fsdecode(self.file)


def find_photos(images: Folder, leave_out: Folder | None = None) -> Iterator[Entry]:
    """Each is labelled as its archive says, else with its folder's name."""
    packed, compressed = [], []
    outside = f"{leave_out}/".removeprefix(f"{images}/") if leave_out else ""
    for path, size in images.walk():
        if outside and path.startswith(outside):
            continue
        if is_image_name(path):
            yield _loose(path, size)
        elif archives.is_archive_name(path):
            packed.append(_loose(path, size))
        elif path.lower().endswith(COMPRESSED):
            compressed.append(printable(path))
    if compressed:
        say(f"Left out {len(compressed)} compressed archives, such as {compressed[0]}.")
    with ThreadPoolExecutor(1 if images.local else ARCHIVES_AT_ONCE) as threads:
        for entries in threads.map(partial(_inside, images), packed):
            yield from entries


def _loose(path: str, size: int) -> Entry:
    source = printable(path)
    folder = source.rpartition("/")[0].rpartition("/")[2]
    return Entry(source, folder, size, None if source == path else os.fsencode(path))


def _inside(images: Folder, archive: Entry) -> list[Entry]:
    entries, file = [], os.fsencode(archive.path)
    try:
        # A tar file's headers lie between its photos: remote storage is asked for many at once.
        ahead = 2**22 if not images.local and not _is_parquet(archive) else io.DEFAULT_BUFFER_SIZE
        with images.stream(archive.path, ahead=ahead) as stream:
            for name, label, size, offset in archives.members_of(stream, archive.source):
                source = f"{archive.source}/{printable(name)}"
                size = archive.size if size is None else size
                entries.append(Entry(source, printable(label), size, file, offset))
    except (UnreadableImage, FileNotFoundError, PermissionError):
        entries.append(archive._replace(label=""))  # To be counted and named as a photo would be.
    return entries


def _is_parquet(entry: Entry) -> bool:
    return entry.path.lower().endswith(archives.PARQUET)


class PhotoReader:
    def __init__(self, images: Folder, size: int, interpolation: str) -> None:
        self.images, self._size, self._interpolation = images, size, interpolation
        self._rows = lru_cache(1)(lambda path: archives.ParquetRows(images.stream(path, ahead=1)))

    def readers(self, entries: Iterable[Entry]) -> Iterator[Callable[[], Photo | UnreadableImage]]:
        """A function for each, which any thread may call. A fault of the storage raises."""
        for entry in entries:
            if entry.offset is None or not _is_parquet(entry):
                yield partial(self._read, partial(self._open, entry))
                continue
            try:  # Now, because rows are cheap only in order.
                with self._absence():
                    data = self._rows(entry.path)[entry.offset]
                yield partial(self._read, partial(io.BytesIO, data))
            except UnreadableImage as error:
                yield partial(UnreadableImage, str(error))

    def _read(self, opened: Callable[[], IO[bytes]]) -> Photo | UnreadableImage:
        try:
            with self._absence(), opened() as file:
                return read_photo(file, self._size, self._interpolation)
        except UnreadableImage as error:
            return UnreadableImage(str(error))  # Without the frames, which hold the pixels.

    def _open(self, entry: Entry) -> IO[bytes]:
        if entry.offset is not None:
            return self.images.stream(entry.path, entry.offset, entry.size)
        if archives.is_archive_name(entry.path):
            raise UnreadableImage(archives.DAMAGED)
        return self.images.stream(entry.path)

    @contextmanager
    def _absence(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES, errno.EPERM):
                raise
            if not any(self.images.walk()):
                message = f"A worker cannot see {self.images}; put it on shared storage."
                raise InputError(message) from error
            denied = isinstance(error, PermissionError)
            raise UnreadableImage("not permitted" if denied else MISSING) from error
