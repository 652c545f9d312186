"""Which positions of a request an intervention's ``positions=`` names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lensvllm.errors import UsageError, WrongTypeError, did_you_mean, warn
from lensvllm.plan.arguments import integer, integer_slice, integers, short
from lensvllm.plan.media import MODALITIES
from lensvllm.plan.message_parts import PARTS
from lensvllm.plan.tokens import TOKENS, UNBOUNDED, candidate_positions

Positions = str | int | slice | Iterable[int] | None
PositionsByRequest = Positions | Mapping[int, Positions]
Checked = str | slice | list[int]
CheckedByRequest = Checked | dict[int, Checked]

_WORDS = tuple(word for word in TOKENS if word != "last")
ROLES = ("system", "user", "assistant", "tool")
KINDS = (*MODALITIES, *ROLES)
"""The words for rows that a prompt's length does not locate."""
_TOO_LATE = {"last": " Which row is the last is not known in time."} | dict.fromkeys(
    PARTS, " A generated token's part is known only once its message has ended."
)


def check_by_request(positions: Any, argument: str, ordered: bool = False) -> CheckedByRequest:
    """The positions of every request, or a dict of each one's own.

    >>> check_by_request({0: 3, 1: slice(2)}, "positions")
    {0: [3], 1: slice(None, 2, None)}
    """
    if getattr(positions, "dims", None) == ("request",):
        positions = positions.to_series()
    if hasattr(positions, "iloc") and positions.ndim == 1:
        if positions.index.name == "request":
            if not positions.index.is_unique:
                positions = positions.groupby(level=0, sort=False).agg(list)
            positions = positions.to_dict()
        elif len(positions) > 1:
            warn(
                f"{argument} is a Series, and all its values apply to every request. Say so with "
                ".tolist(), or give each request its own, by the index, with .to_dict()."
            )
    if not isinstance(positions, Mapping):
        return check_positions(positions, argument, ordered, KINDS)
    if not positions:
        raise UsageError(f"{argument} is empty. Name at least one request, or leave it out.")
    by_request = {}
    for key, own in positions.items():
        request = integer(key, f"A request in {argument}", 0)
        if own is None:
            raise WrongTypeError(
                f"{argument}[{request}] is None. Give 'all', or leave that request out."
            )
        by_request[request] = check_positions(own, f"{argument}[{request}]", ordered, KINDS)
    return by_request


def check_positions(
    positions: Any, argument: str, ordered: bool = False, kinds: tuple[str, ...] = ()
) -> Checked:
    """``ordered`` refuses a set, for positions that are paired with others."""
    if positions is None:
        return "all"
    if isinstance(positions, str):
        if positions not in (words := _WORDS + kinds):
            hint = _TOO_LATE.get(positions, "")
            raise UsageError(
                f"{argument}={short(positions)} names no rows.{hint}"
                f"{did_you_mean(positions, words)} Give numbers, a slice, or one of "
                f"{', '.join(map(repr, words))}."
            )
        return positions
    if not isinstance(positions, slice):
        return [_bounded(position) for position in integers(positions, argument, ordered=ordered)]
    span = integer_slice(positions, argument)
    ends = (span.start, span.stop, span.step)
    start, stop, step = (None if end is None else _bounded(end) for end in ends)
    if step is not None and step < 1:
        raise UsageError(f"{argument}={short(positions)} must have a positive step.")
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


def runs_where(is_meant: np.ndarray) -> list[range]:
    """From a truth value for each token of a prompt, and a last one for all that are generated.

    >>> runs_where(np.array([False, True, True, False, False]))
    [range(1, 3)]
    """
    edges = np.flatnonzero(np.diff(is_meant, prepend=False, append=False)).tolist()
    edges = [UNBOUNDED if edge == len(is_meant) else edge for edge in edges]
    # An empty run lets the block report that the request had none of the positions.
    return list(map(range, edges[::2], edges[1::2])) or [range(0)]


def is_open(runs: list[range]) -> bool:
    """Whether they go on for as long as the request does."""
    return len(runs) == 1 and runs[0].stop == UNBOUNDED
