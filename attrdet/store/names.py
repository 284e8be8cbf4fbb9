"""Paths and URIs as text."""

import os
import re
from pathlib import Path

CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")  # macOS's, Synology's and Windows' own copies.


def is_uri(location: str | os.PathLike[str]) -> bool:
    return "://" in str(location)


def public(location: str) -> str:
    """A path or URI as it may be shown: without credentials and parameters."""
    if not is_uri(location):
        return location
    return re.sub(r"://[^/:@]*:.*?@", "://", location, count=1).partition("?")[0]


def below(location: str, name: str) -> str:
    """The path or URI of a file in a folder. A URI keeps its parameters."""
    if not is_uri(location):
        return str(Path(location, name))
    folder, mark, parameters = location.partition("?")
    return f"{folder.rstrip('/')}/{name.replace('?', '%3F')}{mark}{parameters}"


def printable(name: str) -> str:
    """With the bytes of a name that is not UTF-8 written as \\xe9."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in CLUTTER
