"""What the workers of a cluster need from the driver: its code, and the same files."""

import importlib.util
import json
import os
import site
import socket
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import attrdet
from attrdet.errors import AttrdetError, InputError
from attrdet.recipe import names_code, search_working_folder
from attrdet.store.folder import Folder


@dataclass(frozen=True)
class Witness:
    """A file that the driver sees, so that a node without it has another folder or none."""

    folder: Folder
    name: str

    def check(self) -> None:
        if not self.folder.exists(self.name):
            raise InputError(
                f"The node {socket.gethostname()} cannot see {self.folder}; "
                "use storage that every node has at the same path, or an s3:// URI."
            )


def read_witness(folder: Folder) -> Witness:
    return Witness(folder, next(folder.walk(), ("", 0))[0] if folder.is_folder() else "")


@contextmanager
def written_witness(folder: Folder) -> Iterator[Witness]:
    """A new file, because a node's own copy of a run would hold all the old ones."""
    if folder.local and "/runtime_resources/" in folder.root:
        raise InputError(
            "The run would lie in the job's working folder, which Ray deletes; "
            "give --out an absolute path on shared storage, or an s3:// URI."
        )
    name = f".witness-{uuid.uuid4().hex}"
    folder.write(name, b"")
    try:
        yield Witness(folder, name)
    finally:
        with suppress(OSError, AttrdetError):
            folder.delete(name)


def modules_to_ship(names: Iterable[str]) -> list[str]:
    """attrdet, the user's `module:function`s, and whatever a submitted job ships already."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    theirs = (job.get("runtime_env") or {}).get("py_modules") or []
    tops = {name.partition(":")[0].partition(".")[0] for name in names if names_code(name)}
    users = (path for top in sorted(tops - {"", "attrdet"}) if (path := _source(top)))
    return [*attrdet.__path__, *users, *theirs]


def _source(top: str) -> str | None:
    """Found without importing it. Installed packages are the nodes' own business."""
    search_working_folder()
    if (spec := importlib.util.find_spec(top)) is None:
        return None
    path = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    installed = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))
    if any(path.is_relative_to(folder) for folder in installed):
        return None
    return str(path) if path.is_absolute() and (path.is_dir() or path.suffix == ".py") else None
