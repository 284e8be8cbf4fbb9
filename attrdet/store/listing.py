"""The files below a folder on disk."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from attrdet.console import say
from attrdet.store.names import is_hidden, printable


def walk_disk(path: str, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """pyarrow's listing fails on names that are not UTF-8, and follows links in circles."""
    real = os.path.realpath(path)
    if any(Path(folder).is_relative_to(real) for folder in above):
        return
    try:
        entries = [entry for entry in os.scandir(path) if not is_hidden(entry.name)]
    except PermissionError:
        if not above:
            raise
        say(f"Left out {printable(path)}, which you may not read.")
        return
    for entry in entries:
        try:
            size = None if entry.is_dir() else entry.stat().st_size
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP, errno.EACCES):
                raise
            yield prefix + entry.name, 0  # A link to nothing, which reading it will report.
            continue
        if size is None:
            yield from walk_disk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        elif entry.is_file():
            yield prefix + entry.name, size
