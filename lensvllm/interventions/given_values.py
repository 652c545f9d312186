"""The values of a ``Patch`` that is given an array in the place of a trace."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.interventions.classes import Patch
from lensvllm.interventions.targets import MOST_PATCH_BYTES, Share, Target, too_large
from lensvllm.plan.sites import LAYER_DIMS, Place
from lensvllm.plan.vectors import as_array, shape_of

_SOURCE = "Patch's source, unless it is a Trace,"


def given_values(
    given: Patch, places: list[Place], shape: tuple[int, ...], units: list[int] | None
) -> tuple[np.ndarray, Target]:
    """(place, row, width), and where the rows go. ``units`` are the heads or neurons, in order."""
    if given.source_requests is not None or given.source_positions is not None:
        raise UsageError("An array has no source_requests or source_positions. Index it instead.")
    source, width = given.source, math.prod(shape)
    if isinstance(source, xr.Dataset):
        raise WrongTypeError(
            "Patch takes one site's array, or values from a Trace, not from a Dataset."
        )
    dim = next((dim for dim in getattr(source, "dims", ()) if dim in LAYER_DIMS), None)
    if dim is not None:
        layers = [layer for _, layer in places]
        if dim not in source.coords or not set(layers) <= set(source[dim].values.tolist()):
            raise UsageError(f"Patch's array lacks some of the layers {layers}. Select by {dim}.")
        source = source.sel({dim: layers}).transpose(dim, ...)
    found = shape_of(source, _SOURCE)[dim is not None :]
    forms = [shape, (width,)]
    if units:
        forms += [(len(units), *shape[1:]), *[shape[1:]] * (len(units) == 1)]
    readings = {
        (found[0] if has_rows else None, math.prod(form) < width)
        for form in forms
        for has_rows in (False, True)
        if found[has_rows:] == form and len(found) == len(form) + has_rows
    }
    readings -= {(1, own) for rows, own in readings if rows is None}
    is_unclear = dim is None and len(places) > 1 and any(rows for rows, _ in readings)
    if len(readings) != 1 or is_unclear or 0 in found:
        raise UsageError(
            f"Patch's array has shape {found}, and one row of {places[0][0]} has {shape}. Give one "
            "row, or one for each position. Several layers share one row, or take an xarray with "
            "a layer coordinate."
        )
    ((count, is_units),) = readings
    if units and len(units) == shape[0] and units != sorted(units):
        raise UsageError(
            "Patch names every head or neuron, out of order, so the order of its array is unclear. "
            "Name them in ascending order, and sort the array to match."
        )
    if (size := 4 * len(places) * (count or 1) * width) > MOST_PATCH_BYTES:
        raise too_large(size)
    read = as_array(source, _SOURCE).reshape(len(places) if dim else 1, count or 1, -1)
    values = np.zeros((len(places), count or 1, shape[0], width // shape[0]), np.float32)
    values[:, :, units if is_units else slice(None)] = read.reshape(
        *read.shape[:2], -1, values.shape[3]
    )
    return values.reshape(*values.shape[:2], width), _target(given, source, count)


def _target(given: Patch, source: Any, count: int | None) -> Target:
    target, positions = Target.of(given, pairs_positions=count is not None), None
    if count is not None and given.positions is None:
        has_own = "position" in getattr(source, "coords", ()) and source["position"].ndim == 1
        positions = source["position"].values.astype(np.int64) if has_own else np.arange(count)
        if len(set(positions.tolist())) < count or positions.min() < 0:
            raise UsageError("Patch's array has a position twice. Give the rows of one request.")
    return replace(target, share_of=lambda request: Share(0, count, positions))
