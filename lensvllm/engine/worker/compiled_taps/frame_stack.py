"""Room on Python's stack of frames for a whole step.

CPython keeps frames in chunks of 16 kB, and maps and unmaps a chunk for every call that crosses
the end of one. Taps change the size of the compiled model's frame, which can put that end under
calls that every layer makes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def in_a_large_chunk(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# A frame of 128 kB gets a chunk of 256 kB, and the calls below it have the rest.
in_a_large_chunk.__code__ = in_a_large_chunk.__code__.replace(co_stacksize=2**14)
