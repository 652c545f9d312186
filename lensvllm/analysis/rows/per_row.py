"""A measure of each row's vectors: lazily for every row, or as each group's mean."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import xarray as xr

from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.analysis.rows.groups import By, Groups
from lensvllm.store.snapshot import Snapshot


def per_row(
    snapshot: Snapshot,
    rows: xr.DataArray,
    function: Callable[..., np.ndarray],
    by: By,
    name: str,
    meaning: str,
    chance: float,
    *others: np.ndarray,
) -> xr.DataArray:
    """``function`` reduces the last dimension of ``rows``. ``others`` have the shape of one row."""
    if by is not None:
        groups = Groups.of(snapshot, by, rows.shape[1:-1])
        if name != "cosine":
            check_first_rows(snapshot, rows, f"a group's mean {name}", groups.codes)
        means = groups.mean(lambda block: function(block, *others), rows.variable)
        return groups.array(means, layer_dims(rows), name, f"{meaning} (mean)", chance)
    lazy = snapshot.chunked(rows.to_dataset())[str(rows.name)]
    values = xr.apply_ufunc(
        function,
        lazy.variable,
        *(xr.Variable(rows.dims[1:], other) for other in others),
        input_core_dims=[rows.dims[-1:]] * (1 + len(others)),
        dask="parallelized",
        output_dtypes=[np.float64],
    )
    result = lazy.isel({rows.dims[-1]: 0}, drop=True).copy(data=values.data, deep=False)
    result.attrs = {"description": meaning, "chance": chance}
    return result.rename(name)


def layer_dims(rows: xr.DataArray) -> dict[str, np.ndarray]:
    """The labels of all dimensions between the token and the channel: layers, and any heads."""
    return {str(dim): rows[dim].values for dim in rows.dims[1:-1]}
