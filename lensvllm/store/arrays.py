"""Reading one commit's arrays, so that a lost chunk or a replaced store is an error."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lensvllm.errors import DamagedStoreError
from lensvllm.store.location import KEY, LocalFile, Location, RemoteFile
from lensvllm.store.manifest import Manifest
from lensvllm.store.schema import SHARD_BYTES, Document, rows_within
from lensvllm.store.shards import BadFileError, Grid
from lensvllm.store.threads import in_threads

_RETRY_SECONDS = (0.02, 0.2)
_MOST_FAULTS = 10
_THREADED_BYTES = 48 << 20
_PART_ROWS = 1 << 19

Key = tuple[Any, ...]
"""For each leading dimension an int, a slice or an array of indexes, applied independently."""


@dataclass(frozen=True)
class StoredArrays:
    location: Location
    manifest: Manifest

    def __dask_tokenize__(self) -> tuple[str, str]:
        return str(self.location), self.manifest.trace_id

    @property
    def locations(self) -> list[Location]:
        """Every store that is read."""
        return [self.location]

    @property
    def place(self) -> str:
        """Where the rows lie, for people to read."""
        first, *others = self.locations
        return f"{first} and {len(others):,} more" if others else str(first)

    @cached_property
    def columns(self) -> dict[str, Document]:
        """See ``Manifest.columns``. Values that the store lacks read as the column's fill value."""
        return self.manifest.columns()

    def document(self, path: str) -> Document:
        """The metadata of an array as it is read."""
        return self.columns.get(path) or self.manifest.nodes[path]

    def load(self, path: str) -> np.ndarray:
        return self.read(path, (slice(None),))

    def read(self, path: str, key: Key) -> np.ndarray:
        """Only the chunks that hold the wanted values are read, one at a time."""
        document = self.document(path)
        key = (*key, *[slice(None)] * (len(document["shape"]) - len(key)))
        length, *sizes = document["shape"]
        others = list(map(_indexes, key[1:], sizes))
        rows: range | np.ndarray
        if isinstance(key[0], slice) and (key[0].step or 1) > 0:
            rows, order = range(length)[key[0]], None
        else:
            rows, order = _ascending(_indexes(key[0], length))
        grid = Grid.of(document)
        values = np.empty((len(rows), *map(len, others)), grid.dtype)
        if path in self.columns:
            values.fill(grid.fill)
        # In parts, since the numbers of all rows would take more memory than a column does.
        for start in range(0, len(rows) if values.size else 0, _PART_ROWS):
            part = slice(start, start + _PART_ROWS)
            self.read_into(path, _array(rows[part]), others, values[part])
        if order is not None:
            values = values[order]
        dropped = [axis for axis, part in enumerate(key) if isinstance(part, int | np.integer)]
        return values.squeeze(tuple(dropped))

    def read_into(
        self, path: str, rows: np.ndarray, others: list[np.ndarray], values: np.ndarray
    ) -> None:
        """``rows`` ascend without repeats; ``others`` index the remaining dimensions.

        Where the store lacks a column, or the end of one, ``values`` is left as it is.
        """
        if path not in self.manifest.nodes:
            return
        rows = rows[: rows.searchsorted(self.manifest.length(path))]
        grid = Grid.of(self.manifest.nodes[path])

        def read_run(run: slice) -> bool:
            try:
                return self._read_file(path, grid, rows[run], others, values[run])
            except BadFileError as error:
                self._require_same_trace()
                name = grid.key(path, rows[run.start] // grid.file_rows)
                raise DamagedStoreError(
                    f"Cannot read {path} in {self.location}: the file {name} {error}. "
                    "trace.verify() lists the damaged files; restore them from a copy, or "
                    "capture again."
                ) from error

        runs = list(_runs(rows, _piece_rows(grid, values[:1].nbytes)))
        busy, waiting = values.nbytes >= _THREADED_BYTES, not self.location.folder
        if not all(in_threads(read_run, runs, busy, waiting)):
            self._require_same_trace()

    def band_starts(self, path: str) -> np.ndarray:
        """The first row of each run of rows that is read as a whole."""
        document = self.manifest.nodes[path]
        return np.arange(0, document["shape"][0], Grid.of(document).band_rows)

    def verify(self) -> None:
        """Read every chunk, and name each file that is damaged."""
        self._require_same_trace()
        faults = []
        for path, document in self.manifest.arrays().items():
            grid = Grid.of(document)
            for start in range(0, document["shape"][0], grid.file_rows):
                try:
                    step = _piece_rows(grid, grid.row_bytes)
                    for first in range(start, start + grid.file_rows, step):
                        self.read(path, (slice(first, first + step),))
                except DamagedStoreError as error:
                    if error.__cause__ is None:
                        raise
                    if not self._was_relabelled(path):
                        name = grid.key(path, start // grid.file_rows)
                        faults.append(f"{name} {error.__cause__}")
                if len(faults) == _MOST_FAULTS:
                    raise self._damaged_files([*faults, "and maybe more"])
        if faults:
            raise self._damaged_files(faults)

    def _was_relabelled(self, path: str) -> bool:
        return path.startswith("labels/") and path not in Manifest.read(self.location).nodes

    def _read_file(self, *arguments: Any) -> bool:
        # Behind fsspec, a writer can replace a shard between our reads of its index and chunks.
        for pause in () if self.location.folder else _RETRY_SECONDS:
            try:
                return self._copy_chunks(*arguments)
            except BadFileError:
                time.sleep(pause)
        return self._copy_chunks(*arguments)

    def _copy_chunks(
        self, path: str, grid: Grid, rows: np.ndarray, others: list[np.ndarray], values: np.ndarray
    ) -> bool:
        """Fill ``values`` from one file. Returns whether the file proved to be this trace's."""
        number = int(rows[0]) // grid.file_rows
        key, start = grid.key(path, number), number * grid.file_rows
        wanted: deque[tuple[int, np.ndarray, list[np.ndarray]]] = deque()
        for run in _runs(rows, grid.band_rows):
            band = (int(rows[run.start]) - start) // grid.band_rows
            within = rows[run] - (start + band * grid.band_rows)
            if grid.band_chunks == 1:
                wanted.append((band, values[run], [within, *others]))
                continue
            for place, layer in enumerate(others[0].tolist()):
                picks = [within, np.zeros(1, int), *others[1:]]
                wanted.append((band * grid.band_chunks + layer, values[run, place, None], picks))
        committed = min(self.manifest.length(path) - start, grid.file_rows)

        def copy(file: LocalFile | RemoteFile) -> bool:
            if not grid.sharded:
                wanted[0][1][...] = take(grid.decode(file.whole()), wanted[0][2])
                return False
            tail = file.tail(grid.footer_bytes)
            index, is_stamped = grid.read_footer(tail, self.manifest.trace_id, key, committed)
            for data in file.spans(index[[chunk for chunk, _, _ in wanted]].tolist()):
                _, target, picks = wanted[0]
                target[...] = take(grid.decode(data), picks)
                wanted.popleft()
            return is_stamped

        try:
            while True:
                with self.location.open(key) as file:
                    try:
                        return copy(file)
                    except BadFileError:
                        # A commit cuts off a shard's old end. Its rows lie elsewhere in the file.
                        if not file.has_changed():
                            raise
        except FileNotFoundError:
            raise BadFileError("is missing") from None

    def _require_same_trace(self) -> None:
        root = self.location.read(KEY)
        if root is None or self.manifest.trace_id.encode() not in root:
            raise DamagedStoreError(
                f"The trace at {self.location} was {'removed' if root is None else 'replaced'} "
                "after this object was made from it. Use the new capture's trace, or call "
                "open_trace() again."
            ) from None

    def _damaged_files(self, faults: list[str]) -> DamagedStoreError:
        return DamagedStoreError(
            f"{self.location} is damaged:\n  " + "\n  ".join(faults) + "\n"
            "Restore these files from a copy, or capture again."
        )


def _indexes(part: Any, size: int) -> np.ndarray:
    if isinstance(part, slice):
        return np.arange(*part.indices(size))
    indexes = np.atleast_1d(np.asarray(part, np.int64))
    if len(indexes) and not -size <= indexes.min() <= indexes.max() < size:
        raise IndexError(f"An index is out of range for a dimension of {size:,}.")
    return np.where(indexes < 0, indexes + size, indexes)


def _array(rows: range | np.ndarray) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def _ascending(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The distinct rows in order, and where each given one went if any moved."""
    if (rows[1:] > rows[:-1]).all():
        return rows, None
    return np.unique(rows, return_inverse=True)


def _piece_rows(grid: Grid, row_bytes: int) -> int:
    """How many rows of a file one thread reads at a time, if each gives ``row_bytes``."""
    if grid.file_rows * row_bytes <= SHARD_BYTES:
        return grid.file_rows
    return math.lcm(math.gcd(rows_within(SHARD_BYTES, row_bytes), grid.file_rows), grid.band_rows)


def _runs(rows: np.ndarray, length: int) -> Iterator[slice]:
    """The parts of ascending ``rows`` that fall between two multiples of ``length``."""
    start = 0
    while start < len(rows):
        stop = int(rows.searchsorted((rows[start] // length + 1) * length))
        yield slice(start, stop)
        start = stop


def take(chunk: np.ndarray, picks: list[np.ndarray]) -> np.ndarray:
    for axis, pick in enumerate(picks):
        first, last = int(pick[0]), int(pick[-1])
        if last - first + 1 == len(pick) and (not axis or (pick[1:] > pick[:-1]).all()):
            chunk = chunk[(*[slice(None)] * axis, slice(first, last + 1))]
        else:
            chunk = chunk.take(pick, axis)
    return chunk
