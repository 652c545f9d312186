"""Lining up two traces: which requests belong together, and which of their rows."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from lensvllm.analysis.arguments import is_integer, plain
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import MOST_ITEMS, is_several, items, short
from lensvllm.plan.tokens import candidate_positions, shared_start
from lensvllm.store.snapshot import Snapshot


@dataclass(frozen=True)
class Matching:
    table: pd.DataFrame
    """A line a pair: ``request``, ``request_b``, and the first ``position`` at which the two have
    other tokens, with those as ``token_id`` and ``token_id_b``; -1 if there is none."""
    bounds: np.ndarray
    """The compared rows of line ``i`` are those from ``bounds[i]`` to ``bounds[i + 1]``."""
    runs: np.ndarray
    """(3, run), for runs of rows that follow each other in both traces: the first compared row,
    and its place along ``token`` in either trace."""

    @property
    def size(self) -> int:
        return int(self.bounds[-1])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.bounds)

    def pair_of(self, rows: Any) -> np.ndarray:
        """Each compared row's line of ``table``."""
        return np.asarray(self.bounds.searchsorted(rows, "right") - 1)

    def places(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """Where some compared rows lie in either trace."""
        rows = range(self.size)[rows] if isinstance(rows, slice) else rows
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop, rows.step)
        rows = np.asarray(rows, np.int64)
        first, own, other = self.runs[:, self.runs[0].searchsorted(rows, "right") - 1]
        return own + (rows - first), other + (rows - first)


def match_rows(a: Snapshot, b: Snapshot, pairs: Any) -> Matching:
    """The rows that both traces hold, for as long as a pair's tokens agree."""
    _require_same_pooling(a, b)
    numbers = _same_numbers(a, b) if pairs is None else _given_pairs(a, b, pairs)
    positions = [one.rows["position"].to_numpy() for one in (a, b)]
    lines, bounds = np.empty((len(numbers), 5), np.int64), np.zeros(len(numbers) + 1, np.int64)
    runs, used = array("q"), set()
    for line, (own, other) in enumerate(numbers):
        ids, ids_b = a.token_ids(own), b.token_ids(other)
        agreed = shared_start(ids, ids_b)
        is_changed = agreed < min(len(ids), len(ids_b))
        change = (agreed, ids[agreed], ids_b[agreed]) if is_changed else (-1, -1, -1)
        lines[line] = own, other, *change
        used.update(ids[:agreed].tolist())
        span, span_b = a.row_span(own), b.row_span(other)
        held = positions[0][span], positions[1][span_b]
        common, at, at_b = np.intersect1d(*held, assume_unique=True, return_indices=True)
        kept = (common < agreed) & (_pooled_from(a, own) == _pooled_from(b, other))
        at, at_b = span.start + at[kept], span_b.start + at_b[kept]
        bounds[line + 1] = bounds[line] + len(at)
        for row in _run_starts(at, at_b):
            runs.extend((bounds[line] + row, at[row], at_b[row]))
    ids_in_use = sorted(used)
    if problem := tokenizer_mismatch(a.vocabulary, b.vocabulary, ids_in_use):
        raise UsageError(
            f"These traces have different tokenizers: {problem}. Only models that share a "
            "tokenizer can be compared token by token."
        )
    columns = ["request", "request_b", "position", "token_id", "token_id_b"]
    table = pd.DataFrame(lines, columns=columns)
    if not bounds[-1]:
        raise _no_common_row(a, b, table)
    return Matching(table, bounds, np.reshape(runs, (-1, 3)).T.copy())


def _run_starts(at: np.ndarray, at_b: np.ndarray) -> np.ndarray:
    """Where either sequence of places does not go on by one.

    >>> _run_starts(np.array([0, 1, 2, 4, 5]), np.array([3, 5, 6, 7, 8])).tolist()
    [0, 1, 3]
    """
    starts = np.ones(len(at), bool)
    starts[1:] = (at[1:] != at[:-1] + 1) | (at_b[1:] != at_b[:-1] + 1)
    return np.flatnonzero(starts)


