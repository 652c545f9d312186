"""Which features go with which experts."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.features.rows import FeatureRows, check_feature_ids, used_slots
from lensvllm.analysis.routing import counting
from lensvllm.analysis.rows.blockwise import each_block
from lensvllm.analysis.rows.groups import Groups, ratio
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import integer

_CELLS_AT_A_TIME = 1 << 23


def expert_shares(rows: FeatureRows, features: Any, layer: Any) -> xr.DataArray:
    layers, among = _layers(rows, "experts()", layer), rows.numbers(features)
    snapshot, everything = rows.snapshot, Groups.of(rows.snapshot, None)
    shape = [len(among), len(layers), snapshot.layout.experts]
    arguments.require_room("experts()", shape, "Give features= or layer=, or use expert_pairs().")
    together = _together(rows, among, layers)
    active = together[:, 0].sum(-1) // snapshot.layout.top_k
    usual = everything.per_token(counting.visits(snapshot, everything, layers=layers))[0]
    result = everything.array(
        ratio(together, active[:, None, None])[None],
        {"feature": among, **counting.expert_dims(snapshot, layers)},
        "experts",
        "Of the tokens on which the feature is active, the share that visit the expert",
        snapshot.layout.top_k / snapshot.layout.experts,
    ).assign_coords(active=("feature", active), utilization=(("moe_layer", "expert"), usual))
    single = {"feature": features, "moe_layer": layer}
    return result.squeeze(
        [d for d, v in single.items() if arguments.is_integer(arguments.plain(v))]
    )


def expert_pairs(rows: FeatureRows, layer: Any, n: int, min_count: int) -> pd.DataFrame:
    layers = _layers(rows, "expert_pairs()", layer)
    n, min_count = integer(n, "n", 1), integer(min_count, "min_count", 1)
    snapshot, everything = rows.snapshot, Groups.of(rows.snapshot, None)
    active, total = rows.visits(everything)[0], len(rows.ids)
    if not len(common := np.flatnonzero(active >= min_count)):
        raise UsageError(
            f"No feature is active on min_count={min_count} rows. Lower it, or record more text."
        )
    usual = counting.visits(snapshot, everything, layers=layers)[0] / total
    step, tables = max(_CELLS_AT_A_TIME // usual.size, 1), []
    for among in np.split(common, range(step, len(common), step)):
        density = (active[among] / total)[:, None, None]
        both = _together(rows, among, layers)
        spread = np.sqrt(density * (1 - density) * usual * (1 - usual))
        correlation = np.where(spread > 0, ratio(both / total - density * usual, spread), 0)
        best = np.argpartition(-correlation.ravel(), min(n, correlation.size) - 1)[:n]
        feature, place, expert = at = np.unravel_index(best, correlation.shape)
        columns = {
            "feature": among[feature],
            "moe_layer": np.array(layers)[place],
            "expert": expert,
            "correlation": correlation[at],
            "active": active[among[feature]],
            "share": both[at] / active[among[feature]],
            "utilization": usual[place, expert],
        }
        tables.append(pd.DataFrame(columns))
    order = ["correlation", "feature", "moe_layer", "expert"]
    table = pd.concat(tables).sort_values(order, ascending=[False, True, True, True])
    table = table.head(n).reset_index(drop=True)
    meaning = "The features and experts that go together most"
    table.attrs = {"description": meaning, "chance": 0.0, "tokens": total}
    return table


def _layers(rows: FeatureRows, caller: str, layer: Any) -> list[int]:
    arguments.require(rows.snapshot, caller, "expert_ids")
    rows.require(caller)
    return arguments.layer_numbers(rows.snapshot, "moe_layer", layer)


def _together(rows: FeatureRows, among: np.ndarray, layers: list[int]) -> np.ndarray:
    """(feature, layer, expert): the rows that have both."""
    experts = rows.snapshot.layout.experts
    counts = np.zeros((len(among) + 1, len(layers) * experts), np.int64)
    work = partial(_block_pairs, rows.places(among), len(among), experts)
    for pairs in each_block(work, rows.ids, counting.routing(rows.snapshot, "expert_ids", layers)):
        counts[pairs.row, pairs.col] += pairs.data
    return counts[:-1].reshape(len(among), len(layers), experts)


def _block_pairs(
    places: np.ndarray, count: int, experts: int, features: np.ndarray, chosen: np.ndarray
) -> Any:
    from scipy import sparse

    def marks(columns: np.ndarray, width: int) -> Any:
        ends = np.arange(len(columns) + 1) * columns.shape[1]
        ones = np.ones(columns.size, np.int32)
        return sparse.csr_array((ones, columns.ravel(), ends), (len(columns), width))

    check_feature_ids(len(places) - 1, features)
    counting.check_expert_ids(chosen, experts)
    cells = chosen + np.arange(chosen.shape[1])[:, None] * experts
    active = marks(places[features[:, used_slots(features)]], count + 1)[:, :count]
    return (active.T @ marks(cells.reshape(len(cells), -1), chosen.shape[1] * experts)).tocoo()
