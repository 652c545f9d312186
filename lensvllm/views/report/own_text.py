"""Keeping the text that a selection leaves out from a page that goes to other people."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import xarray as xr

from lensvllm.store.snapshot import Snapshot


@dataclass(frozen=True, eq=False, kw_only=True)
class _OwnText(Snapshot):
    """A token without a row in ``quoted`` has the id -1, which has no text."""

    quoted: Snapshot
    """It stays the same however this is narrowed."""

    def token_ids(self, request: int) -> np.ndarray:
        ids = super().token_ids(request)
        own = self.quoted.rows["position"].values[self.quoted.row_span(request)]
        return np.where(np.isin(np.arange(len(ids)), own), ids, -1)

    @cached_property
    def rows(self) -> xr.Dataset:
        rows = Snapshot.rows.func(self)  # type: ignore[attr-defined]
        following = rows["next_token_id"].variable
        is_quoted = np.isin(_places(rows) + 1, _places(self.quoted.rows))
        hidden = following.copy(data=np.where(is_quoted, following.values, -1))
        return xr.Dataset.assign_coords(rows, next_token_id=hidden)


def _places(rows: xr.Dataset) -> np.ndarray:
    return np.asarray((rows["request"].values << 32) + rows["position"].values)


def without_other_text(snapshot: Snapshot) -> Snapshot | None:
    """``None`` unless this is a selection of tokens, or a saved one."""
    requests, layout = snapshot.requests, snapshot.layout
    lengths = zip(requests["prompt_tokens"], requests["output_tokens"], strict=True)
    recorded = sum(len(layout.positions(*pair)) for pair in lengths)
    if layout.pooled or (snapshot.row_numbers is None and requests["rows"].sum() >= recorded):
        return None
    own = {field.name: getattr(snapshot, field.name) for field in fields(Snapshot)}
    return _OwnText(**own, quoted=snapshot)
