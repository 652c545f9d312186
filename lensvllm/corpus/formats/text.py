"""The numbered lines of a text file, compressed or not, and the format of one prompt a line."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import pyarrow as pa

from lensvllm.corpus.formats.rows import Row, RowSource
from lensvllm.errors import UsageError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_UNDECODED = re.compile("[\ud800-\udfff]")
# What a space and the line endings become in UTF-16 that is read in the wrong byte order.
_SWAPPED = re.compile("[\u2000\u0a00\u0d00]")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.expanduser().open("rb") as file:
            yield file
    except OSError as error:
        cause = error.strerror or f"it is cut short, or is not what its ending says ({error})"
        raise UsageError(f"Cannot read {path}: {cause}.") from error


class TextFile(RowSource):
    def __init__(self, path: Path, encoding: str | None) -> None:
        """``encoding`` is needed only if it is not Unicode."""
        super().__init__(str(path))
        self._path = path
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UsageError(f"{encoding!r} is not an encoding. Try cp1252 or utf-16.") from None
        with self._open() as file:
            self._encoding = encoding or json.detect_encoding(file.read(4))
        self._order_unsure = not encoding and self._encoding in ("utf-16-le", "utf-16-be")

    def __iter__(self) -> Iterator[Row]:
        return ((f"line {n}", line.rstrip("\n")) for n, line in self.lines() if line.strip())

    def lines(self, longest: int = -1) -> Generator[tuple[int, str]]:
        """However the file ends them, each ends in a line feed. Longer ones come in pieces."""
        number, starts_line = 1, True
        with self._open() as data:
            file = io.TextIOWrapper(data, self._encoding, "surrogateescape")
            try:
                for piece in iter(partial(file.readline, longest), ""):
                    if "\0" in piece:
                        raise self.fault(
                            f"line {number}",
                            "there is a NUL character. Remove it, or if the file is not "
                            f"{self._encoding}, name its encoding, as in --encoding utf-16-le. "
                            "A compressed file's name must end in .gz, .bz2 or .zst",
                        )
                    if _UNDECODED.search(piece) or (self._order_unsure and _SWAPPED.search(piece)):
                        raise self._not_text(number)
                    # Files that were joined with cat have a byte order mark at each seam.
                    line = piece.lstrip("\ufeff") if starts_line else piece
                    # Old DOS tools end a file with Ctrl-Z.
                    if line.rstrip("\n") != "\x1a":
                        yield number, line
                    starts_line = piece.endswith("\n")
                    number += starts_line
            except UnicodeError:
                raise self._not_text(number) from None

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with open_bytes(self._path) as file:
            yield pa.input_stream(file, COMPRESSIONS.get(self._path.suffix.lower()))

    def _not_text(self, number: int) -> UsageError:
        return self.fault(
            f"line {number}",
            f"this is not {self._encoding} text. Save the file as UTF-8, or name its encoding, "
            "as in --encoding cp1252, utf-16-le or utf-16-be",
        )
