"""Routing over a whole trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.analysis.arguments import number_among
from lensvllm.analysis.routing.accessor import Experts
from lensvllm.analysis.rows.groups import By
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import flag, short
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_recorded
from lensvllm.views.figures import canvas
from lensvllm.views.figures.facets import Facets
from lensvllm.views.figures.groups import by_words, require_few, split
from lensvllm.views.markup import count, for_plotly, percent, value_word
from lensvllm.views.theme import resolve_theme

MOST_FACETS = 12


def expert_utilization(
    snapshot: Snapshot,
    by: By = None,
    *,
    difference: bool | Sequence[Any] = False,
    weighted: bool = False,
    theme: str | None = None,
) -> go.Figure:
    """Layer by expert: the share of tokens that visit each expert, coloured around chance.

    ``by`` gives a facet for each value of a label or coordinate. ``difference=True`` shows each
    value minus the mean of the others, and a pair of values shows the first minus the second.
    ``weighted`` shows the share of the mixing weight instead.

    >>> trace.plot.expert_utilization("domain", difference=("code", "prose"))
    """
    require_recorded(snapshot, "expert_ids", "expert_utilization")
    colours, layout = resolve_theme(theme), snapshot.layout
    if not isinstance(difference, list | tuple):
        difference = flag(difference, "difference", " Or give two values of by=, as a tuple.")
        require_few(snapshot, by, MOST_FACETS)
    shares = Experts(snapshot).utilization(by=by, weighted=weighted)
    chance = float(shares.attrs["chance"])
    facets = {
        name: part.transpose("moe_layer", "expert").to_numpy()
        for name, part in split(shares, ("moe_layer", "expert")).items()
    }
    what = "mixing weight" if weighted else "tokens"
    if difference is not False:
        facets = _differences(facets, difference, by)
    across = 1 if layout.experts > 64 else {4: 2}.get(len(facets), min(len(facets), 3))
    each = canvas.rows_height(len(layout.moe_layers), 15 if len(facets) == 1 else 11)
    grid = Facets(len(facets), across, each if len(facets) <= across else min(each, 300))
    height = grid.height
    title = f"Expert utilization{by_words(by)}"
    everything = np.stack(list(facets.values()))
    if difference is False:
        meaning = f"share of the {what} that each expert gets; chance is {percent(chance)}"
        scale = canvas.around_chance(everything, chance, colours, f"Share of {what}", height)
        hover = f"%{{z:.1%}} of the {what}<br>%{{customdata:.2f}} times chance ({percent(chance)})"
    else:
        meaning = f"difference in the share of the {what}, in percentage points"
        scale = canvas.around_zero(everything, colours, "Difference", height, tickformat="+.0%")
        hover = f"%{{z:+.1%}} of the {what}"
    figure = canvas.new_figure(
        colours, title, f"{canvas.subtitle(snapshot, shares)} · {meaning}", height
    )
    for name, values in facets.items():
        grid.add(
            figure,
            name if by else None,
            canvas.whole_axis(range(layout.experts), "Expert", 16 // across),
            canvas.layer_axis(layout.moe_layers, grid.each),
            z=values.astype(np.float32),
            x=np.arange(layout.experts),
            y=list(layout.moe_layers),
            customdata=(values / chance).astype(np.float32) if difference is False else None,
            name=for_plotly(name),
            hovertemplate=f"<b>Layer %{{y}}, expert %{{x}}</b><br>{hover}"
            f"<extra>{for_plotly(name)}</extra>",
            **scale,
        )
    return figure


def load(
    snapshot: Snapshot, ranks: int | None = None, placement: Any = None, *, theme: str | None = None
) -> go.Figure:
    """By layer: the load of the busiest, the middle and the idlest experts, over the mean load.

    ``ranks`` or ``placement`` shows expert-parallel ranks instead, as ``trace.experts.rank_load``.

    >>> trace.plot.load(ranks=8)
    """
    require_recorded(snapshot, "expert_ids", "load")
    colours, experts = resolve_theme(theme), Experts(snapshot)
    unit = "expert" if ranks is None and placement is None else "rank"
    counts = experts.counts() if unit == "expert" else experts.rank_load(ranks, placement)
    loads = (counts / counts.mean(unit)).transpose("moe_layer", unit).to_numpy()
    layers = np.array(snapshot.layout.moe_layers)
    subtitle = f"{canvas.subtitle(snapshot)} · {count(loads.shape[1], unit)}; 1 is an even load"
    figure = canvas.new_figure(colours, f"Load on the {unit}s, by layer", subtitle, 280)
    low, high = np.quantile(loads, [0.25, 0.75], axis=1)
    canvas.add_band(figure, layers, low, high, colours.faint, "middle half")
    canvas.add_level(figure, layers, 1, colours, "even load")
    for name, places, colour in (
        ("busiest", loads.argmax(1), colours.series[1]),
        ("idlest", loads.argmin(1), colours.series[0]),
    ):
        figure.add_scatter(
            x=layers,
            y=loads[np.arange(len(layers)), places],
            customdata=counts[unit].to_numpy()[places],
            mode="lines+markers",
            name=name,
            line_color=colour,
            hovertemplate=f"<b>Layer %{{x}}, {unit} %{{customdata}}</b><br>"
            f"the {name}: %{{y:.2f}} times the mean load<extra></extra>",
        )
    return figure.update_layout(
        showlegend=True,
        xaxis=canvas.whole_axis(layers, "Layer"),
        yaxis={"title": "Load / mean load", "range": [0, loads.max() * 1.06]},
    )


def coactivation(snapshot: Snapshot, layer: int, *, theme: str | None = None) -> go.Figure:
    """Expert by expert: how often one layer chooses two of them for the same token.

    >>> trace.plot.coactivation(layer=12)
    """
    require_recorded(snapshot, "expert_ids", "coactivation")
    layer = number_among("layer", layer, snapshot.layout.moe_layers, "this trace's routing")
    return _pairs(
        snapshot,
        Experts(snapshot).coactivation(layer),
        f"Co-activation in layer {layer}",
        ("Other expert", "Expert"),
        "Of the tokens that visit expert %{y},<br><b>%{z:.1%}</b> also visit expert %{x}",
        theme,
    )


def transitions(
    snapshot: Snapshot, layer: int, *, to: int | None = None, theme: str | None = None
) -> go.Figure:
    """Expert by expert: where each one's tokens go in the next recorded layer, or in ``to``.

    >>> trace.plot.transitions(layer=12)
    """
    require_recorded(snapshot, "expert_ids", "transitions")
    layer = number_among("layer", layer, snapshot.layout.moe_layers, "this trace's routing")
    shares = Experts(snapshot).transitions(layer, to=to)
    after = int(shares["next_layer"])
    return _pairs(
        snapshot,
        shares,
        f"Transitions from layer {layer} to layer {after}",
        (f"Expert in layer {after}", f"Expert in layer {layer}"),
        f"Of the tokens that visit expert %{{y}} in layer {layer},<br>"
        f"<b>%{{z:.1%}}</b> visit expert %{{x}} in layer {after}",
        theme,
    )


def _pairs(
    snapshot: Snapshot,
    shares: xr.DataArray,
    title: str,
    axes: tuple[str, str],
    hover: str,
    theme: str | None,
) -> go.Figure:
    colours, chance = resolve_theme(theme), float(shares.attrs["chance"])
    values, experts = shares.to_numpy().astype(np.float32), np.arange(snapshot.layout.experts)
    figure = canvas.new_figure(colours, title, canvas.subtitle(snapshot), 440)
    figure.add_heatmap(
        z=values,
        x=experts,
        y=experts,
        hovertemplate=f"{hover}<br>(chance is {percent(chance)})<extra></extra>",
        hoverongaps=False,
        **canvas.around_chance(values, chance, colours, "Share of the row", 440),
    )
    return figure.update_layout(
        width=canvas.square_width(440),
        xaxis=canvas.whole_axis(experts, axes[0], 8),
        yaxis=canvas.whole_axis(experts, axes[1], 8) | {"autorange": "reversed", "showgrid": False},
    )


def _differences(facets: dict[str, np.ndarray], difference: Any, by: By) -> dict[str, np.ndarray]:
    if not by or len(facets) < 2:
        raise UsageError(
            f"difference={short(difference)} compares the values of a label, but by={by!r} gives "
            "only one group. Name a label that has two or more, as in by='domain'."
        )
    if difference is True:
        total = np.sum(list(facets.values()), 0)
        return {
            f"{name} minus the others": values - (total - values) / (len(facets) - 1)
            for name, values in facets.items()
        }
    pair = [value_word(str(by), value) for value in difference[:3]]
    if len(pair) != 2 or not set(pair) <= facets.keys():
        raise UsageError(
            f"difference={short(difference)} must be True, or two values of {by!r}. "
            f"Its values are {', '.join(list(facets)[:20])}."
        )
    return {f"{pair[0]} minus {pair[1]}": facets[pair[0]] - facets[pair[1]]}
