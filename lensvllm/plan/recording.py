"""All that a capture is to record, checked against its model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lensvllm.plan.attention import AttentionRule
from lensvllm.plan.layout import Layout
from lensvllm.plan.sites import SITES, Origin

FINAL = replace(SITES["resid_post"], name="final", dims=("hidden",))
"""The stream leaving the last layer, on its way to the head."""


@dataclass(frozen=True)
class Recording:
    layout: Layout
    directions: np.ndarray | None = None
    """(layer, direction, width), with one layer if all share it. A bias is one more channel."""
    attention: dict[int, AttentionRule] = field(default_factory=dict)
    saes: dict[str, Any] = field(default_factory=dict)
    """The ``LoadedSAE`` of each of the layout's features. A server has none."""

    @property
    def is_read_out(self) -> bool:
        return self.has_lens or self.has_prediction

    @property
    def has_lens(self) -> bool:
        return any(site.origin is Origin.LENS for site in self.layout.each_site())

    @property
    def has_prediction(self) -> bool:
        return any(site.origin is Origin.PREDICTION for site in self.layout.each_site())
