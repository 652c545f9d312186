"""What each head attends to, over all of a trace's requests."""

from __future__ import annotations

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.activations.attention import NEEDED, attention_layers, one_pattern
from lensvllm.analysis.rows.groups import ratio
from lensvllm.store.snapshot import Snapshot

SCORES = {
    "previous_token": "the token just before",
    "duplicate_token": "earlier copies of the query's token",
    "induction": "the tokens that follow earlier copies of the query's token",
    "first_token": "position 0",
}
_CELLS_AT_ONCE = 1 << 24


def head_scores(snapshot: Snapshot) -> xr.Dataset:
    """See ``Trace.head_scores``."""
    arguments.require(snapshot, "head_scores()", *NEEDED)
    layers, heads = attention_layers(snapshot), snapshot.layout.sizes["head"]
    sums = np.zeros((len(SCORES), len(layers), heads))
    counts, even = np.zeros(len(SCORES), int), np.zeros(len(SCORES))
    for request in snapshot.requests_with_rows:
        held = arguments.rows_of(snapshot, request, None)["position"].values
        ids, step = snapshot.token_ids(request), max(_CELLS_AT_ONCE // (heads * (held[-1] + 1)), 1)
        for queries in np.split(held, range(step, len(held), step)):
            keys = _keys(ids, queries)
            counts += keys.any(2).sum(1)
            even += (keys.sum(2) / (queries + 1)).sum(1)
            for place, layer in enumerate(layers):
                span = slice(int(queries[0]), int(queries[-1]) + 1)
                weights = one_pattern(snapshot, request, layer, None, span).values
                sums[:, place] += [weights[:, own].sum(1, np.float64) for own in keys]
    variables = {
        name: (
            ("layer", "head"),
            ratio(total, count),
            {"description": f"The mean attention to {meaning}", "tokens": int(count)}
            | {"chance": float(ratio(level, count))},
        )
        for (name, meaning), total, count, level in zip(
            SCORES.items(), sums, counts, even, strict=True
        )
    }
    return xr.Dataset(variables, {"layer": list(layers), "head": np.arange(heads)})


def _keys(ids: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """(score, query, key): where each score looks."""
    keys, at = np.arange(queries[-1] + 1), queries[:, None]
    copies = (ids[keys] == ids[at]) & (keys < at)
    return np.stack([keys == at - 1, copies, np.roll(copies, 1, 1), (keys == 0) & (at > 0)])
