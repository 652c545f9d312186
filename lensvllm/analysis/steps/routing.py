"""Which experts each engine step read, and how evenly it loaded the ranks that hold them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lensvllm.analysis.routing.expert_parallel import rank_load
from lensvllm.analysis.routing.load import counts
from lensvllm.store.snapshot import Snapshot

_CELLS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class StepRouting:
    """What the stored rows show. Arrays have a line for each step."""

    rows: np.ndarray
    """How many of the step's rows have their routing stored."""
    experts: dict[int, np.ndarray]
    """For each recorded layer, how many experts those rows visit."""
    busiest: np.ndarray
    """The (row, expert) pairs of each layer's busiest rank, summed over the recorded layers."""


def step_routing(snapshot: Snapshot, steps: pd.Index, ranks: int, placement: str) -> StepRouting:
    """``steps`` ascend. ``ranks`` is the number of devices among which experts are dealt out."""
    layout, rows = snapshot.layout, np.zeros(len(steps), np.int64)
    if "expert_ids" not in layout.sites or layout.pooled:
        return StepRouting(rows, {}, np.zeros(len(steps)))
    experts = np.zeros((len(layout.moe_layers), len(steps)), np.int32)
    busiest = np.zeros(len(steps))
    places = steps.get_indexer(snapshot.rows["step"].values)
    order = np.argsort(places, kind="stable")
    # A table of every step, layer and expert would not fit in memory.
    stride = max(_CELLS_AT_ONCE // (len(layout.moe_layers) * layout.experts), 1)
    cuts = np.searchsorted(places[order], np.arange(0, len(steps) + stride, stride))
    for own in np.split(order, cuts)[1:]:
        if not len(own):
            continue
        part = snapshot.take(np.sort(own), snapshot.requests.index.to_numpy())
        visits = counts(part, "step", False)
        at = steps.get_indexer(visits["step"].values)
        rows[at] = visits["tokens"].values
        experts[:, at] = (visits.values > 0).sum(-1).T
        if ranks > 1:
            busiest[at] = rank_load(part, ranks, placement, "step").values.max(-1).sum(-1)
    return StepRouting(rows, dict(zip(layout.moe_layers, experts, strict=True)), busiest)
