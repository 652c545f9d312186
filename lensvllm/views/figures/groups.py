"""``by=`` in figures: a facet, line or colour for each group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

import pandas as pd
import xarray as xr

from lensvllm.errors import UsageError
from lensvllm.store.snapshot import Snapshot

By = str | Sequence[str] | None


def require_few(snapshot: Snapshot, by: By, most: int) -> None:
    """Refuse more groups than can be told apart, before any site is read."""
    names = [by] if isinstance(by, str) else by if isinstance(by, Sequence) else []
    rows = snapshot.rows
    # The analysis names what is wrong with any other name.
    known = [
        n for n in names if isinstance(n, str) and n in rows.coords and "token" in rows[n].dims
    ]
    groups = math.prod(pd.Series(rows[name].to_numpy()).nunique() for name in known)
    if groups > most:
        raise UsageError(
            f"by={by!r} makes {groups:,} groups, and this figure shows at most {most}. Narrow the "
            f"trace first with trace.select({known[0]}=[...]), or use a coarser label."
        )


def split(array: xr.DataArray, keep: Sequence[str]) -> dict[str, xr.DataArray]:
    """The array for each group that has rows, by its name; ``""`` where there are no groups."""
    dims = [dim for dim in array.dims if dim not in keep]
    parts = {}
    for places in product(*(range(array.sizes[dim]) for dim in dims)):
        part = array.isel(dict(zip(dims, places, strict=True)))
        values = [part[dim].item() for dim in dims]
        if not dims or part.notnull().any():
            parts[", ".join(map(str, values))] = part
    return parts
