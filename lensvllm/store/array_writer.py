"""Writing one array: whole, or by appending, which holds two bands of rows in memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from lensvllm.plan.half_floats import BFLOAT16, HALF_FLOATS, widened
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.bfloat16_chunks import FEWEST_VALUES, bfloat16_chunk
from lensvllm.store.growing_chunks import growing_chunk
from lensvllm.store.location import Location
from lensvllm.store.ordered_writes import OrderedWrites
from lensvllm.store.schema import Document, fixed_array, with_rows
from lensvllm.store.shard_files import Chunk, Footer, LocalShard, Room, WholeShard
from lensvllm.store.shards import Grid, present
from lensvllm.store.threads import in_threads

_WORTH_COMPRESSING = 0.85
_THREADED_BYTES = 4 << 20
_BACKGROUND_BYTES = 512 << 10
"""A full band of this size is encoded and written by other threads, while the next one fills."""
_WRITE_BYTES = 4 << 20
"""So much of a band is written at a time, while it is still in the processor's cache."""
_SMALL_FILE = 16 << 10


def write_fixed(
    location: Location, path: str, dims: tuple[str, ...], values: np.ndarray
) -> Document:
    """Write a whole array and return its metadata."""
    document = fixed_array(dims, values).document(len(values))
    if values.size:
        grid = Grid.of(document)
        for number, start in enumerate(range(0, len(values), grid.file_rows)):
            chunk = np.full(grid.chunk, grid.fill, grid.dtype)
            chunk[: len(values) - start] = values[start : start + grid.file_rows]
            location.write(grid.key(path, number), *grid.encode(chunk))
    return document


