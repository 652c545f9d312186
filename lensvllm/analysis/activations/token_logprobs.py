"""The log-probability of each row's own token, which the row before it gave."""

from __future__ import annotations

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.errors import warn
from lensvllm.store.snapshot import Snapshot


def token_logprobs(snapshot: Snapshot) -> xr.DataArray:
    """See ``Trace.token_logprobs``."""
    arguments.require(snapshot, "token_logprobs()", "next_logprob")
    own, rows = snapshot.rows["next_logprob"], snapshot.row_numbers
    before = np.maximum((np.arange(len(own)) if rows is None else rows) - 1, 0)
    request, position, values = (
        snapshot.stored.read(name, (before,)) for name in ("request", "position", "next_logprob")
    )
    is_known = (request == own["request"].values) & (position + 1 == own["position"].values)
    if lacking := int((~is_known & (own["position"].values > 0)).sum()):
        warn(
            f"{lacking:,} tokens have NaN for a log-probability, since the store lacks the row "
            "before them. Capture with tokens='all', or 'sampling' for generated tokens."
        )
    found = own.copy(data=np.where(is_known, values, np.nan)).rename("token_logprob")
    found.attrs = {"description": "The log-probability of token_id", "chance": np.nan}
    return found
