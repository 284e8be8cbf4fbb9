"""The one filesystem interface: a folder, local or remote, whose writes are atomic."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from attrdet.errors import InputError, gist


@dataclass(frozen=True)
class Folder:
    filesystem: fs.FileSystem
    root: str

    @staticmethod
    def at(location: str | os.PathLike[str]) -> "Folder":
        if "://" not in str(location):
            return Folder(fs.LocalFileSystem(), Path(location).expanduser().resolve().as_posix())
        try:
            filesystem, root = fs.FileSystem.from_uri(str(location))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"That URI cannot be opened ({gist(error)}); fix it.") from error
        return Folder(filesystem, root.rstrip("/"))

    @property
    def local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def __str__(self) -> str:
        return self.root if self.local else f"{self.filesystem.type_name}://{self.root}"

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.filesystem, self.path(name))

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root

    def exists(self, name: str = "") -> bool:
        return self.filesystem.get_file_info(self.path(name)).type != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.filesystem.get_file_info(self.root).type == fs.FileType.Directory

    def entries(self) -> list[fs.FileInfo]:
        """What the folder itself holds, hidden names aside. Nothing if it does not exist."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.root, allow_not_found=True))
        return [entry for entry in found if not entry.base_name.startswith(".")]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, int]]:
        """Each file's relative path and size, one folder in memory at a time."""
        for entry in self.entries():
            name = entry.base_name
            if entry.type == fs.FileType.Directory:
                yield from (self / name).walk(f"{prefix}{name}/")
            elif entry.is_file:
                yield prefix + name, entry.size

    def open(self, name: str) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path(name))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        """Readers see the whole file or none of it."""
        if not self.local:  # An object store publishes an upload only once it is complete.
            with self.filesystem.open_output_stream(self.path(name), compression=None) as stream:
                stream.write(data)
            return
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

    def delete(self, name: str) -> None:
        """Removes a subfolder, if it is there."""
        if self.exists(name):
            self.filesystem.delete_dir(self.path(name))