class ArrayWriter:
    def __init__(self, path: str, stored: StoredArrays) -> None:
        """Continue an array from its commit. Raises if what is to be extended is damaged."""
        self.path = path
        self._document = stored.manifest.nodes[path]
        self._grid = grid = Grid.of(self._document)
        self._trace_id = stored.manifest.trace_id
        self._written: int = self._document["shape"][0]
        self._first_row = self._written
        self.rows = self._written - self._written % grid.band_rows
        # One chunk after another, so that appending is the only copy before compression.
        self._band = np.empty((grid.band_chunks, *grid.chunk), grid.dtype)
        """Keeps 16-bit floats as they come, unless it is flushed or gets others before it fills."""
        self._leaving = self._band[:0]
        """The band before, which ``_writes`` may still be reading."""
        self._writes = OrderedWrites()
        self._bands_encoded = 0
        self._compress = True
        self._has_flushed = self._has_room = False
        self._finished: LocalShard | None = None
        """The last full file, until the disk has taken it."""
        self._start_file(stored.location)
        if self._written > self._file_start:
            self._resume(stored)

    def _resume(self, stored: StoredArrays) -> None:
        grid, location, filled = self._grid, stored.location, self._written - self.rows
        # Reading a row has the file's stamp and index checked, even if no band is unfinished.
        rows = stored.read(self.path, (slice(self._written - max(filled, 1), self._written),))
        full = (self.rows - self._file_start) // grid.band_rows * grid.band_chunks
        if full or isinstance(self._shard, LocalShard):
            with location.open(self._key) as file:
                index, _ = grid.read_footer(
                    file.tail(grid.footer_bytes), self._trace_id, self._key, 0
                )
            self._shard.resume(location, present(index), full)
        self.append(location, rows[:filled])

    @property
    def buffered_bytes(self) -> int:
        filled = min(self.rows - self._written, self._filled) * self._grid.row_bytes
        return filled + (self._leaving.nbytes if self._writes.is_busy else 0)

    @property
    def _filled(self) -> int:
        return self.rows % self._grid.band_rows

    def document(self, rows: int) -> Document:
        return with_rows(self._document, rows)

    def fill_to(self, location: Location, rows: int) -> None:
        """Append the fill value until there are ``rows`` rows."""
        grid = self._grid
        shape = (rows - self.rows, *grid.row_shape)
        self.append(location, np.broadcast_to(np.array(grid.fill, grid.dtype), shape))

    def append(self, location: Location, values: np.ndarray) -> None:
        grid = self._grid
        if values.shape[1:] != grid.row_shape:
            raise ValueError(
                f"{self.path} takes rows of shape {grid.row_shape}, not {values.shape[1:]}"
            )
        values = values.reshape(len(values), grid.band_chunks, *grid.chunk[1:]).swapaxes(0, 1)
        while values.shape[1]:
            start = self._filled
            count = min(values.shape[1], grid.band_rows - start)
            self._hold(values[:, :count])
            values = values[:, count:]
            if start + count == grid.band_rows:
                self._store_band(location)
            self.rows += count
            if self.rows == self._file_start + grid.file_rows:
                self._finish_file(location)

    def flush(self, location: Location, rows: int, last: bool = False) -> None:
        """See that the first ``rows`` rows are in the store. ``last``: no more are expected."""
        self._writes.wait()
        self._settle(location)
        grid, shard, held = self._grid, self._shard, self.rows - self._file_start
        # A file without room is copied by the next writer, which is cheap if it is small or if
        # this writer has added half as much. A first flush is often the only one.
        is_paid_for = 2 * (self.rows - self._first_row) >= held
        is_dense = shard.size <= _SMALL_FILE or (is_paid_for and (last or not self._has_flushed))
        self._has_flushed |= rows > self._first_row
        if rows <= self._written and not (self._has_room and is_dense):
            return
        rows = max(rows, self._written)
        if self._filled:
            self._retype_band(grid.dtype)
            self._band[:, self._filled :] = grid.fill
        footer = self._footer(rows)
        grows = not is_dense and 2 * (self.rows - self._written) < self._filled
        if not (grows and shard.grow(location, self._band, footer)):
            encode = partial(growing_chunk, grid) if grows else grid.encode
            tail = self._each_chunk(encode) if self._filled else []
            added = min(self.rows - self._first_row, 2 * grid.file_rows) * grid.row_bytes
            shard.publish(location, tail, footer, None if is_dense else Room(added, grows))
            shard.put_in_place(location)
        self._written, self._has_room = rows, not is_dense

    def close(self, location: Location) -> None:
        """Remove the drafts of files that no commit will name."""
        self._writes.close()
        for shard in (self._finished, self._shard):
            if isinstance(shard, LocalShard):
                shard.discard(location)

    def _start_file(self, location: Location) -> None:
        grid = self._grid
        self._file_start = self.rows - self.rows % grid.file_rows
        self._key = grid.key(self.path, self._file_start // grid.file_rows)
        kind = LocalShard if location.folder and grid.sharded else WholeShard
        self._shard: LocalShard | WholeShard = kind(grid, self._key)

    def _finish_file(self, location: Location) -> None:
        self._writes.wait()
        self._shard.publish(location, [], self._footer(self.rows))
        self._settle(location)
        if isinstance(self._shard, LocalShard):
            self._shard.start_flush(location)
            self._finished = self._shard
        self._written, self._has_room = self.rows, False
        self._start_file(location)

    def _settle(self, location: Location) -> None:
        if self._finished:
            self._finished.put_in_place(location)
            self._finished = None

    def _footer(self, rows: int) -> Footer:
        return partial(self._grid.footer, self._trace_id, self._key, rows - self._file_start)

    def _hold(self, values: np.ndarray) -> None:
        """Copy rows to the band."""
        start, dtype = self._filled, self._grid.dtype
        stays_half = values.dtype in HALF_FLOATS and dtype == np.float32
        if stays_half and (not start or values.dtype == self._band.dtype):
            dtype = values.dtype
        else:
            values = widened(values)
        self._retype_band(dtype)
        self._band[:, start : start + values.shape[1]] = values

    def _retype_band(self, dtype: np.dtype) -> None:
        if self._band.dtype != dtype:
            band = np.empty(self._band.shape, dtype)
            for new, old in zip(band, self._band, strict=True) if self._filled else ():
                new[: self._filled] = widened(old[: self._filled])
            self._band = band

    def _store_band(self, location: Location) -> None:
        band, add = self._band, partial(self._shard.add, location)
        encode = self._encode if self._is_worth_compressing() else self._grid.frame
        if band.size * self._grid.dtype.itemsize < _BACKGROUND_BYTES:
            add(list(map(encode, band)))
            return
        step = max(_WRITE_BYTES // band[0].nbytes, 1)
        parts = np.split(band, range(step, len(band), step))
        self._writes.start(parts, lambda part: list(map(encode, part)), add)
        self._band, self._leaving = self._leaving, band
        if not len(self._band):
            self._band = np.empty_like(band)

    def _is_worth_compressing(self) -> bool:
        if self._band.dtype != np.float32:
            return True
        # True float32 shrinks by 7%, for half of the writer's time; 16-bit values shrink by half.
        # One chunk in 16 or so is tried, to tell which these are.
        if self._bands_encoded % max(16 // len(self._band), 1) == 0:
            sample = self._band[len(self._band) // 2]
            self._compress = len(self._grid.encode(sample)[0]) < _WORTH_COMPRESSING * sample.nbytes
        self._bands_encoded += 1
        return self._compress

    def _encode(self, chunk: np.ndarray) -> Chunk:
        if chunk.dtype == BFLOAT16 and chunk.size >= FEWEST_VALUES:
            return bfloat16_chunk(chunk)
        return self._grid.encode(widened(chunk) if self._grid.dtype == np.float32 else chunk)

    def _each_chunk(self, encode: Callable[[np.ndarray], Chunk]) -> list[Chunk]:
        return in_threads(encode, list(self._band), self._band.nbytes >= _THREADED_BYTES)
