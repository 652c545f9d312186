"""16-bit values as numpy holds them on their way to a store, and their exact float32."""

from __future__ import annotations

import numpy as np

BFLOAT16 = np.dtype("V2")
"""numpy has no such type. Unlike integers, these two bytes cannot be computed with by mistake."""
HALF_FLOATS = (BFLOAT16, np.dtype(np.float16))


def widened(values: np.ndarray) -> np.ndarray:
    """16-bit floats as float32, and anything else as it is."""
    if values.dtype == BFLOAT16:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32) if values.dtype == np.float16 else values
