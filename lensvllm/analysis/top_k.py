"""What experts and sparse features share: each row has some ids, and a weight for each.

Here either is a unit. Blocks of ids and weights are (row, slot), and -1 is an empty slot.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.rows.blockwise import each_row
from lensvllm.analysis.rows.groups import CodedValues
from lensvllm.analysis.rows.text import in_context
from lensvllm.plan.arguments import choice, integer
from lensvllm.store.snapshot import Snapshot

_COORDINATES = {"input": "token_id", "next": "next_token_id"}
Check = Callable[[np.ndarray], None]
"""Raises if a block of ids is damaged."""


def token_ids(snapshot: Snapshot, of: str) -> np.ndarray:
    return snapshot.rows[_COORDINATES[choice(of, "of", list(_COORDINATES))]].values


def rows_with(unit: int, ids: xr.Variable, check: Check) -> np.ndarray:
    return each_row(partial(_has, unit, check), ids)


def weights_of(
    unit: int, ids: xr.Variable, weights: xr.Variable, check: Check
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: the unit's weight, its slot or -1, and the mean weight of a slot."""
    weight, slot, mean = each_row(partial(_weights_of, unit, check), ids, weights).T
    return weight, slot.astype(np.int64), mean


def token_table(
    snapshot: Snapshot, has_unit: Callable[[], np.ndarray], n: int, of: str, order: str
) -> pd.DataFrame:
    """The vocabulary entries whose rows most often have a unit."""
    n, ids = integer(n, "n", 1), token_ids(snapshot, of)
    choice(order, "order", ("evidence", "visits", "share"))
    visited = has_unit()
    hits = np.bincount(ids[visited & (ids >= 0)])
    seen = np.flatnonzero(hits)
    table = pd.DataFrame(
        {"token_id": seen, "visits": hits[seen], "tokens": np.bincount(ids[ids >= 0])[seen]}
    )
    table["share"] = table["visits"] / table["tokens"]
    table["evidence"] = wilson_low(table["share"].to_numpy(), table["tokens"].to_numpy())
    table = table.sort_values([order, "visits", "token_id"], ascending=[False, False, True])
    table = table.head(n).reset_index(drop=True)
    table.insert(1, "text", snapshot.vocabulary.texts(table["token_id"].tolist()))
    table.attrs = {"utilization": float(visited.mean()), "tokens": len(visited)}
    return table


def example_table(
    snapshot: Snapshot,
    weights: np.ndarray,
    slots: np.ndarray,
    n: int,
    context: int,
    distinct: str | None,
) -> pd.DataFrame:
    """The rows in which a unit weighs most, with the text around them."""
    n, context = integer(n, "n", 1), integer(context, "context", 0)
    rows = np.flatnonzero(slots >= 0)
    rows = rows[np.argsort(-weights[rows], kind="stable")]
    if distinct is not None:
        keys = CodedValues.of_rows(snapshot, distinct).codes
        rows = rows[np.sort(np.unique(keys[rows], return_index=True)[1])]
    rows = rows[:n]
    names = ("request", "position", "token_id")
    table = pd.DataFrame({name: snapshot.rows[name].values[rows] for name in names})
    table["weight"], table["slot"] = weights[rows], slots[rows]
    whole = {request: snapshot.token_ids(request) for request in set(table["request"])}
    texts = [
        in_context(snapshot.vocabulary, whole[request], position, context)
        for request, position in zip(table["request"], table["position"], strict=True)
    ]
    table = table.join(pd.DataFrame(texts, columns=["before", "text", "after"], dtype=str))
    table.index = pd.Index(rows, name="token")
    table.attrs = {"tokens": len(weights)}
    return table


def _has(unit: int, check: Check, ids: np.ndarray) -> np.ndarray:
    check(ids)
    return (ids == unit).any(-1)


def _weights_of(unit: int, check: Check, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    check(ids)
    hit = ids == unit
    slots = np.where(hit.any(-1), hit.argmax(-1), -1)
    columns = [np.where(hit, weights, 0).sum(-1), slots, weights.mean(-1)]
    return np.stack(columns, 1, dtype=np.float32)


def wilson_low(share: np.ndarray, count: np.ndarray, z: float = 1.96) -> np.ndarray:
    """The lower end of the share's 95% interval, by which 90 of 100 ranks above 1 of 1."""
    spread = z * np.sqrt(share * (1 - share) / count + (z / count) ** 2 / 4)
    return (share + z**2 / count / 2 - spread) / (1 + z**2 / count)
