"""Which groups of rows an expert serves."""

from __future__ import annotations

from functools import partial

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.routing.counting import expert_dims, visits
from lensvllm.analysis.rows.groups import By, Groups
from lensvllm.analysis.shares import Resampling, against_the_others, require_groups
from lensvllm.store.snapshot import Snapshot


def specialization(
    snapshot: Snapshot,
    by: By = None,
    *,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> xr.Dataset:
    """(by, moe_layer, expert): the share of each group's tokens that visit the expert.

    The variables are ``specialization`` (chance is k/E), its bootstrap interval over prompts
    ``low`` and ``high`` (NaN for a single prompt), and ``lift``, the multiple of chance.
    ``contrast``, with ``contrast_low`` and ``contrast_high``, is the share minus the other
    groups' mean: it tells a specialist from an expert that every token visits.

    >>> table = trace.experts.specialization("domain").to_dataframe()
    >>> table.loc["code"].nlargest(5, "contrast_low")
    """
    arguments.require(snapshot, "specialization()", "expert_ids")
    require_groups("specialization", by)
    resampling, layout = Resampling.of(confidence, resamples, seed), snapshot.layout
    groups = Groups.of(snapshot, by, cells := layout.shape("router_logits"))
    advice = "Use fewer groups or resamples, or fewer layers with trace.select(moe_layer=...)."
    counted = partial(visits, snapshot)
    share, low, high, prompts = resampling.shares(snapshot, groups, cells, counted, advice)
    chance, dims = layout.top_k / layout.experts, expert_dims(snapshot)
    contrast, contrast_low, contrast_high = against_the_others(share, low, high)
    parts: dict[str, tuple[np.ndarray, str, float]] = {
        "specialization": (share, "The share of the group's tokens that visit the expert", chance),
        "low": (low, f"The lower end of its {confidence:.0%} interval over prompts", chance),
        "high": (high, f"The upper end of its {confidence:.0%} interval over prompts", chance),
        "lift": (share / chance, "The share as a multiple of chance", 1.0),
        "contrast": (contrast, "The share minus the mean of the other groups' shares", 0.0),
        "contrast_low": (contrast_low, "The lower end of the contrast's interval", 0.0),
        "contrast_high": (contrast_high, "The upper end of the contrast's interval", 0.0),
    }
    result = xr.Dataset({n: groups.array(p[0], dims, n, *p[1:]) for n, p in parts.items()})
    result.coords["prompts"] = (tuple(groups.coords), prompts.reshape(groups.shape))
    settings = {"confidence": confidence, "resamples": resampling.resamples, "seed": seed}
    return result.assign_attrs(result["specialization"].attrs, **settings)
