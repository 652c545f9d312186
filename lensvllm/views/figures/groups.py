"""``by=`` in figures: a facet, line or colour for each group."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

import xarray as xr

from lensvllm.analysis.rows.groups import By, CodedValues, names_in
from lensvllm.errors import UsageError
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.markup import for_plotly, value_word


def require_few(snapshot: Snapshot, by: By, most: int) -> None:
    """Refuse more groups than can be told apart, before any site is read."""
    known = names_in(by)
    groups = math.prod(len(CodedValues.of_rows(snapshot, n).values) for n in known)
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
        values = [value_word(str(dim), part[dim].item()) for dim in dims]
        if not dims or part.notnull().any():
            parts[", ".join(values)] = part
    return parts


def by_words(by: By) -> str:
    """The end of a title, as plotly markup."""
    return f" by {for_plotly(by if isinstance(by, str) else ' and '.join(by))}" if by else ""
