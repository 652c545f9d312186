"""The logit lens: what each layer would predict."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.analysis.activations.logit_lens import NEEDED
from lensvllm.analysis.activations.logit_lens import logit_lens as read_lens
from lensvllm.plan.arguments import choice
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_recorded
from lensvllm.views.figures import canvas
from lensvllm.views.figures.token_window import TokenWindow
from lensvllm.views.logit_lens_text import hover_lines
from lensvllm.views.markup import cell_word, for_plotly
from lensvllm.views.theme import resolve_theme

DEFAULT_TOKENS = 12
MOST_TOKENS = 128
_MOST_WRITTEN = 24
_LETTERS = 126
"""How many fit across the figure."""
_COLOURINGS = {
    "prob": ("lens_probs", "Probability", "its probability"),
    "next": ("lens_logprob", "Probability", "the probability of the token that came next"),
    "rank": ("lens_rank", "Next token's<br> place", "the place of the token that came next"),
    "entropy": ("lens_entropy", "Entropy", "the entropy, in nats"),
}


def logit_lens(
    snapshot: Snapshot,
    request: int | None = None,
    *,
    positions: slice | None = None,
    color: str = "prob",
    theme: str | None = None,
) -> go.Figure:
    """Layer by token: the token that each layer would predict next, with its rivals on hover.

    It shows 12 tokens around the end of the prompt unless told otherwise. ``color`` is the top
    token's ``"prob"``, the ``"entropy"``, or the probability (``"next"``) or ``"rank"`` of the
    token that really came next.

    >>> trace.plot.logit_lens(0, positions=slice(-8, None), color="rank")
    """
    require_recorded(snapshot, NEEDED, "logit_lens")
    site, name, meaning = _COLOURINGS[choice(color, "color", list(_COLOURINGS))]
    require_recorded(snapshot, site, f"color={color!r}")
    colours, layers = resolve_theme(theme), snapshot.layout.layers
    window = TokenWindow.of(
        snapshot, request, positions, DEFAULT_TOKENS, MOST_TOKENS, at_answer=True
    )
    lens = read_lens(window.snapshot, window.request)
    lens = lens.transpose("layer", "position", ...)
    height, values = min(max(len(layers) * 17, 130), 13 * max(len(layers), 44)), _values(lens, site)
    # Without the darkest shades, on which one ink would not serve all cells.
    shades = colours.sequential[:3]
    if color == "rank":
        settings = canvas.on_log_scale(np.append(values, [1, 10]), colours, name, height)
        settings |= {"colorscale": shades[::-1]}
        values = canvas.logarithms(values)
    else:
        top = np.fmax.reduce(values, None, initial=0.01) if color == "entropy" else 1
        settings = canvas.colour_scale(0, float(top), shades, name, height)
    count = len(window.positions)
    note = "colour is " + meaning.replace("its", "the top token's")
    if count <= _MOST_WRITTEN:
        words = lens["lens_token_text"].values[..., 0]
        settings |= {
            "text": [[for_plotly(cell_word(w, _LETTERS // count)) for w in line] for line in words],
            "texttemplate": "%{text}",
            "textfont": {"size": 10, "color": colours.ink},
            "xgap": 1,
        }
        note = f"colour is {meaning}"
    cells = [
        ["<br>".join(for_plotly(part, 120) for part in cell) for cell in line]
        for line in hover_lines(lens)
    ]
    title = "Logit lens: the next token, as each layer would have it"
    return window.heatmap(colours, title, note, layers, cells, height, z=values, **settings)


def _values(lens: xr.Dataset, site: str) -> np.ndarray:
    values = lens[site].values.astype(np.float32)
    if site == "lens_rank":
        return np.where(values < 0, np.nan, values + 1)
    if site == "lens_logprob":
        return np.asarray(np.exp(values))
    return values[..., 0] if site == "lens_probs" else values
