"""When the first tokens of requests can decide a result, and the one warning that says so.

Most trained models make the first token an attention sink: an MLP gives it a vector tens to
thousands of times as long as any other token's, whatever the token is.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import xarray as xr

from lensvllm.errors import warn
from lensvllm.plan.sites import ROUTER
from lensvllm.store.snapshot import Snapshot

TIMES = 5
"""A first token is outlying if its vector is this many times as long as the others' median."""
SHARE = 0.2
"""It can decide a sum if it is outlying, and holds more than this share of that sum."""
_FIRST_ROWS, _OTHER_ROWS = 4, 28
"""How many rows of a trace are read. A sink is much the same in every request."""

Ratios = Mapping[int | None, float]
"""By layer: how many times as long a first token's vector is as the others' median."""


def warn_of_first_tokens(
    result: str, ratios: Ratios, fix: str, others: float = 0, power: int = 1
) -> bool:
    """Returns whether it warned.

    For a sum, ``others`` is how many rows go into it with each first token, and ``power`` is 2 if
    it adds up squares.
    """
    least = max(TIMES, (others * SHARE / (1 - SHARE)) ** (1 / power))
    if not (outlying := {layer: ratio for layer, ratio in ratios.items() if ratio >= least}):
        return False
    layer = max(outlying, key=outlying.__getitem__)
    place = "" if layer is None else f"in layer {layer}, "
    warn(
        f"First tokens can decide {result}: {place}their vectors are {ratios[layer]:,.0f} times as "
        f"long as other tokens', as an attention sink's are. {fix}"
    )
    return True


def check_first_rows(
    snapshot: Snapshot,
    rows: xr.DataArray,
    result: str,
    groups: np.ndarray | None = None,
    power: int = 1,
) -> bool:
    """For a sum over a trace's rows, or over each group of them. Returns whether it warned.

    ``rows`` is a site of the snapshot, unread. ``groups`` has each row's group, or -1. A group of
    first tokens alone is meant so.
    """
    site = snapshot.layout.site(str(rows.name))
    if snapshot.layout.pooled or site.is_read_out or site.name in ROUTER:
        return False
    is_first = snapshot.rows["position"].to_numpy() == 0
    groups = np.zeros(len(is_first), np.int8) if groups is None else groups
    is_first, is_other = is_first & (groups >= 0), ~is_first & (groups >= 0)
    firsts = np.bincount(groups[is_first])
    others = np.bincount(groups[is_other], minlength=len(firsts))[: len(firsts)]
    if not (is_mixed := (firsts > 0) & (others > 0)).any():
        return False
    layers = np.atleast_1d(rows[site.layer_dim]).tolist() if site.layer_dim else [None]

    def length(chosen: np.ndarray, count: int) -> np.ndarray:
        values = rows.variable[np.flatnonzero(chosen)[:count]].values
        values = values.reshape(len(values), len(layers), -1)
        return np.median(np.einsum("tlh,tlh->tl", values, values, dtype=np.float64) ** 0.5, 0)

    each = zip(layers, length(is_first, _FIRST_ROWS), length(is_other, _OTHER_ROWS), strict=True)
    ratios = {layer: first / other for layer, first, other in each if 0 < other < np.inf}
    fix = "Leave them out with trace.select(position=slice(1, None))."
    fewest = (others[is_mixed] / firsts[is_mixed]).min()
    return warn_of_first_tokens(result, ratios, fix, fewest, power)
