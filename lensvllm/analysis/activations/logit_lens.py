"""The logit lens of one request, with its tokens as text."""

from __future__ import annotations

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.plan.sites import GROUPS
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.snapshot import Snapshot

NEEDED = ("lens_token_ids", "lens_probs")


def logit_lens(snapshot: Snapshot, request: int, positions: slice | None = None) -> xr.Dataset:
    """See ``Trace.logit_lens``."""
    arguments.require(snapshot, "logit_lens()", *NEEDED)
    request = arguments.request_number(snapshot, request)
    sites = [site for site in (*GROUPS["lens"], "lens_logits") if site in snapshot.layout.sites]
    rows = arguments.rows_of(snapshot, request, positions)[sites]
    arguments.require_room(
        f"logit_lens({request})",
        rows["lens_probs"].shape,
        "Ask for less with positions=, or with trace.select(layer=[...]).",
    )
    rows = rows.compute().swap_dims(token="position")
    rows.attrs = {"description": f"What each layer predicts in request {request}", "chance": np.nan}
    texts = _texts(snapshot.vocabulary, rows["lens_token_ids"], "The text of lens_token_ids")
    following = _texts(snapshot.vocabulary, rows["next_token_id"], "The text of next_token_id")
    return rows.assign(lens_token_text=texts).assign_coords(next_token_text=following)


def _texts(vocabulary: Vocabulary, ids: xr.DataArray, meaning: str) -> xr.Variable:
    distinct, places = np.unique(ids.values, return_inverse=True)
    texts = np.array(vocabulary.texts(distinct.tolist()), object)[places]
    return xr.Variable(ids.dims, texts.reshape(ids.shape), {"description": meaning})
