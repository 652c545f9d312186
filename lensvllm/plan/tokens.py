"""Which rows of a request each value of ``tokens=`` keeps."""

from __future__ import annotations

from typing import Any

import numpy as np

from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.arguments import short

BUT_FIRST = {"all": "all_but_first", "prompt": "prompt_but_first"}
"""The selections that hold position 0, and the same without it."""
TOKENS = ("all", "prompt", "generated", "sampling", "last_prompt", "last", *BUT_FIRST.values())
UNBOUNDED = 1 << 62


def check_tokens(tokens: object) -> None:
    if not isinstance(tokens, str) or tokens not in TOKENS:
        raise UsageError(
            f"tokens={short(tokens)} is not a selection of rows.{did_you_mean(tokens, TOKENS)} "
            f"Choose one of {', '.join(map(repr, TOKENS))}."
        )


def candidate_positions(tokens: str, prompt_length: int) -> range:
    """The positions that may be kept, as far as is known before the request has finished."""
    last_prompt = prompt_length - 1
    return {
        "all": range(UNBOUNDED),
        "prompt": range(prompt_length),
        "all_but_first": range(1, UNBOUNDED),
        "prompt_but_first": range(1, prompt_length),
        "generated": range(prompt_length, UNBOUNDED),
        "sampling": range(last_prompt, UNBOUNDED),
        "last_prompt": range(last_prompt, prompt_length),
        "last": range(last_prompt, UNBOUNDED),
    }[tokens]


def kept_positions(tokens: str, prompt_length: int, output_length: int) -> range:
    """The positions kept of a finished request.

    >>> list(kept_positions("sampling", prompt_length=4, output_length=3))
    [3, 4, 5]
    """
    rows = prompt_length + max(output_length - 1, 0)
    if tokens == "last":
        return range(rows - 1, rows)
    if tokens == "sampling" and output_length == 0:
        return range(0)
    candidates = candidate_positions(tokens, prompt_length)
    return range(candidates.start, min(candidates.stop, rows))


def shared_start(ids: Any, ids_b: Any) -> int:
    """For how many tokens two sequences agree.

    >>> shared_start([5, 6, 7], [5, 6, 9, 1]), shared_start([5], [5, 6])
    (2, 1)
    """
    length = min(len(ids), len(ids_b))
    differs = np.flatnonzero(np.asarray(ids[:length]) != np.asarray(ids_b[:length]))
    return int(differs[0]) if len(differs) else length
