"""What analyses ask of a trace and of their arguments, and what they say when it is lacking."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.errors import UsageError, WrongTypeError, did_you_mean
from lensvllm.plan.arguments import (
    integer,
    integer_slice,
    is_integer,
    is_real,
    is_several,
    items,
    plain,
    short,
)
from lensvllm.plan.layers import MOST_LAYERS, format_layers
from lensvllm.plan.sites import GROUPS, SITES, Site
from lensvllm.plan.transformer_lens_names import transformer_lens_advice
from lensvllm.store.snapshot import Snapshot

MOST_CELLS = 1 << 25
"""The largest table that a measure builds: 256 MiB of float64."""


def require(snapshot: Snapshot, caller: str, *sites: str) -> None:
    """Raise unless the trace has these sites and at least one row."""
    recorded = snapshot.layout.sites
    missing = [site for site in sites if not isinstance(site, str) or site not in recorded]
    for site in missing:
        if not isinstance(site, str) or site not in (*SITES, *recorded):
            advice = transformer_lens_advice(site) or did_you_mean(site, recorded)
            raise UsageError(
                f"There is no site {short(site)}.{advice} This trace holds {listed(recorded)}."
            )
        if reduced := [name for name in recorded if _is_reduced(snapshot.layout.site(name), site)]:
            is_vector = is_activation(snapshot.layout.site(reduced[0])) and len(sites) == 1
            raise UsageError(
                f"{caller} needs every row of {site}, and this trace holds only {reduced[0]}. "
                + (f"Give site={reduced[0]!r}" if is_vector else "Read that in trace.dataset")
                + ", or capture again without pool= and project=."
            )
        if SITES[site].is_routing and not snapshot.layout.moe_layers:
            raise UsageError(
                f"{caller} needs routing, and this trace of {snapshot.attributes.get('model')} "
                f"holds only {listed(recorded)}. A dense model has no experts: use "
                "trace.activations. For an MoE model, capture again with sites='router'."
            )
        # The names of means and projections are not those that capture takes.
        kept = [name for name in recorded if name in SITES]
        wanted = dict.fromkeys("lens" if name in GROUPS["lens"] else name for name in missing)
        raise UsageError(
            f"{caller} needs {site}, which was not recorded: this trace holds "
            f"{listed(recorded)}. Capture again with sites={[*kept, *wanted]!r}."
        )
    if not snapshot.rows.sizes["token"]:
        raise UsageError(
            f"{caller} needs rows, and this trace has none (it was captured with "
            f"tokens={snapshot.layout.tokens!r} and has {len(snapshot.requests)} requests). "
            "Generate inside the capture block, or keep more rows with tokens='all'."
        )


def _is_reduced(held: Site, site: str) -> bool:
    return (held.is_pooled or held.is_projected) and held.name.startswith(f"{site}_")


def listed(sites: Sequence[str], most: int = 24) -> str:
    return ", ".join(sites[:most]) + f" and {len(sites) - most} more" * (len(sites) > most)


def is_activation(site: Site) -> bool:
    """Whether its last dimension is a vector's channels, and not a list of scores or ids."""
    last = site.dims[-1] if site.dims else ""
    return last in ("hidden", "neuron", "head_dim") or last.startswith("channel_")


def require_tokens(snapshot: Snapshot, caller: str) -> None:
    """Raise if each row is a request's mean, which only lies at its last token."""
    if snapshot.layout.pooled:
        raise UsageError(
            f"{caller} needs a row for each token, and this trace was captured with pool='mean': "
            "a row is the mean of a whole request. Work with requests and their labels, as in "
            "trace.pool(), or capture again without pool=."
        )


def number_among(name: str, value: Any, held: Sequence[int], owner: str = "this trace") -> int:
    """``value`` if it is among the ascending numbers ``held``; -1 is the last of them."""
    asked = integer(value, name)
    if -len(held) <= asked < 0:
        return int(held[asked])
    if asked not in held:
        listed = format_layers(list(held))
        if len(listed) > 80:
            listed = f"{listed[:60].rpartition(',')[0]}, …, {held[-1]}"
        raise UsageError(f"{name}={asked} is not there: {owner} has {name}s {listed}.")
    return asked


def request_number(snapshot: Snapshot, request: Any) -> int:
    """The number of a selected request with rows. Negatives count back from the last of them."""
    held = snapshot.requests_with_rows
    return number_among("request", plain(request), held, "this trace, with rows,")


def rows_of(snapshot: Snapshot, request: int, positions: Any) -> xr.Dataset:
    """A request's selected rows, unread: all of them, or those in a slice of positions."""
    rows = snapshot.rows.isel(token=snapshot.row_span(request))
    if positions is None:
        return rows
    return rows.isel(token=positions_in_slice(rows["position"].values, positions, request))


