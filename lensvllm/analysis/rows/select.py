"""Narrowing a snapshot to some of its requests, rows and layers."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import in_slice, layer_numbers, listed, recorded_layers
from lensvllm.analysis.rows.groups import CodedValues
from lensvllm.errors import UsageError, WrongTypeError, did_you_mean
from lensvllm.plan.argument_aliases import one_spelling
from lensvllm.plan.arguments import (
    integer_slice,
    integers,
    is_integer,
    is_several,
    items,
    most_for,
    plain,
    short,
    warn_if_shuffled,
)
from lensvllm.plan.sites import SITES
from lensvllm.plan.tokens import UNBOUNDED
from lensvllm.store.snapshot import Snapshot

_HINTS = {
    "position": " Negatives count back from each request's last row.",
    "role": " Rows have roles only in llm.chat requests whose template could be aligned.",
    "message_part": " Only what the assistant wrote has a part.",
    "token_text": " A token's text includes its leading space.",
}


def select(snapshot: Snapshot, /, *, where: Any = None, **conditions: Any) -> Snapshot:
    """The part of a snapshot that meets every condition; see ``Trace.select``."""
    narrowed = _with_layers(snapshot, conditions)
    if where is None and not conditions:
        return narrowed
    lengths = snapshot.requests["rows"].to_numpy()
    requests, rows = np.ones(len(lengths), bool), None
    if where is not None:
        rows = _mask(snapshot, where)
    for name, condition in conditions.items():
        if name in (
            "expert",
            "slot",
            "hidden",
            *snapshot.rows.dims,
            *SITES,
            *snapshot.layout.sites,
        ):
            raise UsageError(
                f"select({name}=...) cannot narrow a trace by {name}. Use .sel({name}=...) on a "
                "result, or pick rows with a mask, such as "
                "where=(trace.dataset.expert_ids.sel(moe_layer=3) == 7).any('slot')."
            )
        column = CodedValues.read(snapshot, name)
        condition = _read(name, condition)
        if name == "position" and _has_negatives(condition):
            matches = _positions_from_the_end(snapshot, condition, column)
        else:
            if name == "request" and _has_negatives(condition):
                condition = _requests_from_the_end(condition, column.values)
            matches = _matches(snapshot, name, condition, column)[column.codes]
        if not matches.any():
            raise _nothing_matches(name, condition, column)
        if column.per_request:
            requests &= matches
        else:
            rows = matches if rows is None else rows & matches
    starts = lengths.cumsum(dtype=np.int64) - lengths
    if rows is None:
        # Without a pass over all rows, so that a loop may select one request after another.
        own = lengths[requests]
        kept = np.repeat(starts[requests] - (own.cumsum(dtype=np.int64) - own), own)
        kept += np.arange(len(kept))
    else:
        kept = np.flatnonzero(rows & np.repeat(requests, lengths))
        requests = kept.searchsorted(starts + lengths) > kept.searchsorted(starts)
    if not requests.any():
        asked = [f"{name}={short(value)}" for name, value in conditions.items()]
        asked += ["where="] * (where is not None)
        raise UsageError(
            f"The selection is empty: no row meets {' and '.join(asked)}. "
            "Drop or loosen a condition."
        )
    return narrowed.take(kept, snapshot.requests.index.to_numpy()[requests])


def along_rows(snapshot: Snapshot, values: xr.DataArray | pd.Series, asked: str) -> Any:
    """The values of an array that must lie along exactly this snapshot's rows."""
    if isinstance(values, pd.Series):
        return _in_row_order(snapshot, values, asked).values
    if values.dims != ("token",):
        others = [dim for dim in values.dims if dim != "token"]
        raise UsageError(
            f"{asked} needs one value for each row, along 'token' alone, and this has dimensions "
            f"{values.dims}. Reduce {others} with .sel(...) or .any(...)."
        )
    for name in ("request", "position"):
        if name in values.coords and not np.array_equal(values[name], snapshot.rows[name]):
            raise UsageError(
                f"{asked} was computed from other rows ({len(values):,}) than this trace's "
                f"({snapshot.rows.sizes['token']:,}). Compute it from this same selection."
            )
    return values.values