def tokenizer_mismatch(own: Any, other: Any, ids: list[int]) -> str | None:
    """The first of these ids that two vocabularies spell differently, in words."""
    for token, *pieces in zip(ids, own.pieces(ids), other.pieces(ids), strict=True):
        # An engine without a tokenizer spells a token as its id, and padding has no spelling.
        if pieces[0] != pieces[1] and {b"<%d>" % token, b""}.isdisjoint(pieces):
            first, second = (one.texts([token])[0] for one in (own, other))
            return f"token {token} is {first!r} in one and {second!r} in the other"
    return None


def _require_same_pooling(a: Snapshot, b: Snapshot) -> None:
    if a.layout.pooled != b.layout.pooled:
        raise UsageError(
            f"Trace {'a' if a.layout.pooled else 'b'} holds one mean a request, and the other a "
            "row for each token. Capture both with pool='mean', or both without."
        )
    if a.layout.pooled and a.layout.tokens != b.layout.tokens:
        raise UsageError(
            f"These traces hold means of different rows: tokens={a.layout.tokens!r} and "
            f"tokens={b.layout.tokens!r}. Capture both with the same tokens=."
        )


def _pooled_from(snapshot: Snapshot, request: int) -> int:
    """Where a request's mean begins. The row's own position tells where it ends."""
    if not snapshot.layout.pooled:
        return 0
    prompt_length = int(snapshot.requests.at[request, "prompt_tokens"])
    return candidate_positions(snapshot.layout.tokens, prompt_length).start


def _same_numbers(a: Snapshot, b: Snapshot) -> list[tuple[int, int]]:
    if common := a.requests.index.intersection(b.requests.index).tolist():
        return [(number, number) for number in sorted(common)]
    raise UsageError(
        f"These traces share no request number: a has {_listed(a)}, and b has {_listed(b)}. Say "
        "which belong together, as in pairs=zip(a.requests.index, b.requests.index)."
    )


def _given_pairs(a: Snapshot, b: Snapshot, pairs: Any) -> list[tuple[int, int]]:
    form = "Give (request of a, request of b) for each, as in pairs=[(0, 0), (0, 1)]."
    pairs = list(pairs.items()) if isinstance(pairs, Mapping) else pairs
    most = max(MOST_ITEMS, len(a.requests) + len(b.requests))
    numbers = []
    for pair in items(pairs, "pairs", "a list of pairs, as in [(0, 0), (0, 1)]", most=most):
        is_ordered = is_several(pair) and not isinstance(pair, Set)
        both = [plain(number) for number in islice(pair, 3)] if is_ordered else []
        if len(both) != 2 or not all(map(is_integer, both)):
            raise WrongTypeError(f"pairs holds {short(pair)}, which is no pair. {form}")
        for name, snapshot, number in zip("ab", (a, b), both, strict=True):
            if number not in snapshot.requests.index:
                raise UsageError(
                    f"pairs names request {short(number)} of trace {name}, which has "
                    f"{_listed(snapshot)}. {form}"
                )
        numbers.append((both[0], both[1]))
    if not numbers:
        raise UsageError(f"pairs is empty. {form}")
    return list(dict.fromkeys(numbers))


def _listed(snapshot: Snapshot) -> str:
    numbers = snapshot.requests.index.tolist()
    if len(numbers) > 6:
        return f"{len(numbers):,} requests from {numbers[0]} to {numbers[-1]}"
    return f"requests {numbers}" if numbers else "no request"


def _no_common_row(a: Snapshot, b: Snapshot, table: pd.DataFrame) -> UsageError:
    if (table["position"] == 0).all():
        return UsageError(
            "These traces cannot be compared: every pair of requests differs from its first "
            "token on. Run the same prompts with the same tokenizer, match them with pairs=, or "
            "run one trace's tokens through the other model with lensvllm.replay."
        )
    return UsageError(
        "These traces have no row in common before their tokens differ: a was captured with "
        f"tokens={a.layout.tokens!r} and has {a.rows.sizes['token']:,} rows, b with "
        f"tokens={b.layout.tokens!r} and has {b.rows.sizes['token']:,}. Keep the same positions "
        "in both, or give both the same tokens with lensvllm.replay."
    )
