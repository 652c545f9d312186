"""Which positions of a request an intervention's ``positions=`` names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.arguments import integer_slice, integers
from lensvllm.plan.tokens import TOKENS, UNBOUNDED, candidate_positions

Positions = str | int | slice | Iterable[int] | None
Checked = str | slice | list[int]

_WORDS = tuple(word for word in TOKENS if word != "last")


def check_positions(positions: Any, argument: str) -> Checked:
    if positions is None:
        return "all"
    if isinstance(positions, str):
        if positions not in _WORDS:
            hint = " Which row is the last is not known in time." if positions == "last" else ""
            raise UsageError(
                f"{argument}={positions!r} names no rows.{hint}{did_you_mean(positions, _WORDS)} "
                f"Give numbers, a slice, or one of {', '.join(map(repr, _WORDS))}."
            )
        return positions
    if not isinstance(positions, slice):
        return [_bounded(position) for position in integers(positions, argument)]
    span = integer_slice(positions, argument)
    ends = (span.start, span.stop, span.step)
    start, stop, step = (None if end is None else _bounded(end) for end in ends)
    if step is not None and step < 1:
        raise UsageError(f"{argument}={positions!r} must have a positive step.")
    return slice(start, stop, step)


def _bounded(number: int) -> int:
    """Numbers go to the workers in 64 bits."""
    return min(max(number, -UNBOUNDED), UNBOUNDED)


def position_runs(positions: Checked, prompt_length: int) -> list[range]:
    """In the order named. Negatives count from the end of the prompt, and may lie before 0.

    >>> position_runs([-1, 0], 5), position_runs(slice(-2, None), 5)
    ([range(4, 5), range(0, 1)], [range(3, 5)])
    """
    if isinstance(positions, str):
        return [candidate_positions(positions, prompt_length)]
    if isinstance(positions, list):
        places = (place + prompt_length if place < 0 else place for place in positions)
        return [range(place, place + 1) for place in places]
    start, stop = positions.start or 0, positions.stop
    if stop is None:
        stop = prompt_length if start < 0 else UNBOUNDED
    start, stop = (max(end + prompt_length, 0) if end < 0 else end for end in (start, stop))
    return [range(start, stop, positions.step or 1)]


def is_open(runs: list[range]) -> bool:
    """Whether they go on for as long as the request does."""
    return len(runs) == 1 and runs[0].stop == UNBOUNDED
