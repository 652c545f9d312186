"""Figures of measures that give a number for each layer or head."""

from __future__ import annotations

import plotly.graph_objects as go

from lensvllm.analysis.activations import head_scores as heads
from lensvllm.analysis.activations.attention import NEEDED as FOR_ATTENTION
from lensvllm.analysis.routing import token_dependence as dependence
from lensvllm.analysis.rows.groups import By
from lensvllm.plan.arguments import choice
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_recorded
from lensvllm.views.figures import canvas
from lensvllm.views.figures.groups import by_words, require_few, split
from lensvllm.views.figures.layer_charts import layer_lines, unit_map
from lensvllm.views.markup import percent
from lensvllm.views.theme import resolve_theme


def token_dependence(snapshot: Snapshot, *, by: By = None, theme: str | None = None) -> go.Figure:
    """By layer: how much of the choice of experts the token alone explains.

    >>> trace.plot.token_dependence(by="domain")
    """
    require_recorded(snapshot, "expert_ids", "token_dependence")
    colours = resolve_theme(theme)
    require_few(snapshot, by, len(colours.series))
    found = dependence.token_dependence(snapshot, by=by or None)
    lines = {name or "token": one for name, one in split(found, ("moe_layer",)).items()}
    title = f"Routing by token or by context{by_words(by)}"
    subtitle = canvas.subtitle(snapshot, found)
    figure = layer_lines(colours, title, subtitle, lines, "Explained by the token", {"chance": 0.0})
    return figure.update_yaxes(tickformat="~%", range=[min(float(found.min()), 0) - 0.03, 1.03])


def head_scores(
    snapshot: Snapshot, score: str = "induction", *, theme: str | None = None
) -> go.Figure:
    """Layer by head: one of ``trace.head_scores()``, such as ``"induction"``.

    >>> trace.plot.head_scores("previous_token")
    """
    require_recorded(snapshot, FOR_ATTENTION, "head_scores")
    colours, score = resolve_theme(theme), choice(score, "score", list(heads.SCORES))
    found = heads.head_scores(snapshot)[score]
    title = f"{score.replace('_', ' ').capitalize()} score of each head"
    even = f"even attention gives {percent(found.attrs['chance'])}"
    note = even if found.attrs["tokens"] else "none has such a key"
    subtitle = f"{canvas.subtitle(snapshot, found)} · {note}"
    return unit_map(colours, title, subtitle, found, "Attention", is_signed=False, is_share=True)
