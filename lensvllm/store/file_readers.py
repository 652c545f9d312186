"""Reading parts of one file, on this machine or behind fsspec."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

Span = list[int]
"""An offset and a length."""


@dataclass(frozen=True)
class LocalFile:
    """Being open, it stays the same file even if a writer replaces it."""

    file: BinaryIO

    def whole(self) -> bytes:
        return self.file.read()

    def tail(self, count: int) -> bytes:
        self.file.seek(max(os.fstat(self.file.fileno()).st_size - count, 0))
        return self.file.read(count)

    def spans(self, spans: list[Span]) -> Iterator[memoryview]:
        """Each is valid until the next is asked for."""
        buffer = memoryview(bytearray(max(length for _, length in spans)))
        for offset, length in spans:
            self.file.seek(offset)
            yield buffer[: self.file.readinto(buffer[:length])]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class RemoteFile:
    fs: Any
    path: str

    def whole(self) -> bytes:
        return bytes(self.fs.cat_file(self.path))

    def tail(self, count: int) -> bytes:
        # A file's size may be cached from before a writer replaced it.
        self.fs.invalidate_cache(self.path)
        size = self.fs.size(self.path)
        start = max(size - count, 0)
        return bytes(self.fs.cat_file(self.path, start=start, end=size)) if size else b""

    def spans(self, spans: list[Span]) -> Iterator[memoryview]:
        """Neighbours are fetched in one request."""
        first = 0
        for last, (offset, length) in enumerate(spans):
            if last + 1 < len(spans) and spans[last + 1][0] == offset + length:
                continue
            start = spans[first][0]
            data = memoryview(self.fs.cat_file(self.path, start=start, end=offset + length))
            for at, count in spans[first : last + 1]:
                yield data[at - start : at - start + count]
            first = last + 1
