"""What hooks saved, as labelled arrays."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import xarray as xr

from lensvllm.errors import HookError
from lensvllm.store.saved import COLUMNS, Saved


def labelled(saved: Saved) -> dict[str, xr.DataArray]:
    by_name: dict[str, Saved] = defaultdict(dict)
    for kind, table in saved.items():
        by_name[kind.name][kind] = table
    return {name: _result(name, tables) for name, tables in by_name.items()}


def _result(name: str, tables: Saved) -> xr.DataArray:
    # Each worker has checked its own, but pipeline stages and runs may still disagree.
    if len(shapes := {kind.shape for kind in tables}) > 1:
        raise HookError(
            f"{name!r} was saved with rows of shapes {sorted(shapes)}. Use a name for each."
        )
    sites = list(dict.fromkeys(kind.site for kind in tables))
    request, position, token_id, layer, values = (
        np.concatenate([table[column] for table in tables.values()])
        for column in (*COLUMNS, "values")
    )
    lengths = [len(table["request"]) for table in tables.values()]
    site = np.repeat([sites.index(kind.site) for kind in tables], lengths)
    layers, layer_place = np.unique(layer.clip(0).astype(np.int64), return_inverse=True)
    _, first, row = np.unique(request << 32 | position, return_index=True, return_inverse=True)
    cells = len(first), len(sites), len(layers)
    shape, is_whole = (*cells, *values.shape[1:]), len(values) == np.prod(cells)
    dtype = values.dtype if is_whole or values.dtype.kind in "fc" else np.float64
    table = np.empty(shape, dtype) if is_whole else np.full(shape, np.nan, dtype)
    table[row, site, layer_place] = values
    of_rows = {"request": request, "position": position, "token_id": token_id}
    result = xr.DataArray(
        table,
        {"site": sites, "layer": layers}
        | {label: ("token", column[first].astype(np.int64)) for label, column in of_rows.items()},
        ("token", "site", "layer", *(f"{name}_{axis}" for axis in range(values.ndim - 1))),
        name,
    )
    needless = {"site": len(sites) == 1, "layer": bool((layer < 0).all())}
    return result.isel({dim: 0 for dim in needless if needless[dim]}, drop=True)
