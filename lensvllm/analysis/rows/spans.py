"""Labels for the tokens under spans of characters."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from lensvllm.analysis.arguments import require_tokens
from lensvllm.analysis.rows.labelling import check_names, for_labelling, repeated, row_edit
from lensvllm.analysis.rows.token_offsets import align
from lensvllm.errors import UsageError, WrongTypeError, warn
from lensvllm.plan.arguments import choice, is_integer, items, most_for, plain, short
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.source import LabelEdits

Spans: TypeAlias = (
    Iterable[tuple[Any, ...]]
    | Mapping[int, Iterable[tuple[Any, ...]]]
    | pd.DataFrame
    | re.Pattern[str]
)

_FORMS = (
    "Give a list of (request, start, stop) or (request, start, stop, value), a dict of lists of "
    "(start, stop) by request, a DataFrame with those columns, or re.compile(pattern)."
)


def span_edits(snapshot: Snapshot, name: str, spans: Spans, text: str) -> LabelEdits:
    """See ``Trace.label_spans``."""
    require_tokens(snapshot, "label_spans()")
    snapshot = for_labelling(snapshot, [name])
    check_names(snapshot, [name], "trace.label_spans('entity', [(0, 4, 16)])")
    texts = snapshot.requests[choice(text, "text", ("prompt", "output"))]
    by_request = _parse(spans, texts)
    if not by_request:
        raise UsageError(f"There is no span to label {name!r} with, in any {text}. {_FORMS}")
    positions = snapshot.rows["position"].values
    values, inside = np.full(len(positions), None, object), np.zeros(len(positions), bool)
    for request, found in by_request.items():
        ids, prompt_tokens = snapshot.token_ids(request), snapshot.requests.prompt_tokens[request]
        offset, end = (0, prompt_tokens) if text == "prompt" else (prompt_tokens, len(ids))
        whole, span = texts[request], snapshot.row_span(request)
        starts, stops, reach = align(snapshot.vocabulary, ids[offset:end], whole)
        # The rows whose tokens have characters. Those ascend, so a span covers a run of them.
        tokens = np.flatnonzero(stops > starts)
        _, held, at = np.intersect1d(positions[span], offset + tokens, True, return_indices=True)
        starts, stops = starts[tokens[at]], stops[tokens[at]]
        for start, stop, value in found:
            if whole[reach:stop].strip():
                raise UsageError(
                    f"Cannot place the span ({start}, {stop}): from character {reach} on, the "
                    f"tokens of request {request} do not spell its {text}, as when it was "
                    "truncated. Label them by position, with trace.label_tokens."
                )
            rows = span.start + held[stops.searchsorted(start, "right") : starts.searchsorted(stop)]
            values[rows], inside[rows] = repeated(value, len(rows)), True
    if not inside.any():
        warn(f"The spans of {name!r} cover no row: their tokens were not kept or not selected.")
    # Running a cell again with other spans must not leave the old ones behind.
    named = texts.index if isinstance(spans, re.Pattern) else list(by_request)
    replaced = np.repeat(texts.index.isin(named), snapshot.requests["rows"])
    replaced &= snapshot.rows["generated"].values == (text == "output")
    if all(value is True for found in by_request.values() for *_, value in found):
        values[~inside] = False
        replaced |= pd.isna(snapshot.rows[name].values) if name in snapshot.labels else True
    rows = np.flatnonzero(replaced)
    return {name: row_edit(snapshot, name, rows, values[rows])}


def _parse(spans: Any, texts: pd.Series) -> dict[int, list[tuple[int, int, Any]]]:
    by_request = defaultdict(list)
    for request, start, stop, *value in _flatten(spans, texts):
        if request not in texts.index:
            raise UsageError(
                f"A span names request {request}, which this trace lacks. "
                "Use the numbers in trace.requests.index."
            )
        if not 0 <= start < stop <= len(texts[request]):
            raise UsageError(
                f"The span ({start}, {stop}) is empty or out of range: the {texts.name} of request "
                f"{request} has {len(texts[request])} characters. Count characters of "
                f"trace.requests.{texts.name}[{request}], as a Python slice does."
            )
        if value and not pd.api.types.is_scalar(value[0]):
            raise WrongTypeError(
                f"A span's value is text, a number or a truth value: {short(value[0])}"
            )
        by_request[request].append((start, stop, plain(value[0]) if value else True))
    return by_request


def _flatten(spans: Any, texts: pd.Series) -> list[tuple[Any, ...]]:
    try:
        if isinstance(spans, re.Pattern):
            matches = ((n, match) for n, text in texts.items() for match in spans.finditer(text))
            return [(request, *match.span()) for request, match in matches if match[0]]
        if isinstance(spans, pd.DataFrame):
            columns = ["request", "start", "stop", *(["value"] if "value" in spans else [])]
            flat = list(spans[columns].itertuples(index=False, name=None))
        elif isinstance(spans, Mapping):
            flat = [
                (request, *span) for request, found in spans.items() for span in _each_span(found)
            ]
        else:
            flat = _each_span(spans)
    except (TypeError, KeyError):
        raise WrongTypeError(f"These spans cannot be read. {_FORMS}") from None
    for span in flat:
        if len(span) not in (3, 4) or not all(map(is_integer, span[:3])):
            raise WrongTypeError(f"{short(span)} is not a span. {_FORMS}")
    return flat


def _each_span(given: Any) -> list[tuple[Any, ...]]:
    spans = items(given, "spans", "a list of spans", most=most_for(given))
    return [
        span
        if type(span) is tuple
        else tuple(items(span, "A span", "a tuple", most=4, ordered=True))
        for span in spans
    ]
