"""The spool: numbered segments, each a file of rows and a log with a line for every step.

A step's line is written after its rows, so a reader that sees the line can trust them.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lensvllm.disk import machine_id, require_space
from lensvllm.errors import DiskFullError

SEGMENT_BYTES = 64 << 20
PARTS = ("rows", "log")

StepLog = dict[str, Any]
Extent = list[tuple[int, dict[str, int]]]
"""How much of each part of each segment is complete."""


def part_path(folder: Path, segment: int, part: str) -> Path:
    return folder / f"{int(segment):d}.{PARTS[PARTS.index(part)]}"


def read_part(folder: Path, segment: int, part: str, offset: int, size: int) -> bytes:
    """Nothing, if the spool has no such bytes."""
    with suppress(FileNotFoundError), part_path(folder, segment, part).open("rb") as file:
        file.seek(min(offset, file.seek(0, os.SEEK_END)))
        return file.read(size)
    return b""


def visible_folder(address: dict[str, str]) -> Path | None:
    """The folder at a worker's address, if this process can read the spool there."""
    folder = Path(address["folder"])
    # A network file system may show a worker's writes late, so it does not count.
    is_visible = address["machine"] == machine_id() and os.access(folder, os.R_OK | os.X_OK)
    return folder if is_visible else None


def remove_segments(folder: Path, segments: range) -> None:
    for segment in segments:
        for part in PARTS:
            part_path(folder, segment, part).unlink(missing_ok=True)


class SpoolWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._first = 0
        self._segment = -1
        self._files: dict[str, int] = {}
        self._sizes: dict[int, dict[str, int]] = {}
        self._step_bytes = self._reached = 0
        self._next_segment()

    def begin(self, step_bytes: int) -> None:
        if step_bytes:
            # The store must still have room for the finished requests when this stops.
            require_space(self._folder, step_bytes, reserves=2)
        if sum(self._sizes[self._segment].values()) >= SEGMENT_BYTES:
            self._next_segment()
        self._step_bytes, self._reached = step_bytes, 0

    def write(self, offset: int, data: memoryview) -> None:
        write_all(self._files["rows"], data, self._sizes[self._segment]["rows"] + offset)
        self._reached = max(self._reached, offset + len(data))

    def end(self, entry: StepLog) -> None:
        sizes = self._sizes[self._segment]
        line = json.dumps({**entry, "offset": sizes["rows"]}).encode() + b"\n"
        end = sizes["rows"] + self._step_bytes
        if self._reached < self._step_bytes:
            # A step that came in pieces lacks its last padding.
            os.ftruncate(self._files["rows"], end)
        write_all(self._files["log"], memoryview(line), sizes["log"])
        self._sizes[self._segment] = {"rows": end, "log": sizes["log"] + len(line)}

    def extent(self) -> Extent:
        return list(self._sizes.items())

    def read(self, segment: int, part: str, offset: int, size: int) -> bytes:
        return read_part(self._folder, segment, part, offset, size)

    def release(self, before: int) -> None:
        """Remove the segments below ``before``."""
        done = range(self._first, min(before, self._segment))
        remove_segments(self._folder, done)
        for segment in done:
            del self._sizes[segment]
            self._first = segment + 1

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])

    def _next_segment(self) -> None:
        self.close()
        for part in PARTS:
            path = part_path(self._folder, self._segment + 1, part)
            self._files[part] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._segment += 1
        self._sizes[self._segment] = dict.fromkeys(PARTS, 0)


class SpoolReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.segment = 0
        self.first = 0
        """The lowest segment that is still on disk."""
        self._offset = 0

    def new_entries(self) -> Iterator[StepLog]:
        """The steps logged since the last call."""
        while True:
            # Once the next log exists this one is final, so look for it before reading.
            is_final = part_path(self.folder, self.segment + 1, "log").exists()
            with part_path(self.folder, self.segment, "log").open("rb") as log:
                log.seek(self._offset)
                for line in log:
                    if not line.endswith(b"\n"):
                        break
                    self._offset += len(line)
                    yield {**json.loads(line), "segment": self.segment}
            if not is_final:
                return
            self.segment, self._offset = self.segment + 1, 0

    def trim(self, before: int) -> None:
        """Remove the segments below ``before`` that have been read."""
        before = min(before, self.segment)
        remove_segments(self.folder, range(self.first, before))
        self.first = max(self.first, before)


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while len(data):
        try:
            written = os.pwrite(descriptor, data, offset)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DiskFullError(f"There is no room left for the spool ({error}).") from error
            raise
        data, offset = data[written:], offset + written