def row_at(snapshot: Snapshot, request: int, position: int) -> int | None:
    """The row of a token, if it is selected."""
    span = snapshot.row_span(request)
    found = np.flatnonzero(snapshot.rows["position"].values[span] == position)
    return int(span.start + found[0]) if len(found) else None


def positions_in_slice(held: np.ndarray, positions: Any, request: int) -> np.ndarray:
    """Which of a request's positions lie in a slice. Negatives count back from the last one."""
    if is_integer(positions := plain(positions)):
        positions = slice(positions, positions + 1 or None)
    if not isinstance(positions, slice):
        raise WrongTypeError(f"positions={short(positions)} must be a slice or one number.")
    positions = integer_slice(positions, "positions")
    start, stop = (
        end + int(held[-1]) + 1 if end is not None and end < 0 else end
        for end in (positions.start, positions.stop)
    )
    places = np.flatnonzero(in_slice(held, slice(start, stop, positions.step), "positions"))
    if not len(places):
        raise UsageError(
            f"positions={short(positions)} keeps no token: request {request} has positions "
            f"{held[0]} to {held[-1]}."
        )
    return places


def recorded_layers(snapshot: Snapshot, dim: str) -> tuple[int, ...]:
    return snapshot.layout.layer_axes[dim]


def layer_number(snapshot: Snapshot, dim: str, layer: Any, argument: str = "layer") -> int:
    """A recorded layer's real number. Negatives count back from the last one in the trace."""
    recorded = recorded_layers(snapshot, dim)
    if is_integer(layer := plain(layer)) and layer in recorded:
        return int(layer)
    kind = {"layer": "layers", "moe_layer": "MoE layers"}.get(dim, "that site in layers")
    truth = f"this trace has {kind} {format_layers(recorded)} (-1 is the last of them)."
    if not is_integer(layer):
        raise WrongTypeError(f"{argument}={short(layer)} must be a layer's number: {truth}")
    if not -len(recorded) <= layer < 0:
        raise UsageError(f"{argument}={short(layer)} was not recorded, or is not selected: {truth}")
    return recorded[layer]


def layer_numbers(snapshot: Snapshot, dim: str, layers: Any, argument: str = "layer") -> list[int]:
    """Ascending recorded layers, from ``None`` (all), a number, a slice or a sequence."""
    recorded = recorded_layers(snapshot, dim)
    if layers is None:
        return list(recorded)
    if isinstance(layers, slice):
        layers = integer_slice(layers, argument)
        start, stop = (
            layer_number(snapshot, dim, end, argument) if is_integer(end) and end < 0 else end
            for end in (layers.start, layers.stop)
        )
        layers = slice(start, stop, layers.step)
        chosen = [n for n in recorded if in_slice(np.array(n), layers, argument)]
    elif isinstance(layers, range) and layers.start >= 0:
        chosen = [n for n in recorded if n in layers]
    elif callable(layers):
        chosen = [n for n in recorded if layers(n)]
    else:
        wanted = "a layer's number, a slice or a list of numbers"
        several = is_several(layers)
        asked = items(layers, argument, wanted, most=MOST_LAYERS) if several else [layers]
        chosen = [layer_number(snapshot, dim, n, argument) for n in asked]
    if not chosen:
        raise UsageError(
            f"{argument}={short(layers)} selects no layer: this trace has "
            f"{format_layers(recorded)}."
        )
    return sorted(set(chosen))


def in_slice(values: np.ndarray, span: slice, name: str) -> np.ndarray:
    """Which values lie from the start up to, but not at, the stop."""
    span = slice(*map(plain, (span.start, span.stop, span.step)))
    bounds = [end for end in (span.start, span.stop, span.step) if end is not None]
    if values.dtype.kind not in "iuf" or not all(map(is_real, bounds)):
        raise WrongTypeError(f"{name}={short(span)}: a slice needs numbers. Give a list of values.")
    if span.step is not None and span.step <= 0:
        raise UsageError(f"{name}={short(span)}: the step must be positive; rows keep their order.")
    inside = np.ones(values.shape, bool)
    if span.start is not None:
        inside &= values >= span.start
    if span.stop is not None:
        inside &= values < span.stop
    if span.step is not None:
        # As Python's numbers, because a start or step may not fit the array's type.
        inside[inside] = (values[inside].astype(object) - (span.start or 0)) % span.step == 0
    return inside


def expert_number(snapshot: Snapshot, expert: Any) -> int:
    expert, count = plain(expert), snapshot.layout.experts
    if not is_integer(expert) or not 0 <= expert < count:
        raise UsageError(f"There is no expert {short(expert)}: the experts are 0 to {count - 1}.")
    return int(expert)


def require_room(asked: str, shape: Sequence[int], advice: str) -> None:
    if math.prod(shape) > MOST_CELLS:
        raise UsageError(
            f"{asked} needs a table of {' x '.join(f'{n:,}' for n in shape)} numbers, and the "
            f"limit is {MOST_CELLS:,}. {advice}"
        )
