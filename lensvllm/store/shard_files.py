"""The file that an array is growing into: changed in place on a disk, or else uploaded whole."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from lensvllm.store.growing_chunks import enclose
from lensvllm.store.location import PARTIAL, Location, Span
from lensvllm.store.shards import Bytes, Grid
from lensvllm.store.threads import in_background

Chunk = list[Bytes]
"""An encoded chunk, as pieces to be written in turn."""
Footer = Callable[[list[Span]], list[Bytes]]
"""From where the chunks lie to the stamp and the index."""

_PAGE = 4096


@dataclass(frozen=True)
class Room:
    """What a shard leaves free, so that later commits need not copy it."""

    for_bands: int
    """Bytes for the bands and tails to come, if the file has to be made anew."""
    in_tail: bool
    """Whether each chunk of the tail may double."""


class LocalShard:
    """A shard on a disk, laid out as ``[full bands] [free] [tail] [footer]``.

    The tail is the band that is not yet full. Readers look for the footer at the file's end, and
    a kill can cut any write short. So a file that readers can see never gets longer, and no byte
    that a footer has pointed to is overwritten. New bands, a new tail and a new footer go into
    free bytes, and one truncation then makes that footer the end. When there is no room for
    that, the full bands are copied to a draft, which takes the file's place by a rename.
    """

    def __init__(self, grid: Grid, key: str) -> None:
        self._grid, self._key = grid, key
        self._full: list[Span] = []
        self._tail: list[Span] = []
        self._size = 0
        self._limit = 0
        """Where the free bytes after the full bands end."""
        self._is_draft = False
        self._flushing: Future[None] | None = None

    def resume(self, location: Location, spans: list[Span], full: int) -> None:
        """Continue the stored file, whose first ``full`` chunks stay."""
        self._full = spans[:full]
        self._published(spans[full:], os.path.getsize(f"{location.path}/{self._key}"))

    @property
    def size(self) -> int:
        return max(self._size, self._end)

    @property
    def _end(self) -> int:
        return max((offset + length for offset, length in self._full), default=0)

    def add(self, location: Location, band: list[Chunk]) -> None:
        """Store a full band. Readers see it after ``publish``."""
        spans = _laid_out(self._end, _lengths(band))
        with self._open(location, sum(spans[-1])) as file:
            _write(file, spans, band)
        self._full, self._tail = self._full + spans, []

    def publish(
        self, location: Location, tail: list[Chunk], footer: Footer, room: Room | None = None
    ) -> None:
        """Make the full bands and ``tail`` the file's content, after ``put_in_place``."""
        lengths, end, footer_bytes = _lengths(tail), self._end, self._grid.footer_bytes
        factor = 2 if room and room.in_tail else 1
        # Each later commit takes the room of a footer.
        for_footers = sum(lengths) // 4 + 2 * _round_up(footer_bytes) if factor > 1 else 0
        needed = factor * sum(lengths) + for_footers + footer_bytes
        size = end + needed
        with self._open(location, size) as file:
            if room and self._is_draft:
                size = _round_up(size + max(room.for_bands, end))
            elif room:
                size = _round_down(self._limit)
            spans = _laid_out(size - needed, lengths, factor)
            _write(file, spans, tail)
            self._end_at(location, file, size, spans, footer)

    def grow(self, location: Location, band: np.ndarray, footer: Footer) -> bool:
        """Like ``publish``, writing only what is new in the tail. False if that cannot be."""
        if self._is_draft or len(self._tail) != len(band) or not self._is_private(location):
            return False
        size = _round_down(self._size - self._grid.footer_bytes)
        writes, spans, taken = [], [], self._end
        with location.edit(self._key) as file:
            for values, (offset, length) in zip(band, self._tail, strict=True):
                file.seek(offset)
                around = enclose(self._grid, values, file.read(length))
                if around is None or offset - len(around[0]) < taken:
                    return False
                start, taken = offset - len(around[0]), offset + length + len(around[1])
                writes += [(start, around[0]), (offset + length, around[1])]
                spans.append([start, taken - start])
            if taken > size - self._grid.footer_bytes:
                return False
            for offset, data in writes:
                file.seek(offset)
                file.write(data)
            self._end_at(location, file, size, spans, footer)
        return True

    def start_flush(self, location: Location) -> None:
        """Have the disk take a published draft while the caller fills the next file."""
        if self._is_draft and location.needs_sync:
            file = location.edit(self._key + PARTIAL)
            self._flushing = in_background(lambda: _sync_and_close(location, file))

    def put_in_place(self, location: Location) -> None:
        """Flush a published draft, and put it in the file's place."""
        if not self._is_draft:
            return
        if self._flushing:
            self._flushing.result()
        elif location.needs_sync:
            _sync_and_close(location, location.edit(self._key + PARTIAL))
        location.rename(self._key + PARTIAL, self._key)
        self._is_draft = False

    def discard(self, location: Location) -> None:
        if self._is_draft:
            with suppress(OSError):
                location.remove(self._key + PARTIAL)

    def _open(self, location: Location, end: int) -> BinaryIO:
        """The file, if it is free up to ``end``; else a draft that holds the full bands."""
        if self._is_draft:
            return location.edit(self._key + PARTIAL)
        # A truncation clears the rest of its page, and that may reach the disk before it does.
        if _round_up(end) <= self._limit and self._is_private(location):
            return location.edit(self._key)
        draft = location.edit(self._key + PARTIAL, new=True)
        try:
            if self._full:
                with location.open(self._key) as old:
                    draft.writelines(old.spans(self._full))
                draft.flush()
        except BaseException:
            with suppress(OSError), draft:
                location.remove(self._key + PARTIAL)
            raise
        self._full, self._is_draft = _laid_out(0, [length for _, length in self._full]), True
        return draft

    def _is_private(self, location: Location) -> bool:
        """A file that is linked, as by ``cp -al`` or a cache, is part of another store too."""
        location.require_claim()
        path = f"{location.path}/{self._key}"
        found = os.lstat(path)
        return stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and os.access(path, os.W_OK)

    def _end_at(
        self, location: Location, file: BinaryIO, size: int, tail: list[Span], footer: Footer
    ) -> None:
        # After a failure from here on, it is not known which footer holds.
        self._tail, self._limit = [], 0
        file.seek(size - self._grid.footer_bytes)
        file.writelines(footer(self._full + tail))
        if not self._is_draft:
            location.sync(file)
        file.truncate(size)
        if not self._is_draft:
            location.sync(file)
        self._published(tail, size)

    def _published(self, tail: list[Span], size: int) -> None:
        self._tail, self._size = tail, size
        self._limit = min([size - self._grid.footer_bytes, *(offset for offset, _ in tail)])


