"""The bytes of one array file: Blosc chunks with checksums, a stamp and a zarr shard index.

zarr reads these files, and the tests hold it to that. They are made and taken apart here because
zarr's own pipeline takes several times the CPU, and reads what is missing as fill values.
"""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, blosc

from lensvllm.errors import StoreError
from lensvllm.store import blosc_frames as frames
from lensvllm.store.schema import Document

_MAGIC = b"lensvllm"
_STAMP = struct.Struct("<8s16sIQ")
_CHECKSUM = 4
_ABSENT = 2**64 - 1

Bytes = bytes | memoryview


class BadFileError(Exception):
    """A file is not what the commit says. The message completes "the file ..."."""


@dataclass(frozen=True)
class Grid:
    """How an array is cut. A file is a run of bands of rows; a band is one chunk or one a layer."""

    dtype: np.dtype
    fill: Any
    row_shape: tuple[int, ...]
    chunk: tuple[int, ...]
    file_rows: int
    sharded: bool

    @classmethod
    def of(cls, document: Document) -> Grid:
        outer = document["codecs"][0]
        sharded = outer["name"] == "sharding_indexed"
        whole = document["chunk_grid"]["configuration"]["chunk_shape"]
        inner = outer["configuration"] if sharded else {**document, "chunk_shape": whole}
        codecs = [codec["name"] for codec in inner["codecs"]]
        if codecs[1:] != ["blosc", "crc32c"]:
            raise StoreError(
                f"An array of this store is encoded with {codecs}, which lensvllm never writes. "
                "Open it with xarray.open_zarr, or use the store that capture() wrote."
            )
        dtype = np.dtype(object if document["data_type"] == "string" else document["data_type"])
        fill = math.nan if dtype.kind == "f" else document["fill_value"]
        row_shape = tuple(document["shape"][1:])
        return cls(dtype, fill, row_shape, tuple(inner["chunk_shape"]), whole[0], sharded)

    @property
    def band_rows(self) -> int:
        return self.chunk[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def band_chunks(self) -> int:
        return self.row_shape[0] // self.chunk[1] if math.prod(self.row_shape) > 1 else 1

    @property
    def file_chunks(self) -> int:
        return self.file_rows // self.band_rows * self.band_chunks

    @property
    def footer_bytes(self) -> int:
        return _STAMP.size + _CHECKSUM + 16 * self.file_chunks + _CHECKSUM

    def key(self, path: str, number: int) -> str:
        """The name of the array's ``number``-th file."""
        return f"{path}/c.{number}" + ".0" * len(self.row_shape)

    def serialize(self, values: np.ndarray) -> np.ndarray:
        """A chunk as Blosc is given it."""
        is_text = self.dtype.kind == "O"
        return np.frombuffer(VLenUTF8().encode(values), np.uint8) if is_text else values

    def encode(self, values: np.ndarray) -> list[Bytes]:
        """A whole, contiguous chunk, as pieces to be written in turn."""
        shuffle = blosc.NOSHUFFLE if self.dtype.kind == "O" else blosc.SHUFFLE
        frame = _unthreaded(blosc.compress, self.serialize(values), b"lz4", 5, shuffle, 0)
        return [frame, checksum(frame)]

    def frame(self, values: np.ndarray) -> list[Bytes]:
        """Like ``encode``, without compression. One of the pieces is a view of ``values``."""
        # Blosc's own level 0 would not do, since BLOSC_CLEVEL in the environment overrides it.
        size, data = values.nbytes, values.data.cast("B")
        header = frames.header(frames.PLAIN, values.itemsize, size, size, frames.HEADER + size)
        crc = google_crc32c.extend(google_crc32c.value(header), np.frombuffer(data, np.uint8))
        return [header, data, crc.to_bytes(_CHECKSUM, "little")]

    def decode(self, stored: Bytes) -> np.ndarray:
        frame = _checked(stored, "fails its checksum")
        if len(frame) < frames.HEADER:
            raise BadFileError("is cut short")
        is_plain = frame[2] & frames.PLAIN
        data = frame[frames.HEADER :] if is_plain else _unthreaded(blosc.decompress, frame)
        is_text = self.dtype.kind == "O"
        values = VLenUTF8().decode(data) if is_text else np.frombuffer(data, self.dtype)
        if values.size != math.prod(self.chunk):
            raise BadFileError("holds a chunk of another shape")
        return np.asarray(values).reshape(self.chunk)

    def footer(self, trace_id: str, key: str, rows: int, spans: list[list[int]]) -> list[Bytes]:
        """What ends a shard whose chunks hold ``rows`` rows and have these offsets and lengths.

        The stamp lies in bytes that the index does not point to, so zarr never sees it.
        """
        index = np.full((self.file_chunks, 2), _ABSENT, "<u8")
        index[: len(spans)] = spans
        stamp, table = _STAMP.pack(*_identity(trace_id, key), rows), index.tobytes()
        return [stamp, checksum(stamp), table, checksum(table)]

    def read_footer(
        self, tail: Bytes, trace_id: str, key: str, rows: int
    ) -> tuple[np.ndarray, bool]:
        """The (offset, length) of each chunk, and whether a stamp vouches for ``rows`` rows."""
        index_bytes = 16 * self.file_chunks + _CHECKSUM
        if len(tail) < index_bytes:
            raise BadFileError("is cut short")
        table = _checked(tail[-index_bytes:], "is cut short, or its index fails its checksum")
        index = np.frombuffer(table, "<u8").reshape(-1, 2)
        stamp, identity = bytes(tail[:-index_bytes]), _identity(trace_id, key)
        # Either mark is enough, so that one flipped bit cannot pass a stamp off as absent.
        is_stamped = stamp[:8] == identity[0] or stamp[8:24] == identity[1]
        if is_stamped:
            *found, held = _STAMP.unpack(_checked(stamp, "fails its checksum"))
            if tuple(found) != identity:
                raise BadFileError("belongs to another trace, or to another place in this one")
        else:
            held = len(present(index)) // self.band_chunks * self.band_rows
        if held < rows:
            raise BadFileError(f"is an older version, with {held:,} of its {rows:,} rows")
        return index, is_stamped


def present(index: np.ndarray) -> list[list[int]]:
    """The offset and length of each chunk that a shard's index lists."""
    return list(index[index[:, 0] != _ABSENT].tolist())


def _unthreaded(call: Callable[..., bytes], *arguments: Any) -> bytes:
    """Call Blosc without its global lock and threads, which only slow a chunk of 1 MiB down.

    numcodecs has no argument for that. Its default, ``None``, means ``False`` on every thread
    but the main one, so no other thread is affected. A setting of the user's is left alone.
    """
    if blosc.use_threads is not None or threading.current_thread() is not threading.main_thread():
        return call(*arguments)
    try:
        blosc.use_threads = False
        return call(*arguments)
    finally:
        blosc.use_threads = None


def _identity(trace_id: str, key: str) -> tuple[bytes, bytes, int]:
    return _MAGIC, bytes.fromhex(trace_id), google_crc32c.value(key.encode())


def checksum(data: Bytes) -> bytes:
    # The library takes bytes and arrays, but not every release takes a memoryview.
    return int(google_crc32c.value(np.frombuffer(data, np.uint8))).to_bytes(_CHECKSUM, "little")


def _checked(stored: Bytes, problem: str) -> memoryview:
    view = memoryview(stored)
    if checksum(view[:-_CHECKSUM]) != view[-_CHECKSUM:]:
        raise BadFileError(problem)
    return view[:-_CHECKSUM]
