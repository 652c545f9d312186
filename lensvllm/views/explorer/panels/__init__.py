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
from lensvllm.views.explorer.panels import attention, detail, heatmap, logit_lens, text, token
from lensvllm.views.explorer.state import State


@dataclass(frozen=True)
class Panel:
    draw: Callable[[State], str]
    column: Literal["main", "side"]
    needs: tuple[str, ...] = ()
    """The sites to ask for, where it does not fit."""
    also_fits: Callable[[State], bool] = lambda state: False

    def fits(self, state: State) -> bool:
        return set(self.needs) <= set(state.snapshot.layout.sites) or self.also_fits(state)


PANELS = {
    "heatmap": Panel(heatmap.heatmap, "main"),
    "text": Panel(text.text, "main"),
    "attention": Panel(attention.attention, "main", FOR_ATTENTION),
    "detail": Panel(detail.detail, "side"),
    "token_routing": Panel(token.routing, "side", ("expert_ids",)),
    "logit_lens": Panel(logit_lens.logit_lens, "side", FOR_THE_LENS),
    "token_activations": Panel(
        token.activations, "side", ("resid_post",), lambda s: s.activations is not None
    ),
}
