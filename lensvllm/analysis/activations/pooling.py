"""One vector a request."""

from __future__ import annotations

import math

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.analysis.rows.blockwise import sum_groups, sum_rows
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import choice
from lensvllm.plan.tokens import kept_positions
from lensvllm.store.snapshot import Snapshot

MOST_BYTES = 4 << 30
BATCH_CELLS = 1 << 23


def pool(snapshot: Snapshot, site: str, how: str) -> xr.DataArray:
    """See ``Trace.pool``."""
    layout = snapshot.layout
    site = layout.stored_name(site)
    arguments.require(snapshot, "pool()", site)
    rows = snapshot.rows[site]
    if choice(how, "how", ("mean", "last")) == "last":
        arguments.require_tokens(snapshot, "pool(how='last')")
    elif rows.dtype.kind != "f":
        advice = "trace.experts.counts(by='request')" if site == "expert_ids" else "how='last'"
        raise UsageError(f"pool() takes no mean of {site}, which holds ids or ranks. Use {advice}.")
    elif sae := layout.features_in(site):
        raise UsageError(
            f"pool() takes no mean of {site}, as a slot holds another feature in each row. Use "
            f"trace.features[{sae.name!r}].mean(by='request')."
        )
    requests = snapshot.requests.loc[snapshot.requests_with_rows]
    cells = math.prod(rows.shape[1:])
    if (size := len(requests) * cells * rows.dtype.itemsize) > MOST_BYTES:
        raise UsageError(
            f"pool() would return {size / 2**30:.1f} GiB, and the limit is {MOST_BYTES >> 30} GiB. "
            "Narrow the trace first, as in trace.select(layer=12).pool(...)."
        )
    lengths, values = requests["rows"].to_numpy(), rows.variable
    if how == "last":
        values, lengths = values[lengths.cumsum() - 1], np.ones_like(lengths)
    else:
        check_first_rows(snapshot, rows, "pool()'s means", snapshot.rows["request"].to_numpy())
    edges = np.append(0, lengths.cumsum())
    pooled = np.empty((len(requests), *rows.shape[1:]), rows.dtype)
    # In batches, so that the float64 sums stay small beside the result.
    step = max(BATCH_CELLS // cells, 1)
    for first in range(0, len(requests), step):
        own = lengths[first : first + step]
        codes = np.repeat(np.arange(len(own)), own)
        sums = sum_groups(sum_rows, codes, len(own), values[edges[first] : edges[first + len(own)]])
        pooled[first : first + step] = sums / own.reshape(-1, *[1] * (rows.ndim - 1))
    if layout.pooled:
        pairs = zip(requests["prompt_tokens"], requests["output_tokens"], strict=True)
        lengths = np.array([len(kept_positions(layout.tokens, *pair)) for pair in pairs])
    columns = ["prompt_index", "sample", *(name for name in snapshot.labels if name in requests)]
    return xr.DataArray(
        pooled,
        {
            "request": requests.index.to_numpy(),
            **{name: ("request", requests[name].to_numpy()) for name in columns},
            "tokens": ("request", lengths),
            **{dim: rows[dim].values for dim in rows.dims[1:] if dim in rows.coords},
        },
        ("request", *rows.dims[1:]),
        site,
        {"description": f"The {how} of each request's selected rows of {site}", "chance": math.nan},
    )
