"""What a trace holds for each row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lensvllm.plan.sites import SITES


@dataclass(frozen=True)
class Layout:
    sites: tuple[str, ...]
    hidden: int
    layers: tuple[int, ...] = ()
    moe_layers: tuple[int, ...] = ()
    experts: int = 0
    top_k: int = 0
    tokens: str = "all"

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "layer": len(self.layers),
            "moe_layer": len(self.moe_layers),
            "hidden": self.hidden,
            "expert": self.experts,
            "slot": self.top_k,
        }

    def shape(self, site: str) -> tuple[int, ...]:
        """The shape of one row of a site."""
        return tuple(self.sizes[dim] for dim in SITES[site].dims)

    def site_bytes(self, site: str) -> int:
        return math.prod(self.shape(site)) * np.dtype(SITES[site].dtype).itemsize

    @property
    def bytes_per_token(self) -> int:
        """The size of a stored row before compression."""
        return sum(map(self.site_bytes, self.sites))
