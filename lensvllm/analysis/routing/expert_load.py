"""How much each expert is used, and how evenly."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import require
from lensvllm.analysis.routing.counting import expert_dims, visits
from lensvllm.analysis.rows.groups import By, Groups, ratio
from lensvllm.plan.arguments import number
from lensvllm.store.snapshot import Snapshot


def counts(snapshot: Snapshot, by: By = None, weighted: bool = False) -> xr.DataArray:
    """(moe_layer, expert): how many tokens visit each expert, or the sum of their weights.

    >>> trace.experts.counts(by="role")
    """
    groups, sums = _visits(snapshot, "counts()", by, weighted)
    meaning = "The sum of the expert's weights" if weighted else "How many tokens visit the expert"
    chance = groups.per_group(sums.mean((1, 2)))
    return groups.array(sums, expert_dims(snapshot), "counts", meaning, chance)


def utilization(snapshot: Snapshot, by: By = None, weighted: bool = False) -> xr.DataArray:
    """(moe_layer, expert): the share of tokens that visit each expert; chance is k/E.

    ``weighted`` gives the expert's share of the layer's mixing weight; chance is 1/E.

    >>> trace.experts.utilization(by="domain").sel(domain="code")
    """
    groups, sums = _visits(snapshot, "utilization()", by, weighted)
    layout = snapshot.layout
    if weighted:
        shares, chance = ratio(sums, sums.sum(-1, keepdims=True)), 1 / layout.experts
        meaning = "The expert's share of its layer's mixing weight"
    else:
        shares, chance = groups.per_token(sums), layout.top_k / layout.experts
        meaning = "The share of tokens that visit the expert"
    return groups.array(shares, expert_dims(snapshot), "utilization", meaning, chance)


def dead(snapshot: Snapshot, by: By = None, *, below: float = 0.0) -> pd.DataFrame:
    """One line for each expert that no token visits, or at most ``below`` times chance.

    >>> trace.experts.dead(below=0.05)
    """
    below = number(below, "below", 0, finite=False)
    table = _table(snapshot, "dead()", by)
    table = table[table["lift"] <= below].sort_values("lift", kind="stable")
    table.attrs["description"] = f"Experts used at most {below:g} times as often as by chance"
    return table.reset_index(drop=True)


def overloaded(snapshot: Snapshot, by: By = None, *, above: float = 2.0) -> pd.DataFrame:
    """One line for each expert with at least ``above`` times the mean load, busiest first.

    >>> trace.experts.overloaded(above=3)
    """
    above = number(above, "above", 0, finite=False)
    table = _table(snapshot, "overloaded()", by)
    table = table[table["lift"] >= above].sort_values("lift", ascending=False, kind="stable")
    table.attrs["description"] = f"Experts used at least {above:g} times as often as by chance"
    return table.reset_index(drop=True)


def max_violation(snapshot: Snapshot, by: By = None) -> xr.DataArray:
    """(moe_layer): MaxVio, (largest load - mean load) / mean load; chance tends to 0.

    ``attrs["noise"]`` is about what random routing gives for this many tokens.

    >>> trace.experts.max_violation(by="domain")
    """
    groups, sums = _visits(snapshot, "max_violation()", by, False)
    layout = snapshot.layout
    return groups.array(
        ratio(sums.max(-1), sums.mean(-1)) - 1,
        {"moe_layer": layout.moe_layers},
        "max_violation",
        "MaxVio: (largest load - mean load) / mean load, over the layer's experts",
        0.0,
    ).assign_attrs(
        noise=groups.per_group(random_excess(snapshot, layout.experts, groups.tokens)),
    )


def random_excess(snapshot: Snapshot, bins: int, tokens: np.ndarray) -> np.ndarray:
    """Roughly how far the fullest of equal bins of experts exceeds the mean by luck alone."""
    experts, chosen = snapshot.layout.experts, snapshot.layout.top_k
    # A token draws without replacement; Blom's formula gives the mean of the largest normal.
    variance = ratio(bins * (experts - chosen) / max(experts - 1, 1), chosen * tokens)
    largest = NormalDist().inv_cdf((bins - 0.375) / (bins + 0.25))
    return largest * np.sqrt(np.where(tokens > 0, variance, np.nan))


def _visits(snapshot: Snapshot, caller: str, by: By, weighted: bool) -> tuple[Groups, np.ndarray]:
    require(snapshot, caller, "expert_ids", *(["expert_weights"] if weighted else []))
    groups = Groups.of(snapshot, by, snapshot.layout.shape("router_logits"))
    return groups, visits(snapshot, groups, weighted)


def _table(snapshot: Snapshot, caller: str, by: By) -> pd.DataFrame:
    groups, sums = _visits(snapshot, caller, by, False)
    layout = snapshot.layout
    array = groups.array(sums, expert_dims(snapshot), "visits", "", layout.top_k / layout.experts)
    table = array.to_series().reset_index()
    table["tokens"] = np.repeat(groups.tokens, sums[0].size)
    table["utilization"] = table["visits"] / table["tokens"]
    # In integers up to the one division, so that exactly twice chance is exactly 2.
    table["lift"] = table["visits"] * layout.experts / (table["tokens"] * layout.top_k)
    table.attrs = array.attrs
    return table
