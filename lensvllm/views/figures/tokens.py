"""Figures of one request, token by token."""

from __future__ import annotations

from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.activations.accessor import Activations
from lensvllm.analysis.routing.accessor import Experts
from lensvllm.analysis.rows.text import in_context
from lensvllm.plan.arguments import choice
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import on_layer_axis, require_recorded, vector_layers
from lensvllm.views.figures import canvas
from lensvllm.views.figures.token_window import DEFAULT_TOKENS, TokenWindow, request_or_first
from lensvllm.views.markup import for_plotly, tail, token_name
from lensvllm.views.theme import Theme, resolve_theme

_COLOURINGS = {
    "expert": "the first-choice expert",
    "weight": "the first choice's weight",
    "entropy": "the router's entropy",
    "margin": "the margin to the first expert left out",
}


def routing_map(
    snapshot: Snapshot,
    request: int | None = None,
    *,
    positions: slice | None = None,
    color: str = "expert",
    theme: str | None = None,
) -> go.Figure:
    """Layer by token: each token's first-choice expert, with all of its experts on hover.

    It shows the first 48 tokens of the first request unless told otherwise. ``color`` may also be
    ``"weight"`` (of the first choice), ``"entropy"`` or ``"margin"``.

    >>> trace.plot.routing_map(request=3, positions=slice(-40, None))
    """
    require_recorded(snapshot, "expert_ids", "routing_map")
    colours, layout = resolve_theme(theme), snapshot.layout
    if choice(color, "color", list(_COLOURINGS)) == "weight":
        require_recorded(snapshot, "expert_weights", "color='weight'")
    window = TokenWindow.of(snapshot, request, positions)
    ids, weights = _routing(window.snapshot.rows)
    ids, weights = ids.swapaxes(0, 1), None if weights is None else weights.swapaxes(0, 1)
    cells = [
        [
            _listed(ids[layer, token], None if weights is None else weights[layer, token])
            for token in range(ids.shape[1])
        ]
        for layer in range(len(ids))
    ]
    settings: dict[str, Any]
    if color == "expert":
        settings = {"z": ids[..., 0], "showscale": False, **_by_id(layout.experts, colours)}
    else:
        measure = getattr(Experts(window.snapshot), color, None)
        values = measure().to_numpy().T if measure else np.asarray(weights)[..., 0]
        cells = [
            [f"{color} {value:.3g}<br>{cell}" for value, cell in zip(*line, strict=True)]
            for line in zip(values, cells, strict=True)
        ]
        # The margin is infinite where no other expert is eligible.
        values = np.where(np.isfinite(values), values, np.nan).astype(np.float32)
        ordinary, height = window.ordinary(values), canvas.rows_height(len(ids))
        low, high = float(np.fmin.reduce(ordinary, None)), float(np.fmax.reduce(ordinary, None))
        settings = canvas.colour_scale(low, high, colours.sequential, color.title(), height)
        settings["z"] = values
    note = f"colour is {_COLOURINGS[color]}"
    if ids.shape[1] <= DEFAULT_TOKENS and len(ids) <= 48:
        settings |= {"text": ids[..., 0], "texttemplate": "%{text}", "textfont": {"size": 9}}
        note = "each cell names the first-choice expert" if color == "expert" else note
    figure = window.heatmap(colours, "Routing map", note, layout.moe_layers, cells, **settings)
    return figure.update_layout(margin_r=24) if color == "expert" else figure


