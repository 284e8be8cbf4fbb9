"""A stretch of a file, read as a file of its own."""

import io
import os
from collections.abc import Callable
from typing import Any

import pyarrow as pa

Failure = Callable[[OSError], Exception]  # What to raise in place of a failed read.


class Span(io.RawIOBase):
    def __init__(self, file: pa.NativeFile, start: int, size: int | None, failure: Failure) -> None:
        self._file, self._start, self._place, self._failure = file, start, 0, failure
        rest = max(0, file.size() - start)
        self.size = rest if size is None else min(size, rest)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self.size)[whence])
        return self._place

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self.size)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _take(self, most: int) -> bytes:
        if (count := min(most, self.size - self._place)) <= 0:
            return b""
        try:
            data = self._file.read_at(count, self._start + self._place)
        except OSError as error:
            raise self._failure(error) from error
        self._place += len(data)
        return data
