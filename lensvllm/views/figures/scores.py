"""A completion's log-probabilities, token by token."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.views.captions import base_name
from lensvllm.views.figures import canvas
from lensvllm.views.markup import for_plotly, tail, token_name
from lensvllm.views.theme import resolve_theme


def scores(logprobs: xr.DataArray, theme: str | None) -> go.Figure:
    colours, logprobs = resolve_theme(theme), logprobs[: int(logprobs["tokens"])]
    texts, places = logprobs["token_text"].values.tolist(), np.arange(len(logprobs))
    subtitle = (
        f"{for_plotly(base_name(logprobs.attrs['model']))} · after "
        f"“{for_plotly(tail(logprobs['prompt_text'].item(), 48))}” · "
        f"{float(logprobs.sum()):.3f} in all"
    )
    figure = canvas.new_figure(colours, "How likely each token is", subtitle, 240)
    figure.add_scatter(
        x=places,
        y=logprobs.to_numpy(),
        text=[for_plotly(token_name(text)) for text in texts],
        mode="lines+markers",
        line_color=colours.series[0],
        hovertemplate="<b>%{text}</b><br>%{y:.3f}<extra></extra>",
    )
    canvas.set_token_axis(figure, texts, places)
    return figure.update_layout(yaxis_title="Log-probability", margin_r=24)
