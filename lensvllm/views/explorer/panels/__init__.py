"""The table of panels. A panel is a function from the state to markup, with no script of its own.

An element with ``data-set`` changes the focus when clicked, and one with ``data-tip`` explains
itself on hover.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lensvllm.analysis.activations.attention import NEEDED as FOR_ATTENTION
from lensvllm.analysis.activations.logit_lens import NEEDED as FOR_THE_LENS
from lensvllm.views.explorer.panels import (
    attention,
    detail,
    features,
    heatmap,
    logit_lens,
    text,
    token,
)
from lensvllm.views.explorer.panels.parts import pair
from lensvllm.views.explorer.state import State


@dataclass(frozen=True)
class Panel:
    draw: Callable[[State], str]
    column: Literal["main", "side"]
    height: int
    """About the most pixels that it takes, for a picture whose size must be known beforehand."""
    needs: tuple[str, ...] = ()
    """The sites to ask for, where it does not fit."""
    also_fits: Callable[[State], bool] = lambda state: False
    draws_both: bool = False
    """Whether it draws the trace beside too."""

    def fits(self, state: State) -> bool:
        return set(self.needs) <= set(state.snapshot.layout.sites) or self.also_fits(state)

    def markup(self, state: State) -> str:
        if self.draws_both or (other := state.follower) is None:
            return self.draw(state)
        return pair(self.draw(state), self.draw(other) if self.fits(other) else "")


PANELS = {
    "heatmap": Panel(heatmap.heatmap, "main", 440),
    "text": Panel(text.text, "main", 480, draws_both=True),
    "attention": Panel(attention.attention, "main", 480, FOR_ATTENTION),
    "detail": Panel(detail.detail, "side", 360),
    "token_features": Panel(
        features.token_features, "side", 190, ("features",), lambda s: s.features is not None
    ),
    "token_routing": Panel(token.routing, "side", 400, ("expert_ids",)),
    "logit_lens": Panel(logit_lens.logit_lens, "side", 540, FOR_THE_LENS),
    "token_activations": Panel(
        token.activations, "side", 230, ("resid_post",), lambda s: s.activations is not None
    ),
}
