"""A float32 chunk made straight from bfloat16 values, in a fraction of Blosc's time.

Blosc shuffles a block into four planes, one for each byte of a value, and stores each as its length
and its bytes, compressed or not. Here the first two planes are zeros, and are compressed once for
all chunks. The other two are the bytes of the bfloat16 values, which lz4 seldom shrinks.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from lensvllm.store import blosc_frames as frames
from lensvllm.store.shards import Bytes, checksum

FEWEST_VALUES = 128
"""Blosc does not read a smaller block as planes."""
_SAMPLE_BYTES = 8 << 10
_WORTH_COMPRESSING = 0.7
"""For the plane of exponents, which is half of the bytes."""


def bfloat16_chunk(values: np.ndarray) -> list[Bytes]:
    """Like ``Grid.encode`` of their float32, for at least ``FEWEST_VALUES``."""
    bits, count = values.view(np.uint16).reshape(-1), values.size
    front, length = _front(count), frames.LENGTH.pack(count)
    frame = np.empty(len(front) + 2 * (len(length) + count), np.uint8)
    frame[: len(front)] = np.frombuffer(front, np.uint8)
    streams = frame[len(front) :].reshape(2, -1)
    streams[:, : len(length)] = np.frombuffer(length, np.uint8)
    low, high = streams[:, len(length) :]
    np.copyto(low, bits, "unsafe")
    np.right_shift(bits, 8, out=high, casting="unsafe")
    sample = high[max(count - _SAMPLE_BYTES, 0) // 2 :][:_SAMPLE_BYTES]
    if len(frames.stream(sample.data)) < _WORTH_COMPRESSING * len(sample):
        packed = bytearray().join([front, frames.stream(low.data), frames.stream(high.data)])
        frame = np.frombuffer(packed, np.uint8)
    header = frames.header(frames.SHUFFLED | frames.LZ4, 4, 4 * count, 4 * count, len(frame))
    frame[: frames.HEADER] = np.frombuffer(header, np.uint8)
    return [frame.data, checksum(frame.data)]


@lru_cache(64)
def _front(count: int) -> bytes:
    """Room for the header, the start of the only block, and its two planes of zeros."""
    start = frames.LENGTH.pack(frames.HEADER + frames.LENGTH.size)
    return bytes(frames.HEADER) + start + 2 * frames.stream(bytes(count))
