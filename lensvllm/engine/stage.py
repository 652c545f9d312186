"""What one pipeline stage records, as plain data that client and worker share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lensvllm.plan.sites import SITES
from lensvllm.staging.block import Field


@dataclass(frozen=True)
class StagePlan:
    rank: int
    """The worker that records for the stage."""
    fields: tuple[Field, ...]
    layers: list[int]
    stream_items: list[list[int]]
    """For each of ``layers``, the items of its output whose sum is the stream."""
    moe_layers: list[int]
    embed_argument: int | str | None = None

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> StagePlan:
        return cls(**{**plain, "fields": tuple(Field(**field) for field in plain["fields"])})

    def describe(self, site: str, slot: int) -> str:
        numbers = {"layer": self.layers, "moe_layer": self.moe_layers}.get(SITES[site].dims[0])
        return site if numbers is None else f"{site} of layer {numbers[slot]}"
