"""Activations over a whole trace."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import xarray as xr

from lensvllm.analysis.activations.accessor import Activations
from lensvllm.analysis.arguments import number_among
from lensvllm.analysis.rows.groups import By, Groups
from lensvllm.store.snapshot import Snapshot
from lensvllm.views import svg
from lensvllm.views.arguments import on_layer_axis, require_few_channels, vector_layers
from lensvllm.views.captions import row_noun
from lensvllm.views.figures import canvas
from lensvllm.views.figures.groups import by_words, require_few, split
from lensvllm.views.markup import count, for_plotly, percent, token_name
from lensvllm.views.theme import MOST_COLOURS, Theme, resolve_theme

MOST_POINTS = 4000


def norms(
    snapshot: Snapshot, *, by: By = None, site: str = "resid_post", theme: str | None = None
) -> go.Figure:
    """By layer: the median length of the vectors, their spread, and the largest.

    With ``by``, a line for each group's mean.

    >>> trace.plot.norms(by="generated")
    """
    vector_layers(snapshot, site, "norms")
    colours = resolve_theme(theme)
    require_few(snapshot, by, MOST_COLOURS)
    found = on_layer_axis(Activations(snapshot).norms(site, by=by or None))
    figure = _over_layers(snapshot, found, by, colours, f"Norm of {site}", "norm")
    shown = np.concatenate([trace.y for trace in figure.data])
    shown = np.log10(shown[np.isfinite(shown) & (shown > 0)])
    if len(shown) and np.ptp(shown) > 1:
        ticks = svg.log_ticks(shown.min() - 0.1, shown.max() + 0.1)
        figure.update_yaxes(type="log", tickvals=ticks.tolist(), ticktext=[*map(svg.number, ticks)])
    return figure


def projection(
    snapshot: Snapshot,
    direction: Any,
    *,
    by: By = None,
    cosine: bool = False,
    site: str = "resid_post",
    theme: str | None = None,
) -> go.Figure:
    """By layer: the vectors' signed length along a direction, or their ``cosine`` with it.

    The direction is one vector, or one for each layer.

    >>> trace.plot.projection(code_less_prose, by="domain", cosine=True)
    """
    vector_layers(snapshot, site, "projection")
    colours = resolve_theme(theme)
    require_few(snapshot, by, MOST_COLOURS)
    found = on_layer_axis(
        Activations(snapshot).project(direction, site=site, cosine=cosine, by=by or None)
    )
    found = found if "layer" in found.dims else found.expand_dims("layer")
    title = f"Cosine of {site} with" if cosine else f"Projection of {site} on"
    return _over_layers(snapshot, found, by, colours, f"{title} a direction", str(found.name))


def layer_similarity(
    snapshot: Snapshot, *, center: bool = False, site: str = "resid_post", theme: str | None = None
) -> go.Figure:
    """Layer by layer: the mean cosine between a token's vectors. ``center`` removes layers' means.

    >>> trace.plot.layer_similarity(center=True)
    """
    layers, colours = vector_layers(snapshot, site, "layer_similarity"), resolve_theme(theme)
    values = Activations(snapshot).layer_similarity(site, center=center).to_numpy()
    title = f"Similarity of {'centred ' * center}{site} between layers"
    figure = canvas.new_figure(colours, title, canvas.subtitle(snapshot), 400)
    low, shades = (-1, colours.diverging) if (values < -0.05).any() else (0, colours.sequential)
    figure.add_heatmap(
        z=values.astype(np.float32),
        x=layers,
        y=layers,
        hovertemplate="<b>Layers %{y} and %{x}</b><br>a token's two vectors have a mean cosine "
        "of %{z:.3f}<extra></extra>",
        **canvas.colour_scale(low, 1, shades, "Mean cosine", 400),
    )
    axis = canvas.layer_axis(layers, 300)
    return figure.update_layout(
        width=canvas.square_width(400), yaxis=axis, xaxis=axis | {"range": axis["range"][::-1]}
    )


def outlier_channels(
    snapshot: Snapshot, n: int = 24, *, site: str = "resid_post", theme: str | None = None
) -> go.Figure:
    """Layer by channel: the ``n`` channels that stand highest above their layer's median one.

    >>> trace.select(position=slice(1, None)).plot.outlier_channels(n=12)
    """
    layers, colours = vector_layers(snapshot, site, "outlier_channels"), resolve_theme(theme)
    require_few_channels(n, "trace.activations.outlier_channels()")
    found = on_layer_axis(Activations(snapshot).outlier_channels(site))
    order = np.argsort(-found["ratio"].fillna(np.inf).max("layer").to_numpy(), kind="stable")[:n]
    found, height = found.isel({found["rms"].dims[-1]: order}), canvas.rows_height(len(layers))
    subtitle = f"{canvas.subtitle(snapshot)} · each channel's RMS over the median channel's"
    if (found["peak_position"] == 0).mean() > 0.5 and not snapshot.layout.pooled:
        subtitle += " · most peaks lie in first tokens"
    figure = canvas.new_figure(colours, f"Outlier channels of {site}", subtitle, height)
    details = ("ratio", "rms", "peak", "peak_request", "peak_position")
    figure.add_heatmap(
        z=canvas.logarithms(found["ratio"].to_numpy()),
        x=order.tolist(),
        y=layers,
        customdata=np.stack([found[name] for name in details], -1).astype(np.float32),
        hovertemplate="<b>Layer %{y}, channel %{x}</b><br>RMS %{customdata[1]:.3g}, "
        "%{customdata[0]:.1f} times the median channel's<br>peak %{customdata[2]:.4g} in request "
        f"%{{customdata[3]:d}}{_position(snapshot, 4)}<extra></extra>",
        **canvas.on_log_scale(found["ratio"].to_numpy().clip(1), colours, "Times median", height),
    )
    return figure.update_layout(
        xaxis=canvas.channel_axis(len(order)),
        yaxis=canvas.layer_axis(layers, height),
    )


def pca(
    snapshot: Snapshot,
    layer: int | None = None,
    *,
    by: By = None,
    normalize: bool = False,
    site: str = "resid_post",
    theme: str | None = None,
) -> go.Figure:
    """The tokens on one layer's first two principal components, coloured by group.

    The layer defaults to the middle one recorded. Every row shapes the components, and at most
    4,000 are drawn. ``normalize`` first scales each vector to length 1.

    >>> trace.select(position=slice(1, None)).plot.pca(12, by="domain")
    """
    layers, colours = vector_layers(snapshot, site, "pca", layered=False), resolve_theme(theme)
    require_few(snapshot, by, MOST_COLOURS)
    if layers:
        layer = layers[len(layers) // 2] if layer is None else number_among("layer", layer, layers)
    groups = Groups.of(snapshot, by or None)
    found = Activations(snapshot).pca(layer, site=site, normalize=normalize)
    rows = np.flatnonzero(groups.codes >= 0)
    subtitle = canvas.subtitle(snapshot) + ", each at length 1" * normalize
    if len(rows) > MOST_POINTS:
        rows = np.sort(np.random.default_rng(0).choice(rows, MOST_POINTS, replace=False))
        subtitle += f" · a random {MOST_POINTS:,} are drawn"
    place = "" if layer is None else f" in layer {layer}"
    title = f"Principal components of {for_plotly(site)}{place}{by_words(by)}"
    figure = canvas.new_figure(colours, title, subtitle, 420)
    points = found["projection"].to_numpy().astype(np.float32)
    address = [snapshot.rows[name].to_numpy() for name in ("request", "position")]
    numbered = groups.array(np.arange(groups.count), {}, "group", "", np.nan)
    drawn = [(n, rows[groups.codes[rows] == int(code)]) for n, code in split(numbered, ()).items()]
    for (name, members), colour in zip(
        ((name, members) for name, members in drawn if len(members)), colours.series, strict=False
    ):
        figure.add_scatter(
            x=points[members, 0],
            y=points[members, 1],
            text=_point_names(snapshot, members),
            customdata=np.column_stack([values[members] for values in address]).astype(np.int32),
            mode="markers",
            name=for_plotly(name, 18),
            marker={"size": 5, "color": colour, "opacity": 0.7},
            hovertemplate="<b>%{text}</b><br>request %{customdata[0]}"
            f"{_position(snapshot, 1)}<extra>{for_plotly(name)}</extra>",
        )
    first, second = (percent(share) for share in found["explained"].fillna(0).to_numpy())
    return figure.update_layout(
        showlegend=bool(by),
        legend_itemsizing="constant",
        width=canvas.square_width(560),
        xaxis_title=f"Component 1 ({first} of the variance)",
        yaxis_title=f"Component 2 ({second})",
    )


def _point_names(snapshot: Snapshot, rows: np.ndarray) -> list[str]:
    if snapshot.layout.pooled:
        prompts = snapshot.requests["prompt"].loc[snapshot.rows["request"].to_numpy()[rows]]
        return [for_plotly(prompt, 48) for prompt in prompts]
    ids = snapshot.rows["token_id"].to_numpy()[rows]
    return [for_plotly(token_name(text)) for text in snapshot.vocabulary.texts(ids)]


def _position(snapshot: Snapshot, column: int) -> str:
    """For a hover template. A request's mean has no position."""
    return "" if snapshot.layout.pooled else f", position %{{customdata[{column}]:d}}"


