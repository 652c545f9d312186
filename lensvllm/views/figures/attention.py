"""Attention patterns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import make_colorscale

from lensvllm.analysis.activations import attention as patterns
from lensvllm.analysis.rows.text import display_texts
from lensvllm.errors import UsageError
from lensvllm.store.snapshot import Snapshot
from lensvllm.views import svg
from lensvllm.views.arguments import require_recorded
from lensvllm.views.figures import canvas
from lensvllm.views.figures.facets import Facets
from lensvllm.views.figures.token_window import TokenWindow
from lensvllm.views.markup import LETTER_WIDTH, cell_word, columns, for_plotly, token_name
from lensvllm.views.theme import resolve_theme

MOST_CELLS = 1 << 18
MOST_NAMED = 64
_DEFAULT_TOKENS = 32


def attention(
    snapshot: Snapshot,
    request: int | None = None,
    layer: int | None = None,
    *,
    head: Any = None,
    positions: slice | None = None,
    theme: str | None = None,
) -> go.Figure:
    """Query by key: one layer's attention, in a small map for each head or a large one of ``head``.

    ``positions`` chooses the queries: by default the first 64 for one head, and 32 for several.
    The layer defaults to the middle one recorded.

    >>> trace.plot.attention(0, layer=12, head=3, positions=slice(-8, None))
    """
    require_recorded(snapshot, patterns.NEEDED, "attention")
    colours, layers = resolve_theme(theme), patterns.attention_layers(snapshot)
    heads = patterns.head_numbers(snapshot, head)
    is_alone = len(heads) == 1
    window = TokenWindow.of(
        snapshot, request, positions, MOST_NAMED if is_alone else _DEFAULT_TOKENS
    )
    queries, keys = window.positions, np.arange(window.positions[-1] + 1)
    if len(heads) * len(queries) * len(keys) > MOST_CELLS:
        raise UsageError(
            f"{len(heads)} x {len(queries):,} x {len(keys):,} weights (head, query, key) are more "
            f"than the {MOST_CELLS:,} that this figure shows. Ask for less with head= or "
            "positions=, or use trace.attention()."
        )
    layer = layers[len(layers) // 2] if layer is None else layer
    found = patterns.one_pattern(window.snapshot, window.request, layer, heads, None)
    texts = display_texts(snapshot.vocabulary, snapshot.token_ids(window.request), repeat=True)
    across = min(math.ceil(math.sqrt(len(heads))), 8)
    each = 600 / across
    if is_alone:
        each = max(min(len(queries) * 28, 560), min(len(queries), MOST_NAMED) * 12, 130)
    facets = Facets(len(heads), across, each)
    title = f"Attention in layer {int(found['layer'])}" + f", head {heads[0]}" * is_alone
    note = "each row is a token looking back"
    figure = canvas.new_figure(colours, title, f"{window.caption} · {note}", facets.height)
    x_axis, below = _axis("Key", keys, texts, is_alone)
    y_axis, beside = _axis("Query", queries, texts, is_alone)
    # Most weights are small, and a linear scale would show only the first token's.
    scale = [(share**2, colour) for share, colour in make_colorscale(colours.sequential)]
    for number, weights in zip(heads, found.where(found["key"] <= found["query"]), strict=True):
        facets.add(
            figure,
            None if is_alone else f"Head {number}",
            x_axis | {"tickangle": -90 if below else 0},
            y_axis | {"range": [len(queries) - 0.5, -0.5]},
            z=weights.values,
            x=np.arange(len(keys)),
            y=np.arange(len(queries)),
            zmin=0,
            zmax=1,
            colorscale=scale,
            colorbar=canvas.colour_bar("Weight", facets.height),
            hovertemplate="%{y}<br>gives <b>%{z:.1%}</b> to %{x}" + f"<extra>Head {number}</extra>",
        )
    margin = figure.layout.margin
    # In the template, so that the names are stored once however many heads there are.
    figure.layout.template.layout.xaxis.labelalias = _hover_names(keys, texts)
    figure.layout.template.layout.yaxis.labelalias = _hover_names(queries, texts)
    return figure.update_layout(
        height=figure.layout.height + below, margin={"b": margin.b + below, "l": margin.l + beside}
    )


def _axis(
    title: str, positions: np.ndarray, texts: Sequence[str], by_name: bool
) -> tuple[dict[str, Any], int]:
    """An axis of places 0, 1, …, and the further margin that its names need."""
    count, room = len(positions), 0
    if by_name and count <= MOST_NAMED:
        places, names = np.arange(count), [cell_word(texts[at]) for at in positions]
        room = max(round(max(map(columns, names)) * LETTER_WIDTH) - 16, 1)
    else:
        places = np.arange(0, count, svg.stride(count, 12 if by_name else 4))
        names, title = [str(at) for at in positions[places]], f"{title} position"
    return {
        "title": {"text": title},
        # On hover, plotly would show a tick's text in place of the name of a cell exactly there.
        "tickvals": (places + count / 4000).round(4).tolist(),
        "ticktext": [for_plotly(name) for name in names],
        "hoverformat": "d",
        "showgrid": False,
    }, room


def _hover_names(positions: np.ndarray, texts: Sequence[str]) -> dict[str, str]:
    return {
        str(place): f"“{for_plotly(token_name(texts[at]), 24)}” at position {at}"
        for place, at in enumerate(positions)
    }
