"""``explore(color=)``: the user's own numbers for each token, as a coloring."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.rows.select import along_rows
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import short
from lensvllm.plan.sites import LAYER_DIMS
from lensvllm.views.explorer.colorings import Sample
from lensvllm.views.explorer.passages import Passages
from lensvllm.views.explorer.scalar_sites import MOST_COLUMNS
from lensvllm.views.explorer.value_colorings import ScalarColoring
from lensvllm.views.markup import shorten, visible


class GivenColoring(ScalarColoring):
    """Signed values are coloured around zero, since that is where a score changes its mind."""

    def __init__(self, passages: Passages, given: Any) -> None:
        values = _read(passages, given)
        layer = next((dim for dim in values.dims if dim in LAYER_DIMS), None)
        others = [dim for dim in values.dims if dim not in ("token", layer)]
        if len(others) > 1 or not values.size or (others and len(values[others[0]]) > MOST_COLUMNS):
            raise UsageError(
                f"color= has dimensions {dict(values.sizes)}. Beside token and layer it may have "
                f"one, of up to {MOST_COLUMNS}. Narrow it with .sel(...)."
            )
        if layer is not None and layer not in values.coords:
            raise UsageError(f"color= needs the numbers of its layers, as a coordinate {layer}.")
        values = values if layer is None else values.sortby(layer)
        self.title, self.noun = str(values.name or "color"), str(others[0]) if others else "value"
        names = values[others[0]].values if others else [self.title]
        self.name, self.names = "color", [shorten(visible(name), 24) for name in names]
        self.has_layers, self.columns = layer is not None, list(range(len(names)))
        self._values = values.variable.set_dims([layer or "layer", "token", *(others or ["value"])])
        layers = (0,) if layer is None else tuple(values[layer].values.tolist())
        self._start(passages, layers, 4 * len(layers) * len(names))

    def read(self, rows: np.ndarray, layers: slice = slice(None)) -> Sample:
        return Sample(rows, self._values[layers, rows].to_numpy().astype(np.float32))

    def centre(self, values: np.ndarray) -> float:
        return 0.0 if self.is_around_zero else super().centre(values)

    @cached_property
    def is_around_zero(self) -> bool:
        return bool((self.base.values < 0).any() and (self.base.values > 0).any())


def _read(passages: Passages, given: Any) -> xr.DataArray:
    snapshot = passages.snapshot
    if isinstance(given, str) and given in snapshot.rows.coords:
        given = snapshot.rows[given]
    if isinstance(given, pd.Series):
        given = xr.DataArray(along_rows(snapshot, given, "color="), dims="token", name=given.name)
    if isinstance(given, np.ndarray) and given.ndim == 1:
        given = xr.DataArray(given, dims="token")
    if not isinstance(given, xr.DataArray) or given.dtype.kind not in "biuf":
        raise WrongTypeError(
            f"color={short(given)} must be an array of numbers along token, such as "
            "probes.scores(trace), or the name of a label of numbers."
        )
    if given.sizes.get("token") != passages.size:
        raise UsageError(
            f"color= needs a value for each of the {passages.size:,} rows, along token, and has "
            f"dimensions {dict(given.sizes)}. Compute it from this same selection."
        )
    rows = given["token"].drop_vars("token", errors="ignore")
    along_rows(snapshot, rows, "color=")
    return given
