"""Routing over a whole trace."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from lensvllm.analysis.experts import Experts
from lensvllm.errors import UsageError
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.checks import require_site
from lensvllm.views.figures import canvas
from lensvllm.views.figures.groups import By, require_few, split
from lensvllm.views.markup import for_plotly, percent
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
    value less the mean of the others, and a pair of values shows the first less the second.
    ``weighted`` shows the share of the mixing weight instead.

    >>> trace.plot.expert_utilization("domain", difference=("code", "prose"))  # doctest: +SKIP
    """
    require_site(snapshot, "expert_ids", "expert_utilization")
    colours, layout = resolve_theme(theme), snapshot.layout
    if difference is False or difference is True:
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
    down = math.ceil(len(facets) / across)
    each = canvas.rows_height(len(layout.moe_layers), 15 if len(facets) == 1 else 11)
    each = each if down == 1 else min(each, 300)
    height = down * (each + 34) - 34
    title = "Expert utilization" + (f" by {for_plotly(_joined(by))}" if by else "")
    everything = np.stack(list(facets.values()))
    if difference is False:
        meaning = f"share of the {what} that each expert gets; chance is {percent(chance)}"
        scale = canvas.around_chance(everything, chance, colours, f"Share of {what}", height)
        hover = f"%{{z:.1%}} of the {what}<br>%{{customdata:.2f}} times chance ({percent(chance)})"
    else:
        meaning = f"difference in the share of the {what}, in percentage points"
        scale = canvas.around_zero(everything, colours, "Difference", height, tickformat="+.0%")
        hover = f"%{{z:+.1%}} of the {what}"
    figure = canvas.new_figure(colours, title, f"{canvas.source(snapshot)} · {meaning}", height)
    for place, (name, values) in enumerate(facets.items()):
        line, column = divmod(place, across)
        suffix = str(place + 1) if place else ""
        figure.add_heatmap(
            z=values.astype(np.float32),
            x=np.arange(layout.experts),
            y=list(layout.moe_layers),
            customdata=(values / chance).astype(np.float32) if difference is False else None,
            name=for_plotly(name),
            hovertemplate=f"<b>Layer %{{y}}, expert %{{x}}</b><br>{hover}"
            f"<extra>{for_plotly(name)}</extra>",
            hoverongaps=False,
            showscale=place == 0,
            xaxis=f"x{suffix}",
            yaxis=f"y{suffix}",
            **scale,
        )
        is_lowest = place + across >= len(facets)
        top = 1 - line * (each + 34) / height
        left = column * 1.025 / across
        figure.layout[f"xaxis{suffix}"] = canvas.whole_axis(
            range(layout.experts), "Expert" if is_lowest else "", 16 // across
        ) | {
            "domain": [left, min(left + 1.025 / across - 0.025, 1)],
            "anchor": f"y{suffix}",
            "matches": "x" if place else None,
            "showticklabels": is_lowest,
        }
        figure.layout[f"yaxis{suffix}"] = canvas.layer_axis(
            layout.moe_layers, each, "" if column else "Layer"
        ) | {
            "domain": [max(top - each / height, 0), top],
            "anchor": f"x{suffix}",
            "matches": "y" if place else None,
            "showticklabels": column == 0,
        }
        if by:
            figure.add_annotation(
                text=for_plotly(name, 96 // across),
                xref=f"x{suffix} domain",
                yref=f"y{suffix} domain",
                x=0,
                y=1,
                xanchor="left",
                yanchor="bottom",
                showarrow=False,
                font={"size": 13, "weight": 600},
            )
    return figure


def _joined(by: By) -> str:
    return by if isinstance(by, str) else " and ".join(by or ())


def _differences(facets: dict[str, np.ndarray], difference: Any, by: By) -> dict[str, np.ndarray]:
    if not by or len(facets) < 2:
        raise UsageError(
            f"difference={difference!r} compares the values of a label, but by={by!r} gives only "
            "one group. Name a label that has two or more, as in by='domain'."
        )
    if difference is True:
        total = np.sum(list(facets.values()), 0)
        return {
            f"{name} less the others": values - (total - values) / (len(facets) - 1)
            for name, values in facets.items()
        }
    pair = [str(value) for value in difference] if isinstance(difference, list | tuple) else []
    if len(pair) != 2 or not set(pair) <= facets.keys():
        raise UsageError(
            f"difference={difference!r} must be True, or two values of {by!r}. "
            f"Its values are {', '.join(list(facets)[:20])}."
        )
    return {f"{pair[0]} less {pair[1]}": facets[pair[0]] - facets[pair[1]]}