class WholeShard:
    """A file that is held in memory and written whole: behind fsspec, or if it has no index."""

    size = 0
    """Room would not help, as if the file were small."""

    def __init__(self, grid: Grid, key: str) -> None:
        self._grid, self._key = grid, key
        self._full: list[Chunk] = []

    def resume(self, location: Location, spans: list[Span], full: int) -> None:
        if full:
            with location.open(self._key) as file:
                self._full = [[bytes(chunk)] for chunk in file.spans(spans[:full])]

    def add(self, location: Location, band: list[Chunk]) -> None:
        # A piece may be a view of the writer's band, which is next filled after a full file is out.
        ends_file = len(self._full) + len(band) == self._grid.file_chunks
        self._full += band if ends_file else [[*map(bytes, chunk)] for chunk in band]

    def publish(
        self, location: Location, tail: list[Chunk], footer: Footer, room: Room | None = None
    ) -> None:
        chunks = self._full + tail
        pieces = [piece for chunk in chunks for piece in chunk]
        if self._grid.sharded:
            pieces += footer(_laid_out(0, _lengths(chunks)))
        location.write(self._key, *pieces)

    def grow(self, location: Location, band: np.ndarray, footer: Footer) -> bool:
        return False

    def put_in_place(self, location: Location) -> None:
        """``publish`` has left nothing to do."""


def _lengths(chunks: list[Chunk]) -> list[int]:
    return [sum(map(len, chunk)) for chunk in chunks]


def _laid_out(start: int, lengths: list[int], factor: int = 1) -> list[Span]:
    """Each chunk lies at the end of a slot that is ``factor`` times its length."""
    ends = accumulate(factor * length for length in lengths)
    return [[start + end - length, length] for end, length in zip(ends, lengths, strict=True)]


def _write(file: BinaryIO, spans: list[Span], chunks: list[Chunk]) -> None:
    for (offset, _), chunk in zip(spans, chunks, strict=True):
        file.seek(offset)
        file.writelines(chunk)


def _sync_and_close(location: Location, file: BinaryIO) -> None:
    with file:
        location.sync(file)


def _round_up(size: int) -> int:
    return _round_down(size + _PAGE - 1)


def _round_down(size: int) -> int:
    return size // _PAGE * _PAGE
