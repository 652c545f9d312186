"""Turning what a user gives as a label into edits for the store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import require_tokens, row_at
from lensvllm.analysis.rows.groups import names
from lensvllm.analysis.rows.select import along_rows
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import is_integer, plain
from lensvllm.plan.sites import SITES
from lensvllm.store.labels import Label, with_only_labels
from lensvllm.store.schema import REQUEST_COLUMNS, ROW_COORDINATES
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.source import LabelEdits

# A label becomes a dimension of results, so it cannot share a name with anything in them.
_RESERVED = frozenset(
    [
        *("token", "layer", "moe_layer", "hidden", "expert", "slot", "where", *SITES),
        *("head", "kv_head", "head_dim", "neuron", "candidate", "logit_token"),
        *("lens_token_text", "next_token_text"),
        *("tokens", "prompts", "rank", "component", "direction", "token_string"),
        *("other_expert", "next_expert", "next_layer", "other_layer"),
        *("contrast", "contrast_low", "contrast_high"),
        *("specialization", "low", "high", "lift", "utilization", "visits"),
        *("first_expert", "any_expert", "projection", "explained", "center"),
    ]
)
TAKEN_NAMES = _RESERVED.union(ROW_COORDINATES, REQUEST_COLUMNS)


def request_edits(snapshot: Snapshot, labels: Mapping[str, Any]) -> LabelEdits:
    """See ``Trace.label``."""
    snapshot = for_labelling(snapshot, labels)
    check_names(snapshot, labels, "trace.label(domain=['code', 'math'])")
    edits = {}
    for name, given in labels.items():
        numbers, values = _by_request(snapshot.requests, name, given)
        places = snapshot.all_requests.index.get_indexer(numbers)
        edits[name] = (places, Label.encode(name, "request", values))
    return edits


def token_edits(snapshot: Snapshot, labels: Mapping[str, Any]) -> LabelEdits:
    """See ``Trace.label_tokens``."""
    require_tokens(snapshot, "label_tokens()")
    snapshot = for_labelling(snapshot, labels)
    check_names(snapshot, labels, "trace.label_tokens(digit=values)")
    count, edits = snapshot.rows.sizes["token"], {}
    for name, given in labels.items():
        rows, given = np.arange(count), plain(given)
        if isinstance(given, xr.DataArray):
            given = along_rows(snapshot, given, f"The label {name!r}")
        if isinstance(given, Mapping):
            rows = np.array([_keyed_row(snapshot, name, key) for key in given], np.int64)
            values = label_values(name, list(given.values()), len(rows))
        else:
            values = label_values(name, given, count)
        if len(values) != len(rows):
            raise UsageError(
                f"The label {name!r} has {len(values):,} values, and this trace has {count:,} "
                "rows. Give one for each row of trace.dataset; trace.label takes one a request."
            )
        edits[name] = row_edit(snapshot, name, rows, values)
    return edits


def row_edit(
    snapshot: Snapshot, name: str, rows: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, Label]:
    places = rows if snapshot.row_numbers is None else snapshot.row_numbers[rows]
    return places, Label.encode(name, "token", values)


def for_labelling(snapshot: Snapshot, given: Iterable[Any]) -> Snapshot:
    """Without the other labels, so that a call takes no longer for those that a store has."""
    texts = {name for name in given if isinstance(name, str)}
    return replace(snapshot, stored=with_only_labels(snapshot.stored, texts))


def check_names(snapshot: Snapshot, labels: Iterable[Any], example: str) -> None:
    if not labels:
        raise UsageError(f"No label was given. Name one, as in {example}.")
    if not len(snapshot.requests):
        raise UsageError("This trace has no requests to label yet. Generate first, then label.")
    taken = _RESERVED.union(names(snapshot), snapshot.layout.sites, snapshot.layout.sizes)
    check_new_names(labels, example, taken - set(snapshot.labels))


def check_new_names(labels: Iterable[Any], example: str, taken: Set[str] = TAKEN_NAMES) -> None:
    for name in labels:
        if not isinstance(name, str) or not name:
            raise WrongTypeError(f"A label's name must be text, as in {example}, not {name!r}.")
        if name in taken:
            raise UsageError(
                f"A label cannot be called {name!r}: a coordinate, a column of trace.requests or "
                f"a part of results has that name. Choose another, such as {f'my_{name}'!r}."
            )


def _by_request(requests: pd.DataFrame, name: str, given: Any) -> tuple[pd.Index, np.ndarray]:
    prompt_of, prompts = pd.factorize(requests["prompt_index"])
    given = plain(given)
    if isinstance(given, xr.DataArray) and given.dims == ("request",):
        given = given.to_series()
    if isinstance(given, pd.Series):
        is_unindexed = given.index.name is None and isinstance(given.index, pd.RangeIndex)
        if given.index.name == "prompt_index" or (
            is_unindexed and len(given) == len(prompts) < len(requests)
        ):
            raise UsageError(
                f"The label {name!r} is a Series, which is matched by request number, but it "
                "seems to hold one value a prompt. For that, pass list(series)."
            )
    if isinstance(given, Mapping | pd.Series):
        numbers = list(given.keys())
        for number in numbers:
            if not is_integer(number) or number not in requests.index:
                raise UsageError(
                    f"The label {name!r} has a value for request {number!r}, which this trace "
                    "lacks. Use the numbers in trace.requests.index, or give a list in order."
                )
        if len(set(numbers)) < len(numbers):
            raise UsageError(f"The label {name!r} names a request twice. Give each one value.")
        values = list(given.values()) if isinstance(given, Mapping) else given
        return pd.Index(numbers, np.int64), label_values(name, values, len(numbers))
    values = label_values(name, given, len(requests))
    if len(values) == len(requests):
        return requests.index, values
    if len(values) == len(prompts):
        return requests.index, values[prompt_of]
    raise UsageError(
        f"The label {name!r} has {len(values):,} values, and this trace has {len(requests):,} "
        f"requests from {len(prompts):,} prompts. Give one a request or one a prompt, or a dict "
        "by request number; trace.label_tokens takes one a row."
    )


def label_values(name: str, given: Any, count: int) -> np.ndarray:
    """A flat array of exactly these values; a single value is repeated ``count`` times."""
    if isinstance(given, Set) or callable(given):
        raise WrongTypeError(
            f"The label {name!r} needs its values in order, not a {type(given).__name__}. "
            "Give a list."
        )
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return np.fromiter([given], object).repeat(count)
    if isinstance(given, np.ma.MaskedArray) and given.ndim == 1:
        given = [None if value is np.ma.masked else value for value in given]
    # As an array, a nullable or categorical column with a gap would turn its integers to floats.
    is_extended = isinstance(getattr(given, "dtype", None), pd.api.extensions.ExtensionDtype)
    if hasattr(given, "shape") and not is_extended:
        values = np.asarray(given)
    else:
        values = np.fromiter(map(plain, given), object)
    if values.ndim != 1:
        raise UsageError(f"The label {name!r} needs a flat list, not one of shape {values.shape}.")
    return values


def _keyed_row(snapshot: Snapshot, name: str, key: Any) -> int:
    if not (isinstance(key, tuple) and len(key) == 2 and all(map(is_integer, key))):
        raise WrongTypeError(
            f"The keys of label {name!r} must be (request, position) pairs, not {key!r}."
        )
    request, position = key
    if request in snapshot.requests.index and (row := row_at(snapshot, *key)) is not None:
        return row
    raise UsageError(
        f"The label {name!r} has a value for request {request}, position {position}, and this "
        "trace has no such row. trace.dataset.request and .position list its rows."
    )
