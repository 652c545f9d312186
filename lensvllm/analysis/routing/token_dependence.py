"""Whether a layer routes by the token, or by its context."""

from __future__ import annotations

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.routing.counting import visits
from lensvllm.analysis.rows.groups import By, Groups, ratio
from lensvllm.errors import UsageError
from lensvllm.plan.media import TEXT, modalities
from lensvllm.store.media import read_media
from lensvllm.store.snapshot import Snapshot


def token_dependence(snapshot: Snapshot, *, by: By = None) -> xr.DataArray:
    """(moe_layer): the share of the variance in which experts are chosen that the token explains.

    It is 1 if a token always goes to the same experts, and 0, its chance level, if its rows agree
    no more than any two rows do. It counts the tokens of text that occur in two contexts or more.

    >>> trace.experts.token_dependence()
    """
    arguments.require(snapshot, "token_dependence()", "expert_ids")
    layout, groups = snapshot.layout, Groups.of(snapshot, by, [len(snapshot.layout.moe_layers)])
    ids, contexts = snapshot.rows["token_id"].to_numpy(), _contexts(snapshot)
    # Rows with the same tokens before them are one observation, however often a prompt recurs.
    distinct = np.unique(np.stack([groups.codes, contexts], 1), axis=0, return_index=True)[1]
    rows = distinct[(groups.codes[distinct] >= 0) & (contexts[distinct] != 0)]
    pairs = np.stack([groups.codes[rows], ids[rows]], 1)
    kinds, codes, counts = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
    if not (is_repeated := counts > 1).any():
        raise UsageError(
            "token_dependence() needs tokens that occur in two contexts, and none here does. "
            "Record more text."
        )
    row_codes = np.full(len(ids), -1, np.int32)
    row_codes[rows] = np.where(is_repeated, is_repeated.cumsum() - 1, -1)[codes]
    owners, counts = kinds[is_repeated, 0], counts[is_repeated]
    tokens = Groups(row_codes, {"token_id": np.arange(len(counts))})
    total, distinct = (np.bincount(owners, w, groups.count)[:, None] for w in (counts, None))
    step, parts = max(arguments.MOST_CELLS // (len(counts) * layout.experts), 1), []
    for start in range(0, len(layout.moe_layers), step):
        seen = visits(snapshot, tokens, layers=layout.moe_layers[start : start + step])
        by_group = np.zeros((groups.count, *seen.shape[1:]))
        within = np.zeros(by_group.shape[:2])
        np.add.at(by_group, owners, seen)
        np.add.at(within, owners, (seen * (1 - seen / counts[:, None, None])).sum(-1))
        overall = (by_group * (1 - ratio(by_group, total[..., None]))).sum(-1)
        # Each sum of squares over its degrees of freedom, so that rare tokens explain nothing.
        parts.append(1 - ratio(ratio(within, total - distinct), ratio(overall, total - 1)))
    counted = Groups(np.where(row_codes < 0, -1, groups.codes), groups.coords, groups.unlabelled)
    meaning = "The share of the variance in the chosen experts that the token explains"
    dims = {"moe_layer": layout.moe_layers}
    return counted.array(np.concatenate(parts, 1), dims, "token_dependence", meaning, 0.0)


def _contexts(snapshot: Snapshot) -> np.ndarray:
    """For each row, a hash of its request up to and with its token; 0 if it is not text."""
    positions, requests = snapshot.rows["position"].to_numpy(), snapshot.requests.index.tolist()
    factors = np.random.default_rng(0).integers(1 << 62, size=positions.max() + 1) * 2 + 1
    found = np.zeros(len(positions), np.int64)
    for request, media in zip(requests, read_media(snapshot, requests), strict=True):
        span = snapshot.row_span(request)
        ids = snapshot.token_ids(request)[: len(factors)].astype(np.int64) + 1
        for medium in media or ():
            ids[medium["spans"][0][0] :][:1] += hash(medium["hash"]) >> 1
        hashes = (ids * factors[: len(ids)]).cumsum()
        if media:
            hashes[modalities(media, len(snapshot.token_ids(request)))[: len(ids)] != TEXT] = 0
        found[span] = hashes[positions[span]]
    return found
