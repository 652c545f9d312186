"""Writing one array: whole, or by appending, which holds one band and one encoded shard."""

from __future__ import annotations

import numpy as np

from lensvllm.store.arrays import StoredArrays
from lensvllm.store.location import Location
from lensvllm.store.schema import Document, fixed_array, with_rows
from lensvllm.store.shards import Bytes, Grid
from lensvllm.store.threads import in_threads

_WORTH_COMPRESSING = 0.85
_THREADED_BYTES = 4 << 20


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
        """Continue an array from its commit. Raises if the file to be extended is damaged."""
        self.path = path
        self._document = stored.manifest.nodes[path]
        self._grid = grid = Grid.of(self._document)
        self._trace_id = stored.manifest.trace_id
        self._written: int = self._document["shape"][0]
        self.rows = self._file_start = self._written - self._written % grid.file_rows
        self._chunks: list[list[Bytes]] = []
        # One chunk after another, so that appending is the only copy before compression.
        self._band = np.empty((grid.band_chunks, *grid.chunk), grid.dtype)
        self._bands_encoded = 0
        self._compress = True
        if self.rows < self._written:
            self.append(stored.location, stored.read(path, (slice(self.rows, self._written),)))

    @property
    def buffered_bytes(self) -> int:
        return max(self.rows - self._written, 0) * self._band.nbytes // self._grid.band_rows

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
            start = self.rows % grid.band_rows
            count = min(values.shape[1], grid.band_rows - start)
            self._band[:, start : start + count] = values[:, :count]
            values = values[:, count:]
            if start + count == grid.band_rows:
                self._chunks += self._encode_full_band()
            self.rows += count
            if self.rows == self._file_start + grid.file_rows:
                self.flush(location, self.rows)
                self._file_start, self._chunks = self.rows, []

    def flush(self, location: Location, rows: int) -> None:
        """See that the first ``rows`` rows are in the store."""
        if rows <= self._written:
            return
        grid, chunks = self._grid, self._chunks
        if filled := self.rows % grid.band_rows:
            self._band[:, filled:] = grid.fill
            chunks = chunks + self._compressed()
        key = grid.key(self.path, self._file_start // grid.file_rows)
        pieces = [piece for chunk in chunks for piece in chunk]
        if grid.sharded:
            lengths = [sum(map(len, chunk)) for chunk in chunks]
            pieces += grid.footer(lengths, self._trace_id, key, rows - self._file_start)
        location.write(key, *pieces)
        self._written = rows

    def _encode_full_band(self) -> list[list[Bytes]]:
        if self._grid.dtype != np.float32:
            return self._compressed()
        # True float32 shrinks by 7%, for half of the writer's time; 16-bit values shrink by half.
        # One chunk in 16 or so is tried, to tell which these are.
        if self._bands_encoded % max(16 // len(self._band), 1) == 0:
            sample = self._band[len(self._band) // 2]
            self._compress = len(self._grid.encode(sample)[0]) < _WORTH_COMPRESSING * sample.nbytes
        self._bands_encoded += 1
        if self._compress:
            return self._compressed()
        # A band that ends its file is written before it is filled again.
        ends_file = len(self._chunks) + len(self._band) == self._grid.file_chunks
        return [self._grid.frame(chunk if ends_file else chunk.copy()) for chunk in self._band]

    def _compressed(self) -> list[list[Bytes]]:
        return in_threads(self._grid.encode, list(self._band), self._band.nbytes >= _THREADED_BYTES)
