"""Appending to one array, through a buffer that holds at most one shard."""

from __future__ import annotations

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.storage import StorePath

from lensvllm.store.location import Location
from lensvllm.store.schema import Document, fixed_array


def open_array(store: Store, path: str, document: Document) -> zarr.Array:
    """An array as the given metadata describes it, whatever its own ``zarr.json`` says."""
    # With every chunk written, a chunk that is absent is known to be lost.
    config = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(document, StorePath(store, path), config))  # type: ignore


def numpy_dtype(document: Document) -> np.dtype:
    return np.dtype(object if document["data_type"] == "string" else document["data_type"])


def file_rows(document: Document) -> int:
    """How many rows one file holds: a shard's, or an unsharded chunk's."""
    return int(document["chunk_grid"]["configuration"]["chunk_shape"][0])


def chunk_shape(document: Document) -> list[int]:
    """The shape of the pieces that are compressed on their own."""
    outer = document["codecs"][0]
    grid = outer if outer["name"] == "sharding_indexed" else document["chunk_grid"]
    return list(grid["configuration"]["chunk_shape"])


def write_fixed(
    location: Location, path: str, dims: tuple[str, ...], values: np.ndarray
) -> Document:
    """Write a whole array and return its metadata."""
    document = fixed_array(dims, values).document(len(values))
    if values.size:
        open_array(location.zarr_store(), path, document)[:] = values
    return document


class Column:
    def __init__(self, path: str, document: Document) -> None:
        self.path = path
        self.rows: int = document["shape"][0]
        self._document = document
        self._written = self.rows
        self._file_rows = file_rows(document)
        self._buffer: np.ndarray | None = None

    @property
    def buffered_bytes(self) -> int:
        return 0 if self._buffer is None else (self.rows - self._written) * self._buffer.strides[0]

    def document(self, rows: int) -> Document:
        return {**self._document, "shape": [rows, *self._document["shape"][1:]]}

    def append(self, store: Store, values: np.ndarray) -> None:
        row_shape = tuple(self._document["shape"][1:])
        if values.shape[1:] != row_shape:
            raise ValueError(f"{self.path} takes rows of shape {row_shape}, not {values.shape[1:]}")
        if self._buffer is None:
            self._buffer = np.empty((self._file_rows, *row_shape), numpy_dtype(self._document))
        while len(values):
            start = self.rows % self._file_rows
            count = min(len(values), self._file_rows - start)
            self._buffer[start : start + count] = values[:count]
            self.rows += count
            values = values[count:]
            if self.rows % self._file_rows == 0:
                self.flush(store, self.rows)

    def flush(self, store: Store, rows: int) -> None:
        """See that the first ``rows`` rows are in the store."""
        if rows > self._written and self._buffer is not None:
            start = self._written % self._file_rows
            array = open_array(store, self.path, self.document(rows))
            array[self._written : rows] = self._buffer[start : start + rows - self._written]
            self._written = rows