def _in_row_order(snapshot: Snapshot, series: pd.Series, asked: str) -> pd.Series:
    """An index named ``token``, ``request`` or ``position`` says which row a value is for."""
    if len(series) != snapshot.rows.sizes["token"]:
        return series
    if series.index.name == "token":
        return series.sort_index()
    if not (names := [name for name in ("request", "position") if name in series.index.names]):
        warn_if_shuffled(series, asked)
        return series
    for ordered in (series, series.sort_index(level=names, sort_remaining=False, kind="stable")):
        if all(np.array_equal(ordered.index.get_level_values(n), snapshot.rows[n]) for n in names):
            return ordered
    raise UsageError(
        f"{asked} has an index of other rows than this trace's. Compute it from this same "
        "selection, or pass series.to_numpy() to match it by order."
    )


def _read(name: str, condition: Any) -> Any:
    """A function, a range, a slice, a list or one value."""
    condition = plain(condition)
    if isinstance(condition, slice):
        return slice(*map(plain, (condition.start, condition.stop, condition.step)))
    if callable(condition) or isinstance(condition, range) or not is_several(condition):
        return condition
    values = items(condition, f"{name}=", "a value, a list or a slice", most=most_for(condition))
    is_plain = set(map(type, values)) <= {int, float, str, bool}
    return values if is_plain else [plain(value) for value in values]


def _has_negatives(condition: Any) -> bool:
    if isinstance(condition, slice):
        values = [condition.start, condition.stop]
    elif isinstance(condition, range):
        values = [*condition[:1], *condition[-1:]]
    else:
        values = condition if isinstance(condition, list) else [condition]
    return any(isinstance(value, int | float) and value < 0 for value in values)


def _requests_from_the_end(condition: Any, held: np.ndarray) -> Any:
    def number(asked: Any) -> Any:
        return int(held[asked]) if is_integer(asked) and -len(held) <= asked < 0 else asked

    if isinstance(condition, slice):
        span = integer_slice(condition, "request")
        return slice(number(span.start), number(span.stop), span.step)
    return [number(asked) for asked in integers(condition, "request", most=most_for(condition))]


def _positions_from_the_end(snapshot: Snapshot, condition: Any, column: CodedValues) -> np.ndarray:
    """For each row, whether it is asked for. -1 is the position of its request's last row."""
    lengths = snapshot.requests["rows"].to_numpy()
    lengths, positions = lengths[lengths > 0], column.values[column.codes].astype(np.int64)
    ends = np.repeat(positions[lengths.cumsum() - 1] + 1, lengths)
    if not isinstance(condition, slice):
        asked = integers(condition, "position", most=most_for(condition))
        return pd.Index(positions).isin(asked) | pd.Index(positions - ends).isin(asked)
    span = integer_slice(condition, "position")
    if span.step is not None and span.step < 1:
        raise UsageError(f"position={short(span)}: the step must be positive.")

    def place(end: int) -> Any:
        return (ends + max(end, -UNBOUNDED)).clip(0) if end < 0 else min(end, UNBOUNDED)

    start, stop = place(span.start or 0), place(UNBOUNDED if span.stop is None else span.stop)
    is_on_step = (positions - start) % place(span.step or 1) == 0
    return (start <= positions) & (positions < stop) & is_on_step


def _with_layers(snapshot: Snapshot, conditions: dict[str, Any]) -> Snapshot:
    """Takes the conditions on layers out of ``conditions`` and applies them."""
    changes: dict[str, Any] = {}
    for dim, other in (("layer", "moe_layer"), ("moe_layer", "layer")):
        if f"{dim}s" in conditions and f"{dim}s" not in snapshot.labels:
            conditions[dim] = one_spelling(conditions.get(dim), conditions.pop(f"{dim}s"), dim)
        if dim not in conditions:
            continue
        if not recorded_layers(snapshot, dim):
            hint = f" Did you mean {other}=?" if recorded_layers(snapshot, other) else ""
            raise UsageError(
                f"select({dim}=...) has nothing to narrow: this trace holds "
                f"{listed(snapshot.layout.sites)}, with no {dim} dimension.{hint}"
            )
        changes[f"{dim}s"] = tuple(layer_numbers(snapshot, dim, conditions.pop(dim), dim))
    for dim in conditions.keys() & snapshot.layout.layer_axes.keys():
        raise UsageError(f"Give layer= in the place of {dim}=. It narrows every site.")
    return replace(snapshot, **changes) if changes else snapshot


