"""Counting which experts the rows visit: the inner loop of most routing measures."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from lensvllm.analysis.rows.groups import Groups
from lensvllm.errors import DamagedStoreError
from lensvllm.store.snapshot import Snapshot

# numpy counts through 64-bit indexes; this many of them stay in the processor's cache.
_PIECE = 1 << 17


def routing(snapshot: Snapshot, site: str, layers: Sequence[int] | None = None) -> xr.Variable:
    """A routing site, unread, for all MoE layers or for the given ones."""
    whole, recorded = snapshot.rows.variables[site], snapshot.layout.moe_layers
    if layers is None or tuple(layers) == recorded:
        return whole
    places = np.searchsorted(recorded, layers)
    is_run = (np.diff(places) == 1).all()
    return whole[:, slice(places[0], places[-1] + 1) if is_run else places]


def expert_dims(
    snapshot: Snapshot, layers: Sequence[int] | None = None
) -> dict[str, Sequence[int]]:
    layout = snapshot.layout
    return {"moe_layer": layers or layout.moe_layers, "expert": range(layout.experts)}


def visits(
    snapshot: Snapshot, groups: Groups, weighted: bool = False, layers: Sequence[int] | None = None
) -> np.ndarray:
    """(group, layer, expert): how many rows visit the expert, or the sum of their weights."""
    sites = ("expert_ids", "expert_weights") if weighted else ("expert_ids",)
    inputs = [routing(snapshot, site, layers) for site in sites]
    return groups.sum(partial(count_visits, snapshot.layout.experts), *inputs)


def count_visits(
    experts: int, codes: np.ndarray, groups: int, ids: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """``visits`` for one block."""
    check_expert_ids(ids, experts)
    rows, layers, slots = ids.shape
    cells = layers * experts
    sums = np.zeros(groups * cells, np.int64 if weights is None else np.float64)
    offsets = np.repeat(np.arange(layers) * experts, slots)
    step = max(_PIECE // (layers * slots), 1)
    for at in range(0, rows, step):
        part = slice(at, at + step)
        index = ids[part].reshape(-1, layers * slots) + offsets
        amounts = None if weights is None else weights[part].astype(np.float64).ravel()
        first, last = codes[part].min(), codes[part].max()
        if first < last:
            index += (codes[part, None] - first) * cells
        reached = sums[first * cells : (last + 1) * cells]
        if len(reached) <= index.size:
            reached += np.bincount(index.ravel(), amounts, len(reached))
        else:
            np.add.at(reached, index.ravel(), 1 if amounts is None else amounts)
    return sums.reshape(groups, layers, experts)


def check_expert_ids(ids: np.ndarray, experts: int) -> None:
    """An id out of range would otherwise be counted for an expert of the next layer."""
    if ids.min() < 0 or ids.max() >= experts:
        raise DamagedStoreError(
            f"expert_ids holds values from {ids.min()} to {ids.max()}, and the experts are 0 to "
            f"{experts - 1}. Run trace.verify(), or capture again."
        )
