"""What ``capture`` was asked to record, before the model is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import is_integer, is_several, items, plain, short, valid_text
from lensvllm.plan.layers import Layers, lasting_layers
from lensvllm.plan.sites import resolve_sites
from lensvllm.plan.tokens import check_tokens

CANDIDATES = 5

LogitTokens = int | str | Iterable[int | str] | None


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

    def __post_init__(self) -> None:
        if self.sites is not None:
            object.__setattr__(self, "sites", resolve_sites(self.sites))
        for name in ("layers", "moe_layers"):
            object.__setattr__(self, name, lasting_layers(getattr(self, name), name))
        if self.logit_tokens is not None:
            object.__setattr__(self, "logit_tokens", _tokens(self.logit_tokens))
        check_tokens(self.tokens)
        if self.pool is not None and (not isinstance(self.pool, str) or self.pool != "mean"):
            raise UsageError(
                f"pool={short(self.pool)} must be 'mean' or None. For one row a request, use "
                "tokens='last' or tokens='last_prompt'."
            )

    def with_token_ids(self, token_id: Callable[[str, str], int]) -> CaptureOptions:
        """With ids for the texts among ``logit_tokens``. ``token_id`` takes text and argument."""
        if self.logit_tokens is None:
            return self
        name, tokens = "Each text in logit_tokens", _tokens(self.logit_tokens)
        ids = [token_id(token, name) if isinstance(token, str) else token for token in tokens]
        return replace(self, logit_tokens=ids)


def _tokens(given: Any) -> list[int | str]:
    wanted = "a token's id or text, or a list of them"
    tokens = items(given, "logit_tokens", wanted) if is_several(given) else [given]
    if set(map(type, tokens)) == {int}:
        return tokens
    if not tokens or not all(is_integer(t) or isinstance(t, str) for t in map(plain, tokens)):
        raise WrongTypeError(f"logit_tokens={short(given)} must be {wanted}.")
    return [t if is_integer(t) else valid_text(t, "logit_tokens") for t in map(plain, tokens)]