def _mask(snapshot: Snapshot, where: Any) -> np.ndarray:
    if callable(where):
        where = where(snapshot.dataset.copy())
    count = snapshot.rows.sizes["token"]
    if isinstance(where, xr.DataArray | pd.Series):
        where = along_rows(snapshot, where, "where=")
    elif not hasattr(where, "shape"):
        wanted = f"one truth value for each of the {count:,} rows"
        where = np.fromiter(
            map(plain, items(where, "where=", wanted, most=count, ordered=True)), object
        )
        where = where.astype(bool) if set(map(type, where)) <= {bool} else where
    mask = np.asarray(where)
    if mask.dtype != bool:
        raise WrongTypeError(
            f"where= takes truth values, not {mask.dtype}. Write a comparison, such as "
            "where=trace.dataset.position > 0."
        )
    if mask.shape != (count,):
        raise UsageError(
            f"where= needs one truth value for each of the {count:,} rows, and this mask has "
            f"shape {mask.shape}. To pick requests, use request=[...]."
        )
    if not mask.any():
        raise UsageError("The selection is empty: where= is false for every row. Loosen it.")
    return mask


def _matches(snapshot: Snapshot, name: str, condition: Any, column: CodedValues) -> np.ndarray:
    """For each of the column's values, and last for having none, whether it is asked for."""
    values = column.values
    if callable(condition):
        return np.array([*(_holds(name, condition, value) for value in values.tolist()), False])
    if isinstance(condition, range):
        ascending = condition if condition.step > 0 else condition[::-1]
        condition = slice(ascending.start, ascending.stop, ascending.step)
    if isinstance(condition, slice):
        return np.append(in_slice(values, condition, name), False)
    wanted = condition if isinstance(condition, list) else [condition]
    gaps = pd.isna(np.fromiter(wanted, object))
    given = list(compress(wanted, ~gaps))
    # One value of each type is enough to tell its kind.
    for value in {type(one): one for one in reversed(given)}.values() if len(values) else ():
        if _kind(value) != (kind := _kind(plain(values[0]))):
            raise WrongTypeError(
                f"{name}={short(value)} can match nothing, because {name} holds {kind}, "
                f"such as {short(plain(values[0]))}. A mask goes in where=."
            )
    _refuse_typos(snapshot, name, given)
    # pandas would compare large integers as floats.
    asked = set(given) if len(values) else set()
    return np.array([*(value in asked for value in values.tolist()), len(given) < len(wanted)])


def _holds(name: str, condition: Callable[[Any], Any], value: Any) -> bool:
    try:
        answer = condition(value)
    except (AttributeError, TypeError) as error:
        raise WrongTypeError(
            f"The function given as {name}= is called with one value at a time, and failed on "
            f"{short(value)}: {error}. For a function of the whole dataset use where=."
        ) from error
    # ~True is -2 and ~False is -1: both would count as true.
    if isinstance(answer, numbers.Integral) and int(answer) < 0:
        raise WrongTypeError(
            f"The function given as {name}= returned {answer} for {short(value)}. It must "
            "return a truth value; write 'not' in place of '~'."
        )
    return bool(answer)


def _kind(value: Any) -> str:
    if isinstance(value, bool):
        return "truth values"
    if isinstance(value, numbers.Real):
        return "numbers"
    return "text" if isinstance(value, str) else type(value).__name__


def _refuse_typos(snapshot: Snapshot, name: str, wanted: list[Any]) -> None:
    """One misspelt entry in a list would otherwise shrink the selection unnoticed."""
    if name == "request":
        known = snapshot.all_requests.index.to_numpy()
    elif name in snapshot.labels and snapshot.labels[name].values.dtype == object:
        known = snapshot.labels[name].values
    else:
        return
    held = set(known.tolist())
    if unknown := [value for value in wanted if value not in held]:
        raise _nothing_matches(name, unknown[0], CodedValues(True, np.empty(0), np.sort(known)))


def _nothing_matches(name: str, condition: Any, column: CodedValues) -> UsageError:
    values = column.values.tolist()
    if not values:
        truth = f"nothing here has a value for {name}."
    elif len(values) > 8 and column.values.dtype.kind in "iuf":
        truth = f"{name} runs from {values[0]} to {values[-1]}."
    else:
        more = f" and {len(values) - 8:,} more" * (len(values) > 8)
        truth = f"the values of {name} are {', '.join(map(short, values[:8]))}{more}."
    if isinstance(condition, str) and len(condition) < 100:
        truth += did_you_mean(condition, [v for v in values if isinstance(v, str) and len(v) < 100])
    return UsageError(
        f"{name}={short(condition)} selects nothing: {truth}{_HINTS.get(name, '')} "
        "Choose a value that the trace has."
    )
