"""The one filesystem interface: a folder, local or remote, whose writes are atomic."""

import errno
import io
import os
import posixpath
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import pyarrow as pa
from pyarrow import fs

from attrdet.errors import AttrdetError, InputError, gist
from attrdet.store import s3
from attrdet.store.listing import walk_disk
from attrdet.store.names import is_hidden, is_uri, printable
from attrdet.store.span import Span

OUTAGES = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN)


class StorageError(AttrdetError):
    """The storage failed, which says nothing about the file that was asked for."""


@dataclass(frozen=True)
class Folder:
    filesystem: fs.FileSystem = field(repr=False)
    root: str
    claim: str | None = field(default=None, compare=False)  # The lease that writing depends on.

    @staticmethod
    def at(location: str | os.PathLike[str]) -> "Folder":
        if not is_uri(location):
            return Folder(fs.LocalFileSystem(), Path(location).expanduser().resolve().as_posix())
        if str(location).startswith("s3://"):
            return Folder(*s3.open_uri(str(location)))
        try:
            filesystem, root = fs.FileSystem.from_uri(str(location))
        except (pa.ArrowException, OSError):  # Their messages quote the URI, secrets and all.
            raise InputError("That URI cannot be opened; give a path or an s3:// URI.") from None
        return Folder(filesystem, root.rstrip("/"))

    @staticmethod
    def holding(location: str) -> tuple["Folder", str]:
        """A file's folder, and its name there."""
        file = Folder.at(location)
        parent, name = posixpath.split(file.root)
        return replace(file, root=parent), name

    @property
    def local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def __str__(self) -> str:
        return printable(self.root) if self.local else f"{self.filesystem.type_name}://{self.root}"

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, root=self.path(name))

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root

    def exists(self, name: str = "") -> bool:
        return self._type(self.path(name)) != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self._type(self.root) == fs.FileType.Directory

    def entries(self) -> list[fs.FileInfo]:
        """What the folder itself holds, hidden names aside. Nothing if it does not exist."""
        with self.faults():
            found = self.filesystem.get_file_info(fs.FileSelector(self.root, allow_not_found=True))
        return [entry for entry in found if not is_hidden(entry.base_name)]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, int]]:
        """Each file's relative path and size, one folder in memory at a time."""
        if self.local:
            yield from walk_disk(self.root, "", ()) if self.is_folder() else ()
            return
        for entry in self.entries():
            name = entry.base_name
            if entry.type == fs.FileType.Directory:
                yield from (self / name).walk(f"{prefix}{name}/")
            elif entry.is_file:
                yield prefix + name, entry.size

    def open(self, name: str) -> pa.NativeFile:
        with self.faults():
            if self.local:  # As bytes, for names that are not UTF-8.
                return pa.OSFile(os.fsencode(self.path(name)))
            return self.filesystem.open_input_file(self.path(name))

    def stream(
        self, name: str, start: int = 0, size: int | None = None, ahead: int = 2**20
    ) -> IO[bytes]:
        """A file or a part of it, for parsers: once it is open, it raises only StorageError."""
        span = Span(self.open(name), start, size, self.failure)
        if span.size > ahead:
            return io.BufferedReader(span, ahead)
        with span:  # A parser that seeks to the end and back would make a buffer fetch it twice.
            return io.BytesIO(span.readall())

    def read(self, name: str) -> bytes:
        with self.faults(), self.open(name) as file:
            return file.read()

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        """Readers see the whole file or none of it."""
        self._check_claim()
        with self.faults():
            if self.local:
                self._write_disk(name, data)
                return
            # Closing publishes whatever was written, so Ctrl-C must not land in between.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(self._upload, name, data).result()

    def delete(self, name: str) -> None:
        """Removes a file or a subfolder, if it is there."""
        self._check_claim()
        path = self.path(name)
        with self.faults(), suppress(FileNotFoundError):
            if (kind := self._type(path)) == fs.FileType.Directory:
                self.filesystem.delete_dir(path)
            elif kind == fs.FileType.File:
                self.filesystem.delete_file(path)

    @contextmanager
    def faults(self) -> Iterator[None]:
        """Tells the storage's failures from a file's own, such as being missing."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StorageError(
                    f"The disk that holds {self} is full; free some space and run this again, "
                    "which keeps all finished work."
                ) from error
            if isinstance(error, FileNotFoundError) or (self.local and error.errno not in OUTAGES):
                raise
            raise self.failure(error) from error

    def failure(self, error: OSError) -> StorageError:
        cause = gist(error).rpartition("AWS Error ")[2]
        return StorageError(f"The storage of {self} failed ({cause}); {s3.advice(error)}.")

    def _type(self, path: str) -> fs.FileType:
        if self.local and os.path.isdir(path):  # pyarrow takes no path that is not UTF-8.
            return fs.FileType.Directory
        with self.faults():
            return self.filesystem.get_file_info(path).type

    def _check_claim(self) -> None:
        if self.claim and self._type(self.claim) == fs.FileType.NotFound:
            raise AttrdetError(f"Another command has taken over {self}; let it finish.")

    def _upload(self, name: str, data: bytes | pa.Buffer) -> None:
        with self.filesystem.open_output_stream(self.path(name), compression=None) as stream:
            stream.write(data)

    def _write_disk(self, name: str, data: bytes | pa.Buffer) -> None:
        target, draft = Path(self.path(name)), Path(self.root, ".drafts", uuid.uuid4().hex)
        for path in (target, draft):
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
