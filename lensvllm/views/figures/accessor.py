"""``trace.plot``: the table of figures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import plotly.graph_objects as go

from lensvllm.store.snapshot import Snapshot
from lensvllm.views.figures import activations, attention, experts, logit_lens, tokens

P = ParamSpec("P")


def _figure(
    draw: Callable[Concatenate[Snapshot, P], go.Figure],
) -> Callable[Concatenate[Plots, P], go.Figure]:
    @functools.wraps(draw)
    def method(self: Plots, /, *arguments: P.args, **options: P.kwargs) -> go.Figure:
        return draw(self._snapshot, *arguments, **options)

    return method


class Plots:
    """Plain plotly figures of a trace. Each takes ``theme="light"`` or ``"dark"``.

    >>> trace.plot.expert_utilization(by="domain").update_layout(title="Granite")  # doctest: +SKIP
    """

    expert_utilization = _figure(experts.expert_utilization)
    load = _figure(experts.load)
    coactivation = _figure(experts.coactivation)
    transitions = _figure(experts.transitions)
    routing_map = _figure(tokens.routing_map)
    token_path = _figure(tokens.token_path)
    token_norms = _figure(tokens.token_norms)
    norms = _figure(activations.norms)
    layer_similarity = _figure(activations.layer_similarity)
    outlier_channels = _figure(activations.outlier_channels)
    pca = _figure(activations.pca)
    projection = _figure(activations.projection)
    token_projection = _figure(tokens.token_projection)
    logit_lens = _figure(logit_lens.logit_lens)
    attention = _figure(attention.attention)

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __repr__(self) -> str:
        figures = {name: draw for name, draw in vars(Plots).items() if name[0] != "_"}
        width = max(map(len, figures)) + 2
        return "\n".join(
            f"trace.plot.{name + '()':<{width}}  {(draw.__doc__ or ' ').splitlines()[0]}"
            for name, draw in figures.items()
        )
