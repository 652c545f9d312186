"""All that a capture is to record, checked against its model."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lensvllm.plan.attention import AttentionRule
from lensvllm.plan.layout import Layout
from lensvllm.plan.sites import READ_OUT, Site

FINAL = Site("final", ("hidden",), "The stream leaving the last layer, on its way to the head")


@dataclass(frozen=True)
class Recording:
    layout: Layout
    sources: dict[str, str]
    """For each stored variable, the site or module that it comes from."""
    directions: np.ndarray | None = None
    """(layer, direction, width), with one layer if all share it."""
    attention: dict[int, AttentionRule] = field(default_factory=dict)

    @property
    def has_lens(self) -> bool:
        return any(site.startswith("lens_") for site in self.layout.sites if site in READ_OUT)

    @property
    def has_prediction(self) -> bool:
        return any(not site.startswith("lens_") for site in self.layout.sites if site in READ_OUT)