def _over_layers(
    snapshot: Snapshot, found: xr.DataArray, by: By, theme: Theme, title: str, name: str
) -> go.Figure:
    """A line for each group's mean; without groups, the spread over tokens."""
    layers = found["layer"].to_numpy()
    note = "each group's mean" if by else f"spread over the {row_noun(snapshot)}s"
    found = found.compute()
    if lost := int((~np.isfinite(found)).sum()) if not by else 0:
        note += f" · {count(lost, 'value')} {'is' if lost == 1 else 'are'} not finite, and left out"
        found = found.where(np.isfinite(found))
    subtitle = f"{canvas.subtitle(snapshot, found)} · {note}"
    figure = canvas.new_figure(theme, f"{title}{by_words(by)}", subtitle, 280)
    if by:
        lines = {group: part.to_numpy() for group, part in split(found, ("layer",)).items()}
    else:
        values = found.transpose("token", "layer").to_numpy()
        low, median, high = pd.DataFrame(values).quantile([0.05, 0.5, 0.95]).to_numpy()
        canvas.add_band(figure, layers, low, high, theme.series[0], "5% to 95%")
        lines = {"median": median} | ({"largest": np.fmax.reduce(values)} if name == "norm" else {})
    for (group, values), colour in zip(lines.items(), theme.series, strict=False):
        figure.add_scatter(
            x=layers,
            y=values,
            mode="lines+markers",
            name=for_plotly(group, 18),
            line_color=colour,
            hovertemplate=f"<b>Layer %{{x}}</b><br>{'mean ' * bool(by)}{name} %{{y:.4g}}"
            f"<extra>{for_plotly(group)}</extra>",
        )
    return figure.update_layout(
        showlegend=True, xaxis=canvas.whole_axis(layers, "Layer"), yaxis_title=name.title()
    )
