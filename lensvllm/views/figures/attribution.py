"""The parts of a logit difference, as means over prompts."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.views import svg
from lensvllm.views.captions import base_name
from lensvllm.views.figures import canvas
from lensvllm.views.figures.layer_charts import layer_lines, unit_map
from lensvllm.views.markup import count, for_plotly
from lensvllm.views.theme import resolve_theme

_LARGEST = 20
_MEASURE = "Part of the logit difference"


def by_layer(whole: xr.Dataset, theme: str | None) -> go.Figure:
    lines = {"attention": whole["attn"].mean("prompt"), "MLP": whole["mlp"].mean("prompt")}
    title = "What each layer writes"
    return layer_lines(resolve_theme(theme), title, _subtitle(whole), lines, _MEASURE, {"": 0.0})


def by_unit(values: xr.DataArray, whole: xr.Dataset, theme: str | None) -> go.Figure:
    title = f"What each {values.dims[2]} writes"
    return unit_map(resolve_theme(theme), title, _subtitle(whole), values.mean("prompt"), "Logits")


def largest(values: xr.DataArray, whole: xr.Dataset, theme: str | None) -> go.Figure:
    colours, means = resolve_theme(theme), values.mean("prompt").to_series().dropna()
    means = means[means.abs().nlargest(_LARGEST).index].sort_values()
    names = [f"layer {layer}, {values.dims[2]} {unit}" for layer, unit in means.index]
    title = f"The {len(means)} {values.name} that write most"
    figure, y = canvas.new_figure(colours, title, _subtitle(whole), 360), np.arange(len(means))
    canvas.zero_line(figure, colours, span := [-0.7, len(means) - 0.3])
    figure.add_scatter(
        x=means.to_numpy(),
        y=y,
        text=names,
        mode="markers",
        marker={"color": colours.series[0], "size": 9},
        hovertemplate="<b>%{text}</b><br>%{x:+.3f}<extra></extra>",
    )
    axis = {"tickvals": y.tolist(), "ticktext": names, "range": span}
    return figure.update_layout(xaxis_title_text=_MEASURE, yaxis=axis, margin={"l": 160, "r": 24})


def _subtitle(whole: xr.Dataset) -> str:
    total = whole["total"]
    return (
        f"{for_plotly(base_name(whole.attrs['model']))} · {count(len(total), 'prompt')} · "
        f"the mean logit difference is {svg.number(float(total.mean()))}"
    )
