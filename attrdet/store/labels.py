"""A labels file: a CSV with the columns `file` and `label`."""

import csv
import io
import unicodedata
from collections.abc import Iterator

from attrdet.errors import InputError
from attrdet.store.folder import Folder
from attrdet.store.names import public

HEADER_WITHIN = 20  # Rows; a spreadsheet may have a title above its header.


def read_labels(location: str) -> dict[str, str]:
    """Each photo's label, by `path_key` of its path."""
    (folder, name), location = Folder.holding(location), public(location)
    try:
        text = folder.read(name).decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"The labels file {location} cannot be read; check its path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{location} is not UTF-8 text; save it as CSV UTF-8.") from error
    labels: dict[str, str] = {}
    for line, file, label in _rows(text, location):
        if not file or not label:
            raise InputError(f"Line {line} of {location} lacks a file or a label; fill it in.")
        if labels.setdefault(path_key(file), label) != label:
            raise InputError(f"Line {line} of {location} gives {file} a second label; keep one.")
    return labels


def path_key(path: str) -> str:
    """The same for a path typed on Windows, on macOS or with a leading ./"""
    return unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")


def _rows(text: str, location: str) -> Iterator[tuple[int, str, str]]:
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, ""), delimiter=delimiter, skipinitialspace=True)
        rows = _parsed(reader, location)
        for _, header in zip(range(HEADER_WITHIN), rows, strict=False):
            names = [cell.strip().lower() for cell in header]
            if "file" in names and "label" in names:
                for row in rows:
                    cells = dict(zip(names, map(str.strip, row), strict=False))
                    if any(cell.strip() for cell in row[len(names) :]):
                        raise InputError(
                            f"Line {reader.line_num} of {location} has more cells than the "
                            f"header; put quotes around values that contain {delimiter!r}."
                        )
                    if any(cells.values()):
                        yield reader.line_num, cells.get("file", ""), cells.get("label", "")
                return
    raise InputError(f"{location} has no header with the columns file and label; add one.")


def _parsed(reader: Iterator[list[str]], location: str) -> Iterator[list[str]]:
    try:
        yield from reader
    except csv.Error as error:
        raise InputError(f"{location} is no CSV ({error}); look for an unclosed quote.") from error
