"""What ``capture`` was asked to record, before the model is known."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import short
from lensvllm.plan.layers import Layers, lasting_layers
from lensvllm.plan.linear_models import linear_scores
from lensvllm.plan.sites import resolve_sites, site_names
from lensvllm.plan.token_texts import LogitTokens, TokenId, logit_token_ids, named_tokens
from lensvllm.plan.tokens import check_tokens
from lensvllm.sae.sae import load_features

CANDIDATES = 5
PLACED_ELSEWHERE: Mapping[str, Any] = MappingProxyType({})
"""For ``features`` on a server, which is sent their sets."""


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
    logit_tokens: LogitTokens = None
    features: Any = None
    """Afterwards, the ``LoadedSAE`` of each name."""

    def __post_init__(self) -> None:
        if scores := linear_scores(self.project):
            # A probe knows where it was fitted.
            own = {"project": scores, "sites": scores.site, "layers": scores.layers}
            for name, value in own.items():
                if name == "project" or getattr(self, name) is None:
                    object.__setattr__(self, name, value)
        if self.features is not None and self.features is not PLACED_ELSEWHERE:
            object.__setattr__(self, "features", load_features(self.features))
        if self.sites is not None:
            names = site_names(self.sites)
            is_needed = names or self.features is None
            object.__setattr__(self, "sites", resolve_sites(names) if is_needed else ())
        for name in ("layers", "moe_layers"):
            object.__setattr__(self, name, lasting_layers(getattr(self, name), name))
        if self.logit_tokens is not None:
            object.__setattr__(self, "logit_tokens", named_tokens(self.logit_tokens))
            if not self.logit_tokens:
                raise UsageError("logit_tokens is empty. Name at least one, or leave it out.")
        check_tokens(self.tokens)
        if self.pool is not None and (not isinstance(self.pool, str) or self.pool != "mean"):
            raise UsageError(
                f"pool={short(self.pool)} must be 'mean' or None. For one row a request, use "
                "tokens='last' or tokens='last_prompt'."
            )

    def with_token_ids(self, token_id: TokenId) -> CaptureOptions:
        """With an id for each text among ``logit_tokens``."""
        if self.logit_tokens is None:
            return self
        return replace(self, logit_tokens=logit_token_ids(self.logit_tokens, token_id))
