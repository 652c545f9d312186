"""Two charts that several results share: lines over layers, and a map of layers by units."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.views.figures import canvas
from lensvllm.views.markup import for_plotly
from lensvllm.views.theme import Theme


def layer_lines(
    theme: Theme,
    title: str,
    subtitle: str,
    lines: Mapping[str, xr.DataArray],
    measure: str,
    levels: Mapping[str, float],
) -> go.Figure:
    """Each line has one dimension, of layers. ``levels`` are dashed, to compare against."""
    figure, first = canvas.new_figure(theme, title, subtitle, 280), next(iter(lines.values()))
    layers = first[first.dims[0]].to_numpy()
    for (name, values), colour in zip(lines.items(), cycle(theme.series)):
        figure.add_scatter(
            x=layers,
            y=values.to_numpy(),
            mode="lines+markers",
            name=for_plotly(name, 18),
            line_color=colour,
            hovertemplate=f"<b>Layer %{{x}}</b><br>%{{y:.3g}}<extra>{for_plotly(name)}</extra>",
        )
    for name, level in levels.items():
        canvas.add_level(figure, layers, level, theme, name)
        figure.data[-1].showlegend = bool(name)
    axis = canvas.whole_axis(layers, "Layer")
    return figure.update_layout(showlegend=True, xaxis=axis, yaxis_title=measure)


def unit_map(
    theme: Theme,
    title: str,
    subtitle: str,
    values: xr.DataArray,
    measure: str,
    *,
    is_signed: bool = True,
    is_share: bool = False,
) -> go.Figure:
    """(layer, unit). The few strong cells are the finding, so none is trimmed as an outlier."""
    layers, units = (values[dim].values.tolist() for dim in values.dims)
    height, unit = canvas.rows_height(len(layers), 24), str(values.dims[1]).title()
    reach = float(np.fmax.reduce(np.abs(values.values), None, initial=0)) or 1.0
    ticks: dict[str, Any] = {"tickformat": "~%"} if is_share else {}
    low, colours = (-reach, theme.diverging) if is_signed else (0, theme.sequential)
    figure = canvas.new_figure(theme, title, subtitle, height)
    figure.add_heatmap(
        z=values.values.astype(np.float32),
        x=units,
        y=layers,
        hoverongaps=False,
        hovertemplate=f"<b>Layer %{{y}}, {unit.lower()} %{{x}}</b><br>"
        f"%{{z:{'.1%' if is_share else '+.3f'}}}<extra></extra>",
        **canvas.colour_scale(low, reach, colours, measure, height, **ticks),
    )
    return figure.update_layout(
        xaxis=canvas.whole_axis(units, unit), yaxis=canvas.layer_axis(layers, height)
    )
