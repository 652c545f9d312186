"""Finding text in a trace, across the boundaries of its tokens."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.analysis.arguments import require_tokens
from lensvllm.analysis.rows.select import select
from lensvllm.analysis.rows.text import character_spans
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import plain, short, valid_text
from lensvllm.store.snapshot import Snapshot

MOST_CHARACTERS = 10_000


@dataclass(frozen=True)
class RequestText:
    """A request's prompt and output, as its tokens spell them."""

    text: str
    first_row: int
    starts: np.ndarray
    stops: np.ndarray
    """Like ``starts``: the characters of each of its selected rows."""


def request_texts(snapshot: Snapshot) -> Iterator[RequestText]:
    positions = snapshot.rows["position"].to_numpy()
    for request in snapshot.requests_with_rows:
        span = snapshot.row_span(request)
        text, *ends = character_spans(snapshot.vocabulary, snapshot.token_ids(request))
        yield RequestText(text, span.start, *(e[positions[span]].astype(np.int32) for e in ends))


def as_pattern(given: Any, argument: str) -> re.Pattern[str]:
    """A text is found in either case, and with its accents composed or not."""
    if isinstance(given := plain(given), re.Pattern) and isinstance(given.pattern, str):
        return given
    if not isinstance(given, str):
        raise WrongTypeError(f"{argument}={short(given)} must be a text, or re.compile(text).")
    if not 0 < len(valid_text(given, argument)) <= MOST_CHARACTERS:
        raise UsageError(f"{argument} must have 1 to {MOST_CHARACTERS:,} characters.")
    forms = {given, unicodedata.normalize("NFC", given), unicodedata.normalize("NFD", given)}
    return re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))), re.I)


def matches(texts: Iterable[RequestText], pattern: re.Pattern[str]) -> np.ndarray:
    """(match, 2): the start and stop of the rows under each match that has any."""
    found = [np.empty((0, 2), np.int64)]
    for one in texts:
        if spans := [match.span() for match in pattern.finditer(one.text) if match[0]]:
            starts, stops = np.transpose(spans)
            rows = [one.stops.searchsorted(starts, "right"), one.starts.searchsorted(stops)]
            found.append(one.first_row + np.transpose(rows)[rows[1] > rows[0]])
    return np.concatenate(found)


def rows_under(runs: np.ndarray, size: int) -> np.ndarray:
    """For each row, whether it lies in one of the runs."""
    opened, closed = (np.bincount(ends, minlength=size + 1) for ends in runs.T)
    return np.asarray((opened - closed).cumsum()[:size] > 0)


def search(snapshot: Snapshot, text: Any) -> Snapshot:
    """See ``Trace.search``."""
    require_tokens(snapshot, "search()")
    pattern = as_pattern(text, "text")
    if not len(found := matches(request_texts(snapshot), pattern)):
        raise UsageError(
            f"No row of this trace lies under {short(text)}. Try a shorter text, or search the "
            "whole trace if this is a selection."
        )
    return select(snapshot, where=rows_under(found, snapshot.rows.sizes["token"]))