def token_path(
    snapshot: Snapshot,
    request: int | None = None,
    position: int = -1,
    *,
    theme: str | None = None,
) -> go.Figure:
    """One token's experts in every layer, sized by weight, with a line through its first choices.

    >>> trace.plot.token_path(request=0, position=5)
    """
    require_recorded(snapshot, "expert_ids", "token_path")
    colours, layout = resolve_theme(theme), snapshot.layout
    request = request_or_first(snapshot, request)
    span = snapshot.row_span(request)
    held = snapshot.rows["position"][span].to_numpy().tolist()
    position = arguments.number_among("position", position, held, f"request {request}")
    ids, weights = _routing(snapshot.rows.isel(token=span.start + held.index(position)))
    before, own, _ = in_context(snapshot.vocabulary, snapshot.token_ids(request), position, 8)
    subtitle = f"{canvas.short_model(snapshot)} · request {request}, position {position}"
    subtitle += f", after “{for_plotly(tail(before, 32))}”" if before else ""
    subtitle += "" if weights is None else " · area is weight"
    height = canvas.rows_height(len(ids))
    title = f"The path of “{for_plotly(token_name(own), 32)}” through the experts"
    figure = canvas.new_figure(colours, title, subtitle, height)
    shares = np.full(ids.shape, 0.4) if weights is None else weights / (np.nanmax(weights) or 1)
    sizes = np.maximum(np.sqrt(np.nan_to_num(shares)) * min(height / len(ids) * 1.2, 22), 2)
    layers = np.broadcast_to(np.array(layout.moe_layers)[:, None], ids.shape)
    for name, slots, colour in (
        ("first choice", slice(1), colours.series[1]),
        ("other choices", slice(1, None), colours.series[0]),
    )[: min(layout.top_k, 2)]:
        figure.add_scatter(
            x=ids[:, slots].ravel(),
            y=layers[:, slots].ravel().tolist(),
            customdata=None if weights is None else weights[:, slots].ravel(),
            mode="lines+markers" if slots.stop else "markers",
            name=name,
            line={"color": canvas.faded(colour, 0.35), "width": 1.2},
            marker={
                "size": sizes[:, slots].ravel(),
                "color": colour,
                "opacity": 0.9,
                "line_width": 0,
            },
            hovertemplate="<b>Layer %{y}, expert %{x}</b>"
            + ("" if weights is None else "<br>weight %{customdata:.3f}")
            + f"<extra>{name}</extra>",
        )
    return figure.update_layout(
        showlegend=True,
        xaxis=canvas.whole_axis(range(layout.experts), "Expert") | {"range": [-1, layout.experts]},
        yaxis=canvas.layer_axis(layout.moe_layers, height) | {"showgrid": True},
    )


def token_norms(
    snapshot: Snapshot,
    request: int | None = None,
    *,
    positions: slice | None = None,
    site: str = "resid_post",
    theme: str | None = None,
) -> go.Figure:
    """Layer by token: the length of each vector, on a logarithmic scale.

    >>> trace.plot.token_norms(request=0)
    """
    layers = vector_layers(snapshot, site, "token_norms")
    colours, window = resolve_theme(theme), TokenWindow.of(snapshot, request, positions)
    values = Activations(window.snapshot).norms(site).to_numpy().T
    return window.heatmap(
        colours,
        f"Norm of {site}, token by token",
        "logarithmic colours",
        layers,
        [[f"norm {value:.4g}" for value in line] for line in values],
        z=canvas.logarithms(values),
        **canvas.on_log_scale(
            window.ordinary(values), colours, "Norm", canvas.rows_height(len(values))
        ),
    )


def token_projection(
    snapshot: Snapshot,
    direction: Any,
    request: int | None = None,
    *,
    positions: slice | None = None,
    cosine: bool = False,
    site: str = "resid_post",
    theme: str | None = None,
) -> go.Figure:
    """Layer by token: each vector's length along a direction, or else its ``cosine`` with it.

    >>> trace.plot.token_projection(code_less_prose, request=3)
    """
    vector_layers(snapshot, site, "token_projection")
    colours, window = resolve_theme(theme), TokenWindow.of(snapshot, request, positions)
    found = on_layer_axis(Activations(window.snapshot).project(direction, site=site, cosine=cosine))
    found = found if "layer" in found.dims else found.expand_dims("layer")
    values = found.transpose("layer", "token").to_numpy()
    name = "Cosine" if cosine else "Projection"
    return window.heatmap(
        colours,
        f"{name} of {site} {'with' if cosine else 'on'} a direction",
        "orange points along it",
        found["layer"].to_numpy(),
        [[f"{name.lower()} {value:.3g}" for value in line] for line in values],
        z=values.astype(np.float32),
        **canvas.around_zero(
            window.ordinary(values), colours, name, canvas.rows_height(len(values))
        ),
    )


def _routing(rows: xr.Dataset) -> tuple[np.ndarray, np.ndarray | None]:
    weights = rows["expert_weights"].to_numpy() if "expert_weights" in rows else None
    return rows["expert_ids"].to_numpy(), weights


def _listed(ids: np.ndarray, weights: np.ndarray | None) -> str:
    listed = "experts " + ", ".join(map(str, ids.tolist()))
    if weights is None:
        return listed
    return (
        listed + "<br>weights " + " ".join(f"{w:.2f}".removeprefix("0") for w in weights.tolist())
    )


def _by_id(experts: int, theme: Theme) -> dict[str, Any]:
    """A flat colour for each id. Ids have no order, so neighbours get unlike colours."""
    palette = theme.ids
    stops = [
        ((expert + side) / experts, palette[expert % len(palette)])
        for expert in range(experts)
        for side in (0, 1)
    ]
    return {"zmin": -0.5, "zmax": experts - 0.5, "colorscale": stops, "xgap": 1, "ygap": 1}
