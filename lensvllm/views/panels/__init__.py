"""The table of panels. A panel is a function from a scene to markup, with no script of its own.

An element with ``data-set`` changes the focus when clicked, and one with ``data-tip`` explains
itself on hover.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lensvllm.views.panels import detail, overview, text, token
from lensvllm.views.scene import Scene


@dataclass(frozen=True)
class Panel:
    draw: Callable[[Scene], str]
    column: Literal["main", "side"]
    needs: str | None = None
    """The site to ask for, where ``fits`` says no."""
    fits: Callable[[Scene], bool] = lambda scene: True


PANELS = {
    "heatmap": Panel(overview.heatmap, "main"),
    "text": Panel(text.text, "main"),
    "detail": Panel(detail.detail, "side"),
    "token_routing": Panel(token.routing, "side", "expert_ids", lambda s: s.experts is not None),
    "token_activations": Panel(
        token.activations, "side", "resid_post", lambda s: s.activations is not None
    ),
}
