"""Turning what a user gives as a label into edits for the store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set, Sized
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import require_tokens, row_at
from lensvllm.analysis.rows.groups import names
from lensvllm.analysis.rows.select import along_rows
from lensvllm.errors import UsageError, WrongTypeError, warn
from lensvllm.plan.arguments import is_integer, is_several, plain, short, valid_text
from lensvllm.plan.layout import Layout
from lensvllm.plan.sites import SITES
from lensvllm.store.labels import Label, with_only_labels
from lensvllm.store.schema import ADDED_COLUMNS, REQUEST_COLUMNS, ROW_COORDINATES
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.source import LabelEdits
from lensvllm.store.waiting import WaitingArrays

# A label becomes a dimension of results, so it cannot share a name with anything in them.
_RESERVED = frozenset(
    [
        *(
            "token",
            "layer",
            "moe_layer",
            "hidden",
            "expert",
            "slot",
            "where",
            *SITES.keys() - {"deepstack", "mlp_in"},
        ),
        *("head", "kv_head", "head_dim", "neuron", "candidate", "logit_token"),
        *("lens_token_text", "next_token_text"),
        *("tokens", "prompts", "rank", "component", "direction", "token_string"),
        *("other_expert", "next_expert", "next_layer", "other_layer"),
        *("contrast", "contrast_low", "contrast_high"),
        *("specialization", "low", "high", "lift", "utilization", "visits"),
        *("first_expert", "any_expert", "projection", "explained", "center"),
    ]
)
_LONGEST_NAME = 1000
TAKEN_NAMES = _RESERVED.union(ROW_COORDINATES, REQUEST_COLUMNS) - ADDED_COLUMNS


def request_edits(snapshot: Snapshot, labels: Mapping[str, Any]) -> LabelEdits:
    """See ``Trace.label``."""
    snapshot = for_labelling(snapshot, labels)
    check_names(snapshot, labels, "trace.label(domain=['code', 'math'])")
    edits = {}
    for name, given in labels.items():
        numbers, values = _by_request(snapshot.requests, name, given)
        _warn_if_prompts_are_meant(snapshot, name, given)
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
        if isinstance(given, xr.DataArray | pd.Series):
            given = along_rows(snapshot, given, f"The label {name!r}")
        if isinstance(given, Mapping):
            rows = np.array([_keyed_row(snapshot, name, key) for key in given], np.int64)
            values = label_values(name, list(given.values()), len(rows))
        else:
            values = _enough_values(name, given, count)
        if len(values) != len(rows):
            raise UsageError(
                f"The label {name!r} has {_amount(given, values)} values, and this trace has "
                f"{count:,} rows. Give one for each row of trace.dataset; trace.label takes one a "
                "request."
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
    taken = _RESERVED.union(names(snapshot), layout_names(snapshot.layout))
    check_new_names(labels, example, taken - set(snapshot.labels) - ADDED_COLUMNS)


def layout_names(layout: Layout) -> set[str]:
    """The variables and dimensions that ``sites=``, ``pool=`` and ``project=`` give a trace."""
    return {*layout.sites, *layout.sizes}


def check_new_names(labels: Iterable[Any], example: str, taken: Set[str] = TAKEN_NAMES) -> None:
    for name in labels:
        if not isinstance(name, str) or not name:
            raise WrongTypeError(
                f"A label's name must be text, as in {example}, not {short(name)}."
            )
        if len(valid_text(name, "A label's name")) > _LONGEST_NAME:
            raise UsageError(
                f"A label's name has at most {_LONGEST_NAME} characters, unlike {short(name)}."
            )
        if name in taken:
            raise UsageError(
                f"A label cannot be called {name!r}: a site, a coordinate, a column of "
                "trace.requests or a part of results has that name. Choose another, such as "
                f"{f'my_{name}'!r}."
            )


def _warn_if_prompts_are_meant(snapshot: Snapshot, name: str, given: Any) -> None:
    """A list is usually made beside the prompts, and is matched to the requests."""
    names = [given.index.name] if isinstance(given, pd.Series) else getattr(given, "dims", ())
    if not is_several(given) or {"request", "prompt_index"} & set(names):
        return
    is_cut_off = isinstance(snapshot.stored, WaitingArrays)
    if is_cut_off or not snapshot.requests["prompt_index"].is_monotonic_increasing:
        warn(
            f"The label {name!r} is matched to the requests, which are not in the order of their "
            "prompts, or lack some. If its values go by prompt_index, pass "
            "pd.Series(values).rename_axis('prompt_index'). If they go by request, pass a dict."
        )


def _by_prompt(requests: pd.DataFrame, name: str, given: pd.Series) -> tuple[pd.Index, np.ndarray]:
    """Prompts that the trace lacks are passed over."""
    if not given.index.is_unique or given.index.dtype.kind not in "iu":
        raise UsageError(f"The index of label {name!r} must have each prompt_index once.")
    places = given.index.get_indexer(pd.Index(requests["prompt_index"]))
    if (places < 0).all():
        raise UsageError(f"The label {name!r} has no prompt_index of trace.requests.")
    return requests.index[places >= 0], label_values(name, given, len(given))[places[places >= 0]]


def _by_request(requests: pd.DataFrame, name: str, given: Any) -> tuple[pd.Index, np.ndarray]:
    prompt_of, prompts = pd.factorize(requests["prompt_index"])
    given = plain(given)
    if isinstance(given, xr.DataArray) and given.dims == ("request",):
        given = given.to_series()
    if isinstance(given, pd.Series):
        if given.index.name == "prompt_index":
            return _by_prompt(requests, name, given)
        is_unindexed = given.index.name is None and isinstance(given.index, pd.RangeIndex)
        if is_unindexed and len(given) == len(prompts) < len(requests):
            raise UsageError(
                f"The label {name!r} is a Series, which is matched by request number, but it "
                "seems to hold one value a prompt. For that, pass list(series)."
            )
    if isinstance(given, Mapping | pd.Series):
        numbers = list(given.keys())
        for number in numbers:
            if not is_integer(number) or number not in requests.index:
                raise UsageError(
                    f"The label {name!r} has a value for request {short(number)}, which this trace "
                    "lacks. Use the numbers in trace.requests.index, or give a list in order."
                )
        if len(set(numbers)) < len(numbers):
            raise UsageError(f"The label {name!r} names a request twice. Give each one value.")
        if isinstance(given, Mapping):
            return pd.Index(numbers, np.int64), label_values(
                name, list(given.values()), len(numbers)
            )
        could_be_in_order = len(given) in (len(requests), len(prompts))
        if could_be_in_order and given.index.name != "request" and numbers != list(requests.index):
            warn(
                f"The label {name!r} is a Series whose index, {short(numbers)}, is not the "
                "requests in order. It is matched by that index: request "
                f"{numbers[0]} gets the first value. To match it by order, as collect does, pass "
                "series.tolist(). To match it by index with no warning, pass "
                "series.rename_axis('request')."
            )
        return pd.Index(numbers, np.int64), label_values(name, given, len(numbers))
    values = _enough_values(name, given, len(requests))
    if len(values) == len(requests):
        return requests.index, values
    if len(values) == len(prompts):
        return requests.index, values[prompt_of]
    raise UsageError(
        f"The label {name!r} has {_amount(given, values)} values, and this trace has "
        f"{len(requests):,} requests from {len(prompts):,} prompts. Give one a request or one a "
        "prompt, or a dict by request number; trace.label_tokens takes one a row."
    )


def label_values(name: str, given: Any, count: int) -> np.ndarray:
    """A flat array of exactly these values; a single value is repeated ``count`` times."""
    if isinstance(given, Set) or callable(given):
        raise WrongTypeError(
            f"The label {name!r} needs its values in order, not a {type(given).__name__}. "
            "Give a list."
        )
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        return repeated(given, count)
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


def _enough_values(name: str, given: Any, count: int) -> np.ndarray:
    """``label_values``, with at most one value more than ``count``: there may be no end to them."""
    if getattr(given, "ndim", 0) == 1:
        given = given[: count + 1]
    elif is_several(given) and not (hasattr(given, "shape") or isinstance(given, Set)):
        given = islice(given, count + 1)
    return label_values(name, given, count)


def repeated(value: Any, count: int) -> np.ndarray:
    """``np.full`` would turn a numpy date into an integer."""
    return np.fromiter([value], object).repeat(count)


def _amount(given: Any, values: np.ndarray) -> str:
    """How many values were given. Past the number needed, only one more was read."""
    if isinstance(given, Sized) and not isinstance(given, range):
        return f"{len(given):,}"
    return f"at least {len(values):,}"


def _keyed_row(snapshot: Snapshot, name: str, key: Any) -> int:
    if not (isinstance(key, tuple) and len(key) == 2 and all(map(is_integer, key))):
        raise WrongTypeError(
            f"The keys of label {name!r} must be (request, position) pairs, not {short(key)}."
        )
    request, position = key
    if request in snapshot.requests.index and (row := row_at(snapshot, *key)) is not None:
        return row
    raise UsageError(
        f"The label {name!r} has a value for request {request}, position {position}, and this "
        "trace has no such row. trace.dataset.request and .position list its rows."
    )
