"""Chunks that take further rows while the bytes that are stored stay as they are.

A Blosc frame is a header, a table of where its blocks start, and the blocks, in any order. So a
new frame can enclose the old one: its header, table and new blocks go in front, its checksum goes
behind, and the table points into the old frame for every block that has not changed.
"""

from __future__ import annotations

import math

import google_crc32c
import numpy as np

from lensvllm.store import blosc_frames as frames
from lensvllm.store.shards import BadFileError, Bytes, Grid

_FLAGS = frames.SHUFFLED | frames.UNSPLIT | frames.LZ4
_SMALLEST_BLOCK = 2048


def growing_chunk(grid: Grid, values: np.ndarray) -> list[Bytes]:
    """Like ``Grid.encode``, in small blocks that ``enclose`` can use again."""
    data = _bytes_of(grid, values)
    return _around(b"", np.empty(0, np.int64), data, grid)


def enclose(grid: Grid, values: np.ndarray, old: bytes) -> list[Bytes] | None:
    """What goes before and after the stored chunk ``old`` to make it hold ``values``.

    ``None`` if ``old`` is not from this module, or is damaged.
    """
    data = _bytes_of(grid, values)
    block = _block_bytes(grid, data)
    expected = frames.header(_FLAGS, _itemsize(grid), len(data), block, 0)
    if old[:4] != expected[:4] or old[8:12] != expected[8:12]:
        return None
    try:
        before = _bytes_of(grid, grid.decode(old))
    except BadFileError:
        return None
    count = min(len(before), len(data)) // block
    same = (_blocks(before, block)[:count] == _blocks(data, block)[:count]).all(1)
    starts = np.frombuffer(old, "<i4", count, frames.HEADER).astype(np.int64)
    return _around(old, np.where(same, starts, -1), data, grid)


def _around(old: bytes, kept: np.ndarray, data: np.ndarray, grid: Grid) -> list[Bytes]:
    """``kept`` gives the first blocks' starts in ``old``, or -1 for one that has changed."""
    block, itemsize = _block_bytes(grid, data), _itemsize(grid)
    whole, count = _blocks(data, block), -(-len(data) // block)
    kept = np.append(kept, np.full(count - len(kept), -1))
    # A block that repeats the one before it, as those of fill values do, is stored once.
    repeats = np.zeros(count, bool)
    repeats[1 : len(whole)] = (whole[1:] == whole[:-1]).all(1)
    new = np.flatnonzero((kept < 0) & ~repeats)
    blocks = [_compressed(data[n * block : (n + 1) * block], itemsize) for n in new.tolist()]
    ends = np.cumsum([frames.HEADER + 4 * count, *map(len, blocks)])
    starts = kept + ends[-1]
    starts[new] = ends[:-1]
    starts = starts[np.maximum.accumulate(np.where(repeats, 0, np.arange(count)))]
    header = frames.header(_FLAGS, itemsize, len(data), block, int(ends[-1]) + len(old))
    front = b"".join([header, starts.astype("<i4").tobytes(), *blocks])
    return [front, google_crc32c.extend(google_crc32c.value(front), old).to_bytes(4, "little")]


def _compressed(block: np.ndarray, itemsize: int) -> bytes:
    return frames.stream(block.reshape(-1, itemsize).T.tobytes())


def _bytes_of(grid: Grid, values: np.ndarray) -> np.ndarray:
    return grid.serialize(values).reshape(-1).view(np.uint8)


def _blocks(data: np.ndarray, block: int) -> np.ndarray:
    return data[: len(data) // block * block].reshape(-1, block)


def _block_bytes(grid: Grid, data: np.ndarray) -> int:
    """Whole rows, so that a wide row is never written twice."""
    row = math.prod(grid.chunk[1:]) * _itemsize(grid)
    return min(-(-_SMALLEST_BLOCK // row) * row, len(data))


def _itemsize(grid: Grid) -> int:
    return 1 if grid.dtype.kind == "O" else grid.dtype.itemsize
