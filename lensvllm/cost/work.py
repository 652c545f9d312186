"""What passes through a model in some steps, counted in rows and positions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

NO_WINDOW = 1 << 62


@dataclass(frozen=True)
class Work:
    """Each field is a number, or an array with one for each step. See ``trace.steps``."""

    tokens: Any
    sampled: Any
    context: Any
    attended: Any
    window_context: Any
    window_attended: Any
    passes: Any
    """How many steps there are: each reads the weights again."""
    is_decode: Any
    requests: Any
    """Summed over the steps: each reads and writes its recurrent states."""


def attention_work(start: Any, count: Any, window: int | None) -> dict[str, Any]:
    """The positions read, and the (row, position) pairs, for ``count`` rows from ``start`` on.

    >>> {name: int(n) for name, n in attention_work(2, 3, window=2).items()}
    {'context': 5, 'attended': 12, 'window_context': 4, 'window_attended': 6}
    """
    stop, window = start + count, window or NO_WINDOW
    return {
        "context": stop,
        "attended": _attended(stop, NO_WINDOW) - _attended(start, NO_WINDOW),
        "window_context": np.minimum(stop, count + window - 1),
        "window_attended": _attended(stop, window) - _attended(start, window),
    }


def prefill(batch: int, input_len: int, output_len: int, window: int | None) -> Work:
    """One step with every prompt."""
    one = attention_work(0.0, float(input_len), window)
    return Work(
        tokens=batch * input_len,
        sampled=batch * min(output_len, 1),
        passes=1,
        is_decode=False,
        requests=batch,
        **{name: batch * value for name, value in one.items()},
    )


def decode(batch: int, input_len: int, output_len: int, window: int | None) -> Work:
    """A step for each output token but the last, which is never fed back."""
    steps = max(output_len - 1, 0)
    one = attention_work(float(input_len), float(steps), window)
    # A step has one row of each request, which reads every position that it attends to.
    whole, windowed = batch * one["attended"], batch * one["window_attended"]
    rows = batch * steps
    return Work(rows, rows, whole, whole, windowed, windowed, steps, True, rows)


def _attended(rows: Any, window: int) -> Any:
    """How many positions the first so many rows of a request attend to, in all."""
    growing = np.minimum(rows, window)
    return growing * (growing + 1) // 2 + (rows - growing) * growing
