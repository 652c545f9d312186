"""Measures of activation vectors: their lengths, angles, channels and projections."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.analysis.rows.blockwise import each_block
from lensvllm.analysis.rows.groups import By, Groups, ratio
from lensvllm.analysis.rows.per_row import layer_dims, per_row
from lensvllm.errors import UsageError
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import number, short
from lensvllm.plan.layers import Layers
from lensvllm.plan.sites import ROUTER
from lensvllm.plan.vectors import as_array, not_by_layer, shape_of
from lensvllm.store.snapshot import Snapshot


def vectors(
    snapshot: Snapshot, caller: str, site: str, layer: Any = None, by_head: bool = False
) -> xr.DataArray:
    """An activation site, unread. A single layer loses its dimension, as with ``sel``."""
    arguments.require(snapshot, caller, site)
    kind = snapshot.layout.site(site)
    if sae := snapshot.layout.features_in(site):
        raise UsageError(
            f"{caller} takes an activation site, and {site} holds features by slot. Use "
            f"trace.features[{sae.name!r}].contrast(by), or its dense() to fit a model of your own."
        )
    if not arguments.is_activation(kind):
        is_routing = site in ROUTER
        raise UsageError(
            f"{caller} takes an activation site, such as site='resid_post', and {site} "
            + ("is routing: see trace.experts." if is_routing else "holds no vectors of channels.")
            + f" Read it as trace.dataset[{site!r}]." * (not is_routing)
        )
    if len(kind.vector_dims) > 1 and not by_head:
        raise UsageError(
            f"{caller} takes one vector a token and layer, and {site} has one for each head. Use "
            f"trace.activations.norms() or outlier_channels(), or trace.dataset[{site!r}]."
        )
    rows = snapshot.rows[site]
    if layer is None:
        return rows
    if (dim := kind.layer_dim) is None:
        raise UsageError(f"{site} has no layers. Leave out layer={short(layer)}.")
    layer = arguments.plain(layer)
    layers = arguments.layer_numbers(snapshot, dim, layer)
    return rows.sel({dim: layers[0] if arguments.is_integer(layer) else layers})


def norms(
    snapshot: Snapshot,
    site: str = "resid_post",
    *,
    layer: Layers = None,
    by: By = None,
    layers: Layers = NOT_GIVEN,
) -> xr.DataArray:
    """Lazy (token, layer): each vector's Euclidean length. With ``by``, each group's mean.

    >>> trace.activations.norms(by="position")
    """
    layer = one_spelling(layer, layers)
    rows = vectors(snapshot, "norms()", site, layer, by_head=True)
    meaning = f"The Euclidean length of {site}"
    return per_row(snapshot, rows, vector_lengths, by, "norm", meaning, math.nan)


def layer_similarity(
    snapshot: Snapshot, site: str = "resid_post", *, center: bool = False, by: By = None
) -> xr.DataArray:
    """(layer, other_layer): the mean over tokens of the cosine between two layers' vectors.

    ``center`` first subtracts each layer's mean over all selected rows.

    >>> trace.activations.layer_similarity(center=True)
    """
    rows = vectors(snapshot, "layer_similarity()", site)
    if rows.ndim == 2:
        raise UsageError(f"{site} has no layers to compare. Give site='resid_post'.")
    ((dim, layers),) = layer_dims(rows).items()
    groups = Groups.of(snapshot, by, [len(layers), len(layers)])
    if center:
        check_first_rows(snapshot, rows, "the means that center=True subtracts")
    origin = Groups.of(snapshot, None).mean(np.asarray, rows.variable)[0] if center else None
    return groups.array(
        groups.mean(partial(_cosines, origin), rows.variable),
        {dim: layers, "other_layer": layers},
        "layer_similarity",
        f"The mean cosine between a token's {'centred ' * center}{site} in two layers",
        0.0,
    )


def outlier_channels(
    snapshot: Snapshot, site: str = "resid_post", *, above: float = 6.0
) -> xr.Dataset:
    """(layer, hidden): each channel's ``rms``, its ``ratio`` to the median one, and ``peak``.

    ``outlier`` marks ratios of at least ``above``. ``peak_request`` and ``peak_position``
    say where the largest magnitude lies.

    >>> trace.activations.outlier_channels().to_dataframe().query("outlier")
    """
    rows = vectors(snapshot, "outlier_channels()", site, by_head=True)
    above = number(above, "above", 0, finite=False)
    check_first_rows(snapshot, rows, "which channels are outliers", power=2)
    found = reduce(_Channels.merge, each_block(_Channels.of, rows.variable, np.arange(len(rows))))
    rms = np.sqrt(found.squares / len(rows))
    multiple = ratio(rms, np.median(rms, -1, keepdims=True))
    request, position = (snapshot.rows[n].values[found.peak_row] for n in ("request", "position"))
    variables = {
        "rms": (rms, "The channel's root mean square over tokens"),
        "ratio": (multiple, "The rms as a multiple of the layer's median channel's"),
        "outlier": (multiple >= above, f"The ratio is at least {above:g}"),
        "peak": (found.peak, "The channel's largest magnitude"),
        "peak_request": (request, "The request in which the peak lies"),
        "peak_position": (position, "The position at which the peak lies"),
    }
    return xr.Dataset(
        {name: (rows.dims[1:], v, {"description": text}) for name, (v, text) in variables.items()},
        {**layer_dims(rows), rows.dims[-1]: np.arange(rows.shape[-1])},
        {"description": f"The size of each channel of {site}", "chance": 1.0, "tokens": len(rows)},
    )


def project(
    snapshot: Snapshot,
    direction: Any,
    layer: Layers = None,
    *,
    site: str = "resid_post",
    cosine: bool = False,
    by: By = None,
    layers: Layers = NOT_GIVEN,
) -> xr.DataArray:
    """Lazy (token, layer): each vector's signed length along a direction, or the ``cosine``.

    The direction is one vector or one for each layer, and is scaled to length 1. One that
    carries a ``layer`` coordinate gives the default layers. With ``by``, each group's mean.

    >>> means = trace.pool().groupby("domain").mean()
    >>> direction = means.sel(domain="code") - means.sel(domain="prose")
    >>> trace.activations.project(direction, by="domain")
    """
    layer = one_spelling(layer, layers)
    arguments.require(snapshot, "project()", site)
    dim = snapshot.layout.site(site).layer_dim
    if layer is None and isinstance(direction, xr.DataArray) and dim in direction.coords:
        layer = direction[dim].values
    rows = vectors(snapshot, "project()", site, layer)
    unit = _unit_direction(direction, rows, dim)
    name = "cosine" if cosine else "projection"
    meaning = f"The {name} of {site} {'with' if cosine else 'on'} the unit direction"
    return per_row(snapshot, rows, partial(_projections, cosine), by, name, meaning, 0.0, unit)


def _unit_direction(direction: Any, rows: xr.DataArray, dim: str | None) -> np.ndarray:
    """Of the shape of one row."""
    if isinstance(direction, xr.DataArray) and dim in direction.dims:
        try:
            direction = direction.sel({dim: rows[dim].values}).transpose(..., rows.dims[-1])
        except (KeyError, ValueError):
            raise UsageError(
                f"The direction must have a {rows.dims[-1]!r} dimension and layers "
                f"{rows[dim].values}. Give layer=, or pick one layer's direction with .sel()."
            ) from None
    if (shape := shape_of(direction, "direction")) not in (rows.shape[-1:], rows.shape[1:]):
        shapes = dict.fromkeys(map(str, (rows.shape[-1:], rows.shape[1:])))
        raise UsageError(
            f"The direction has shape {shape}, and {rows.name} needs {' or '.join(shapes)}: "
            "one vector, or one for each layer."
        )
    if isinstance(direction, xr.DataArray) and direction.ndim > 1 and dim not in direction.dims:
        raise not_by_layer("The direction", direction.dims[0], dim)
    values = as_array(direction, "direction", np.float64, finite=False)
    lengths = vector_lengths(values)[..., None]
    if not (np.isfinite(lengths) & (lengths > 0)).all():
        raise UsageError("The direction is zero, or holds NaN or infinity. Give one with a length.")
    return np.broadcast_to(values / lengths, rows.shape[1:])


def vector_lengths(block: np.ndarray) -> np.ndarray:
    # In float64, because the square of a large activation overflows float32.
    return np.sqrt(np.einsum("...h,...h->...", block, block, dtype=np.float64))


def unit_vectors(block: np.ndarray) -> np.ndarray:
    """Each vector at length 1; a zero vector stays zero."""
    lengths = vector_lengths(block)[..., None]
    return block / np.where(lengths == 0, 1, lengths)


def _cosines(origin: np.ndarray | None, block: np.ndarray) -> np.ndarray:
    pieces = np.array_split(block, min(len(block), 8))
    units = (unit_vectors(piece if origin is None else piece - origin) for piece in pieces)
    return np.concatenate([unit @ unit.swapaxes(1, 2) for unit in units])


def _projections(cosine: bool, block: np.ndarray, unit: np.ndarray) -> np.ndarray:
    products = np.einsum("...h,...h->...", block, unit, dtype=np.float64)
    return ratio(products, vector_lengths(block)) if cosine else products


class _Channels(NamedTuple):
    squares: np.ndarray
    peak: np.ndarray
    peak_row: np.ndarray

    @classmethod
    def of(cls, block: np.ndarray, rows: np.ndarray) -> _Channels:
        sizes = np.abs(block)
        squares = np.einsum("t...,t...->...", block, block, dtype=np.float64)
        return cls(squares, sizes.max(0), rows[sizes.argmax(0)])

    def merge(self, other: _Channels) -> _Channels:
        is_later = (other.peak > self.peak) | (np.isnan(other.peak) & ~np.isnan(self.peak))
        return _Channels(
            self.squares + other.squares,
            np.maximum(self.peak, other.peak),
            np.where(is_later, other.peak_row, self.peak_row),
        )
