"""The parts of a Blosc frame, for chunks that are put together without the library.

A frame is a header, a table of where its blocks start, and the blocks, in any order. A block is one
stream for each byte of a value, or with ``UNSPLIT`` a single one.
"""

from __future__ import annotations

import struct

from numcodecs import lz4

HEADER = 16
LENGTH = struct.Struct("<i")
SHUFFLED, PLAIN, UNSPLIT, LZ4 = 0x01, 0x02, 0x10, 0x20
_VERSION, _CODEC_VERSION = 2, 1
_LZ4_HEADER = 4


def header(flags: int, itemsize: int, size: int, block: int, stored: int) -> bytes:
    """For ``size`` bytes of values, cut into blocks, in a frame of ``stored`` bytes."""
    return struct.pack("<4B3I", _VERSION, _CODEC_VERSION, flags, itemsize, size, block, stored)


def stream(data: bytes | memoryview) -> bytes:
    """Blosc takes a stream that is as long as its values to be stored without compression."""
    packed = lz4.compress(data)[_LZ4_HEADER:]
    kept = packed if len(packed) < len(data) else data
    return LENGTH.pack(len(kept)) + kept
