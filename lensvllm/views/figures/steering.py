"""The damage of a steering sweep."""

from __future__ import annotations

import plotly.graph_objects as go
import xarray as xr

from lensvllm.views.captions import base_name
from lensvllm.views.figures import canvas
from lensvllm.views.figures.layer_charts import layer_lines
from lensvllm.views.markup import count, for_plotly
from lensvllm.views.theme import resolve_theme

_TITLE, _MEASURE = "How far steering moves the model", "KL divergence (nats a token)"


def steering(kl: xr.DataArray, theme: str | None) -> go.Figure:
    """A line for each layer; or, if layers are more than scales, one for each scale."""
    colours, means = resolve_theme(theme), kl.mean("prompt")
    subtitle = f"{for_plotly(base_name(kl.attrs['model']))} · mean over {count(len(kl), 'prompt')}"
    if kl.sizes["layer"] > kl.sizes["scale"]:
        lines = {
            f"scale {scale:g}": means.sel(scale=scale) for scale in kl["scale"].values if scale
        }
        return layer_lines(colours, _TITLE, subtitle, lines, _MEASURE, {})
    figure = canvas.new_figure(colours, _TITLE, subtitle, 280)
    for place, values in enumerate(means):
        figure.add_scatter(
            x=kl["scale"].to_numpy(),
            y=values.to_numpy(),
            mode="lines+markers",
            name=f"layer {int(values['layer'])}",
            line_color=colours.series[place % len(colours.series)],
            hovertemplate="<b>Scale %{x}</b><br>%{y:.3g}",
        )
    return figure.update_layout(showlegend=True, xaxis_title="Scale", yaxis_title=_MEASURE)
