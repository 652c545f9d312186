"""A spool on this machine that follows others, which are fetched in bounded pieces."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from lensvllm.disk import Scratch
from lensvllm.errors import EngineError
from lensvllm.spool.fields import Field, step_layout
from lensvllm.spool.files import PARTS, Extent, SpoolReader, SpoolWriter

Read = Callable[[int, str, int, int], bytes]
"""From a segment, a part, an offset and a size to some of those bytes."""


class SpoolCopy:
    """It takes whole steps, so it can interleave those of several spools with the same fields."""

    def __init__(self, fields: tuple[Field, ...], undo: ExitStack) -> None:
        self._fields = fields
        self._scratch = scratch = Scratch()
        undo.callback(scratch.remove)
        self._writer = SpoolWriter(scratch.path)
        undo.callback(self._writer.close)
        self.reader = SpoolReader(scratch.path)

    def catch_up(self, source: RemoteSpool, extent: Extent, number: Callable[[int], int]) -> None:
        """``number`` gives each of the source's steps its number here."""
        for segment, sizes in extent:
            if segment > source.segment:
                source.segment, source.copied = segment, dict.fromkeys(PARTS, 0)
            if segment == source.segment:
                self._copy_steps(source, sizes, number)
                source.copied = sizes

    def _copy_steps(
        self, source: RemoteSpool, sizes: dict[str, int], number: Callable[[int], int]
    ) -> None:
        lines = b"".join(source.pieces("log", sizes["log"])).splitlines()
        pieces, piece = source.pieces("rows", sizes["rows"]), memoryview(b"")
        for entry in map(json.loads, lines):
            size, done = step_layout(self._fields, entry["rows"])[1], 0
            self._writer.begin(size)
            while done < size:
                piece = piece or memoryview(next(pieces))
                part, piece = piece[: size - done], piece[size - done :]
                self._writer.write(done, part)
                done += len(part)
            self._writer.end(entry | {"step": number(entry["step"])})


class RemoteSpool:
    """A spool that this process cannot see, and how far it has been copied."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self.segment = 0
        self.copied = dict.fromkeys(PARTS, 0)
        """The bytes of each part of that segment."""

    def pieces(self, part: str, size: int) -> Iterator[bytes]:
        """What has not been copied of a part that has grown to ``size``."""
        offset = self.copied[part]
        while offset < size:
            if not (piece := self._read(self.segment, part, offset, size - offset)):
                raise EngineError("A worker has lost part of its spool.")
            offset += len(piece)
            yield piece
