"""A run's timeline: what each step did, and how near it came to the device's peaks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from lensvllm.analysis.steps.costs import PHASES, StepCosts
from lensvllm.store.snapshot import Snapshot
from lensvllm.units import format_amount
from lensvllm.views import svg
from lensvllm.views.figures.canvas import faded, new_figure, short_model
from lensvllm.views.markup import count
from lensvllm.views.theme import Theme, resolve_theme

_MOST_BARS = 400
_PANEL, _GAP = 90, 36
_MEANS = ("tokens", "experts_read", "experts_at_random")


def timeline(snapshot: Snapshot, costs: StepCosts, theme: str | None) -> go.Figure:
    colours, steps = resolve_theme(theme), costs.steps
    bars = costs.rates(_bars(steps))
    panels = _panels(costs, bars)
    eager, merged = int(steps["eager"].sum()), int(bars["steps"].max())
    subtitle = [short_model(snapshot), count(len(steps), "step")]
    subtitle.append(
        {0: "none eager", len(steps): "all eager"}.get(eager, f"{eager:,} eager (pale)")
    )
    subtitle += [f"a bar is the mean of up to {merged:,}"] * (merged > 1)
    height = len(panels) * (_PANEL + _GAP) - _GAP
    figure = new_figure(colours, "What each step cost", " · ".join(subtitle), height)
    figure.update_layout(showlegend=True, hovermode="x", hoverdistance=-1)
    # A legend entry stands for a phase in every panel, and a click would hide it in one.
    figure.update_layout(legend={"itemclick": False, "itemdoubleclick": False})

    for place, (title, values, top, ticks) in enumerate(panels):
        end = str(place + 1) if place else ""
        axes = {"xaxis": f"x{end}", "yaxis": f"y{end}"}
        high, is_last = 1 - place * (_PANEL + _GAP) / height, place == len(panels) - 1
        figure.layout[f"yaxis{end}"] = {
            "domain": [max(high - _PANEL / height, 0), high],
            "anchor": f"x{end}",
            "range": [0, top],
            **ticks,
        }
        figure.layout[f"xaxis{end}"] = {
            "anchor": f"y{end}",
            "matches": "x" if place else None,
            "range": [0, bars["stop"].iloc[-1]],
            "showticklabels": is_last,
            "title": {"text": "Seconds on the device" if is_last else ""},
        }
        where = {"xref": f"x{end} domain", "yref": f"y{end} domain", "x": 0, "y": 1}
        figure.add_annotation(
            text=f"<b>{title}</b>", xanchor="left", yanchor="bottom", showarrow=False, **where
        )
        _add_bars(figure, bars, values, colours, 0 < eager < len(steps), not place, axes)
        figure.add_scatter(
            x=(bars["start"] + bars["stop"]).to_numpy(np.float32) / 2,
            y=values.to_numpy(np.float32),
            mode="markers",
            marker={"size": 0.1, "color": colours.faint},
            text=_hover_texts(bars),
            hovertemplate="%{text}<extra></extra>",
            showlegend=False,
            **axes,
        )
    if "experts_at_random" in bars:
        figure.add_scatter(
            x=bars[["start", "stop"]].to_numpy(np.float32).ravel(),
            y=bars["experts_at_random"].to_numpy(np.float32).repeat(2),
            mode="lines",
            name="at random",
            line={"color": colours.ink, "width": 1, "dash": "dash"},
            hoverinfo="skip",
            **axes,
        )
    return figure


def _bars(steps: pd.DataFrame) -> pd.DataFrame:
    """The steps end to end, merged if they are many. A bar is of the kind that took most time."""
    bar = np.arange(len(steps)) // math.ceil(len(steps) / _MOST_BARS)
    table = steps.reset_index().assign(bar=bar)
    bars = table.groupby("bar").agg(
        first=("step", "first"),
        last=("step", "last"),
        steps=("step", "size"),
        **{name: (name, "sum") for name in ("seconds", "flops", "bytes")},
        **{name: (name, "mean") for name in _MEANS if name in table},
    )
    kinds = table.groupby(["bar", "phase", "eager"], observed=True)["seconds"].sum().reset_index()
    longest = kinds.sort_values("seconds").drop_duplicates("bar", keep="last").set_index("bar")
    stop = bars["seconds"].cumsum()
    return bars.join(longest[["phase", "eager"]]).assign(start=stop - bars["seconds"], stop=stop)


def _panels(costs: StepCosts, bars: pd.DataFrame) -> list[tuple[str, pd.Series, float, Any]]:
    """For each: its title, its values, the top of its axis, and its ticks."""
    # On a linear axis, a prefill step would flatten every decode step.
    tokens = np.log10(bars["tokens"]) + 0.5
    powers = np.arange(0, tokens.max(), math.ceil(tokens.max() / 4)).astype(int)
    ticks: dict[str, Any] = {"tickvals": powers + 0.5, "ticktext": [f"{10**n:,}" for n in powers]}
    panels = [("Tokens in the step", tokens, max(tokens.max(), powers[-1] + 0.5) * 1.05, ticks)]
    for name, share, rate, peak, unit in (
        ("FLOPs", "flops_utilization", "flops_per_second", costs.peak_flops, "FLOP/s"),
        ("Bytes", "bandwidth_efficiency", "bytes_per_second", costs.peak_bandwidth, "B/s"),
    ):
        values = bars[rate if math.isnan(peak) else share]
        marks = svg.round_ticks(0, values.max() * 1.1, 4)
        if math.isnan(peak):
            title, texts = f"{name} a second", [format_amount(mark, unit) for mark in marks]
        else:
            title = f"{name}, as a share of {format_amount(peak * costs.setup.devices, unit)}"
            texts = [f"{mark * 100:.3g}%" for mark in marks]
        panels.append((title, values, values.max() * 1.1, {"tickvals": marks, "ticktext": texts}))
    if experts := costs.model.experts:
        most = max(layer.count for layer in experts.values())
        partly = " (estimated where not recorded)" * bool((costs.steps["routing_known"] < 1).any())
        title, ticks = f"Experts read in a layer{partly}", {"tickvals": [0, most // 2, most]}
        panels.append((title, bars["experts_read"], most * 1.05, ticks))
    return panels


def _add_bars(
    figure: go.Figure,
    bars: pd.DataFrame,
    values: pd.Series,
    theme: Theme,
    marks_eager: bool,
    in_legend: bool,
    axes: dict[str, str],
) -> None:
    """Outlines, not plotly's bars, which the static SVG could not draw."""
    colours = dict(zip(PHASES, (theme.series[1], theme.series[2], theme.series[0]), strict=True))
    for (phase, eager), own in bars.groupby(["phase", "eager"], observed=True):
        is_pale = marks_eager and eager
        figure.add_scatter(
            x=own[["start", "start", "stop", "stop"]].to_numpy(np.float32).ravel(),
            y=np.outer(values[own.index], [0, 1, 1, 0]).astype(np.float32).ravel(),
            mode="lines",
            fill="toself",
            fillcolor=faded(colours[phase], 0.4 if is_pale else 0.85),
            line={"color": theme.paper, "width": 0.5 if len(bars) <= 100 else 0},
            name=f"{phase}, eager" if is_pale else phase,
            showlegend=in_legend,
            hoverinfo="skip",
            **axes,
        )


def _hover_texts(bars: pd.DataFrame) -> list[str]:
    return [
        (f"Step {bar.first}" if bar.steps == 1 else f"Steps {bar.first} to {bar.last}")
        + f": {bar.phase}{', eager' * bar.eager}<br>{bar.tokens:,.0f} tokens in "
        + f"{bar.seconds / bar.steps * 1000:,.1f} ms<br>"
        + f"{format_amount(bar.flops_per_second, 'FLOP/s')}, "
        + format_amount(bar.bytes_per_second, "B/s")
        + (f"<br>{bar.experts_read:.1f} experts a layer" if "experts_read" in bars else "")
        for bar in bars.itertuples()
    ]
