"""How often features are active, and in which groups of rows."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.features.rows import FeatureRows, check_feature_ids
from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.analysis.rows.groups import By, Groups
from lensvllm.analysis.shares import Resampling, against_the_others, require_groups
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import integer

_DENSE_ROWS, _DENSE_FEATURES = 1 << 11, 1 << 12


def dense(rows: FeatureRows, features: Any) -> xr.DataArray:
    import dask.array as da

    among, names = rows.numbers(features), rows.about.arrays
    if len(rows.ids):
        rows.require("dense()")
    lazy = rows.snapshot.rows[[names.ids, names.values]]
    ids, values = (lazy[name].variable.chunk({"token": _DENSE_ROWS}).data for name in names[:2])
    data = da.blockwise(
        partial(_dense_block, rows.size),
        "tf",
        *(ids, "ts", values, "ts", da.from_array(among, _DENSE_FEATURES), "f"),
        concatenate=True,
        meta=np.empty((0, 0), np.float32),
    )
    coords = {name: one for name, one in lazy.coords.items() if one.dims == ("token",)}
    attrs = {"description": f"The activations of the features {rows.about.name!r}"}
    result = xr.DataArray(data, {**coords, "feature": among}, ("token", "feature"), None, attrs)
    result = result.rename(rows.about.name)
    return result.squeeze("feature") if arguments.is_integer(arguments.plain(features)) else result


def mean_over_rows(rows: FeatureRows, caller: str, by: By, weighted: bool) -> xr.DataArray:
    """The density, or the mean activation."""
    rows.require(f"{caller}()")
    groups = Groups.of(rows.snapshot, by, [rows.size])
    if weighted:
        values = rows.snapshot.rows[rows.about.arrays.values]
        check_first_rows(rows.snapshot, values, "the mean activations", groups.codes)
    means = groups.per_token(rows.visits(groups, weighted))
    meaning = "The share of tokens on which the feature is active"
    if weighted:
        meaning = "The feature's mean activation, with 0 where it is not active"
    chance = groups.per_group(means.mean(1))
    return groups.array(means, {"feature": range(rows.size)}, caller, meaning, chance)


def contrast(
    rows: FeatureRows, by: By, n: int, confidence: float, resamples: int, seed: int
) -> pd.DataFrame:
    rows.require("contrast()")
    require_groups("contrast", by)
    n, resampling = integer(n, "n", 1), Resampling.of(confidence, resamples, seed)
    groups = Groups.of(rows.snapshot, by, [rows.size])
    if len(present := np.flatnonzero(groups.tokens)) < 2:
        raise UsageError(f"by={by!r} makes one group of these rows. Give a label with two values.")
    density = groups.per_token(rows.visits(groups))
    gaps = against_the_others(density, density, density)[0]
    best = np.argsort(-gaps[present], axis=1, kind="stable")[:, :n]
    # Resampling all of a million features would take minutes.
    among = np.unique(best)

    def count(bundles: Groups) -> np.ndarray:
        return rows.visits(bundles, among=among)[:, None]

    advice = "Use fewer groups or resamples, or a smaller n=."
    shares = resampling.shares(rows.snapshot, groups, (1, len(among)), count, advice)
    _, low, high = against_the_others(shares.share[:, 0], shares.low[:, 0], shares.high[:, 0])
    group, feature = present.repeat(best.shape[1]), best.ravel()
    places, own = np.unravel_index(group, groups.shape), among.searchsorted(feature)
    columns = {
        "feature": feature,
        "density": density[group, feature],
        "others": (density - gaps)[group, feature],
        "contrast": gaps[group, feature],
        "contrast_low": low[group, own],
        "contrast_high": high[group, own],
    }
    labels = [values[at] for values, at in zip(groups.coords.values(), places, strict=True)]
    table = pd.DataFrame(columns).set_index(labels).rename_axis(list(groups.coords))
    meaning = "The features that are active most often in a group, less the other groups' mean"
    table.attrs = {"description": meaning, "chance": 0.0, "tokens": int(groups.tokens.sum())}
    return table


def _dense_block(size: int, ids: np.ndarray, values: np.ndarray, among: np.ndarray) -> np.ndarray:
    check_feature_ids(size, ids)
    row, slot = np.nonzero((ids >= among.min()) & (ids <= among.max()))
    column = pd.Index(among).get_indexer(ids[row, slot])
    block, is_asked = np.zeros((len(ids), len(among)), np.float32), column >= 0
    block[row[is_asked], column[is_asked]] = values[row, slot][is_asked]
    return block
