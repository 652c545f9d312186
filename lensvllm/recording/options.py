"""What ``capture`` was asked to record, before the model is known."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lensvllm.errors import UsageError
from lensvllm.plan.layers import Layers
from lensvllm.plan.sites import resolve_sites
from lensvllm.plan.tokens import check_tokens

CANDIDATES = 5


@dataclass(frozen=True)
class CaptureOptions:
    """Making one checks what needs no model."""

    sites: str | Iterable[str] | None = None
    layers: Layers = None
    moe_layers: Layers | str = None
    tokens: str = "all"
    pool: str | None = None
    project: Any = None
    candidates: int = CANDIDATES
    logit_tokens: int | Iterable[int] | None = None

    def __post_init__(self) -> None:
        if self.sites is not None:
            object.__setattr__(self, "sites", resolve_sites(self.sites))
        check_tokens(self.tokens)
        if self.pool is not None and (not isinstance(self.pool, str) or self.pool != "mean"):
            raise UsageError(
                f"pool={self.pool!r} must be 'mean' or None. For one row a request, use "
                "tokens='last' or tokens='last_prompt'."
            )
