"""What every figure shares: its frame, axes and colour scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import plotly.graph_objects as go
import xarray as xr

from lensvllm.store.snapshot import Snapshot
from lensvllm.views import svg
from lensvllm.views.captions import row_count, row_noun, short_name
from lensvllm.views.figures.narrow import with_fitted_export
from lensvllm.views.figures.static_svg import with_static_svg
from lensvllm.views.markup import (
    LETTER_WIDTH,
    cell_word,
    columns,
    count,
    for_plotly,
    percent,
)
from lensvllm.views.theme import FONT, Theme, chance_ceiling

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 140, 84, 56

Figure: TypeAlias = go.Figure


def new_figure(theme: Theme, title: str, subtitle: str, plot_height: float) -> go.Figure:
    """An empty figure. The titles are plotly markup, so users' text comes escaped."""
    axis = {
        "gridcolor": theme.grid,
        "linecolor": theme.grid,
        "zeroline": False,
        "ticks": "",
        "ticklabelstandoff": 3,
        "automargin": True,
        "title": {"standoff": 8, "font": {"size": 12}},
        "tickfont": {"size": 11, "color": theme.faint},
    }
    height = round(plot_height + _TOP + _BOTTOM)
    # A small template of our own: plotly's add 7 kB to every figure in a notebook.
    template = {
        "paper_bgcolor": theme.paper,
        "plot_bgcolor": theme.paper,
        "font": {"family": FONT, "size": 12, "color": theme.ink},
        "colorway": theme.series,
        "hoverlabel": {
            "bgcolor": theme.paper,
            "bordercolor": theme.faint,
            "font": {"color": theme.ink},
            "align": "left",
        },
        "xaxis": axis | {"showgrid": False},
        "yaxis": axis,
    }
    layout = {
        "template": {"layout": template},
        "title": {
            "text": title,
            "subtitle": {"text": subtitle, "font": {"size": 12, "color": theme.faint}},
            "font": {"size": 16, "weight": 600},
            "xref": "container",
            "x": 0,
            "pad": {"l": 14},
            "yref": "container",
            "y": 1 - 28 / height,
            "yanchor": "bottom",
        },
        "height": height,
        "margin": {"l": _LEFT, "r": _RIGHT, "t": _TOP, "b": _BOTTOM},
        "showlegend": False,
        "modebar": {"remove": ["sendChartToCloud"]},
    }
    return with_fitted_export(with_static_svg(go.Figure(layout=layout)))


def zero_line(figure: go.Figure, theme: Theme, span: list[float]) -> None:
    """At x = 0. It is a trace, since the static SVG draws no shapes."""
    line = {"color": theme.faint, "width": 1, "dash": "dash"}
    figure.add_scatter(
        x=[0, 0], y=span, mode="lines", line=line, hoverinfo="skip", showlegend=False
    )


def subtitle(snapshot: Snapshot, measure: xr.DataArray | None = None) -> str:
    """The model and the amount of data, for a subtitle. A measure may leave out some rows."""
    tokens = None if measure is None else measure.attrs.get("tokens")
    return f"{short_model(snapshot)} · {count(tokens or row_count(snapshot), row_noun(snapshot))}"


def short_model(snapshot: Snapshot) -> str:
    return for_plotly(short_name(snapshot))


def rows_height(rows: int, each: float = 15) -> float:
    return min(max(rows * each, 130), 560)


def layer_axis(layers: Sequence[int], pixels: float, title: str = "Layer") -> dict[str, Any]:
    """Layers downwards, evenly spaced whichever were recorded, under their real numbers."""
    return {
        "title": {"text": title},
        "type": "category",
        "range": [len(layers) - 0.5, -0.5],
        "dtick": svg.stride(len(layers), pixels / 22),
        "tick0": 0,
        "showgrid": False,
    }


def whole_axis(numbers: Sequence[int] | np.ndarray, title: str, most: int = 16) -> dict[str, Any]:
    """An axis of experts or layers, which has no tick between two of them."""
    ticks = [int(n) for n in numbers[:: svg.stride(len(numbers), most)]]
    return {"title": {"text": title}, "tickvals": ticks, "tickangle": 0}


def channel_axis(count: int) -> dict[str, Any]:
    angle = -90 if count > 24 else 0
    return {"title": "Channel, largest first", "type": "category", "dtick": 1, "tickangle": angle}


def set_token_axis(figure: go.Figure, texts: Sequence[str], positions: np.ndarray) -> None:
    """Name columns 0, 1, … by their tokens. A category axis would merge a repeated token."""
    every = svg.stride(len(texts), 64)
    if every > 2:
        places = list(range(0, len(texts), svg.stride(len(texts), 12)))
        names = [str(position) for position in positions[places]]
        figure.update_xaxes(title_text="Position", tickvals=places, ticktext=names, tickangle=0)
        return
    names = [cell_word(text) for text in texts[::every]]
    longest = round(max(map(columns, names)) * LETTER_WIDTH)
    is_upright = longest * len(names) > 640
    room = max(longest - 10, 0) * is_upright
    figure.update_xaxes(
        title_text="Token" if every == 1 else "Token (every second one is named)",
        tickvals=list(range(0, len(texts), every)),
        ticktext=[for_plotly(name) for name in names],
        tickangle=-90 * is_upright,
        tickfont_color=figure.layout.template.layout.font.color,
    )
    figure.update_layout(height=figure.layout.height + room, margin_b=_BOTTOM + room)


def colour_bar(title: str, pixels: float, **ticks: Any) -> dict[str, Any]:
    return {
        # The blank line keeps the title off the top tick.
        "title": {"text": f"{title}<br><sup> </sup>", "font": {"size": 12}},
        "thickness": 12,
        "outlinewidth": 0,
        "lenmode": "pixels",
        "len": min(pixels + 20, 280),
        "y": 1,
        "yanchor": "top",
        "ypad": 0,
        "tickfont": {"size": 11},
        **ticks,
    }


def colour_scale(
    low: float, high: float, colours: Sequence[str], title: str, pixels: float, **ticks: Any
) -> dict[str, Any]:
    """Heatmap settings for colours spread evenly over a range, with their bar."""
    bar = colour_bar(title, pixels, **ticks)
    return {"zmin": low, "zmax": high, "colorscale": colours, "colorbar": bar}


def around_chance(
    shares: np.ndarray, chance: float, theme: Theme, title: str, pixels: float
) -> dict[str, Any]:
    """Heatmap settings for shares: blue below chance, blank at it, orange above."""
    # Chance is 0 for the co-activation of a top-1 router, and 1 where every expert is used.
    top = chance_ceiling(shares, chance) or 1
    centre = min(max(chance / top, 1e-6), 1 - 1e-6)
    stops = [*np.linspace(0, centre, 4).tolist(), *np.linspace(centre, 1, 4)[1:].tolist()]
    ticks = [t for t in svg.round_ticks(0, top * 0.9, 5).tolist() if abs(t - chance) > top * 0.07]
    names = [percent(tick) for tick in ticks]
    if top > chance:
        ticks.append(top)
        names.append("≥ " * bool((shares > top).any()) + percent(top))
    return {
        "zmin": 0,
        "zmid": chance,
        "zmax": top,
        "colorscale": list(zip(stops, theme.diverging, strict=True)),
        "colorbar": colour_bar(
            title, pixels, tickvals=[*ticks, chance], ticktext=[*names, f"{percent(chance)} chance"]
        ),
    }


def around_zero(
    values: np.ndarray, theme: Theme, title: str, pixels: float, **ticks: Any
) -> dict[str, Any]:
    """Heatmap settings for signed values, with outliers trimmed."""
    known = np.abs(values[np.isfinite(values)])
    reach = (float(np.quantile(known, 0.995) or known.max()) if known.size else 0) or 1
    if known.size and known.max() > reach:
        ticks = _clipped_ticks(reach, "%" in ticks.get("tickformat", ""))
    return colour_scale(-reach, reach, theme.diverging, title, pixels, **ticks) | {"zmid": 0}


def _clipped_ticks(reach: float, is_share: bool) -> dict[str, Any]:
    def name(value: float) -> str:
        return f"{100 * value:+.3g}%" if is_share else svg.number(value)

    inner = svg.round_ticks(-0.8 * reach, 0.8 * reach, 4).tolist()
    names = [name(tick) if tick else "0" for tick in inner]
    ends = f"≤ {name(-reach)}", f"≥ {name(reach)}"
    return {"tickvals": [-reach, *inner, reach], "ticktext": [ends[0], *names, ends[1]]}


def faded(colour: str, opacity: float) -> str:
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def add_band(
    figure: go.Figure, x: Any, low: Any, high: Any, colour: str, name: str | None = None
) -> None:
    x, low, high = (values[np.isfinite(low + high)] for values in (x, low, high))
    figure.add_scatter(
        x=np.concatenate([x, x[::-1]]),
        y=np.concatenate([low, high[::-1]]),
        mode="lines",
        fill="toself",
        fillcolor=faded(colour, 0.18),
        line_width=0,
        hoverinfo="skip",
        name=name,
        showlegend=name is not None,
    )


def add_level(figure: go.Figure, x: np.ndarray, level: float, theme: Theme, name: str) -> None:
    """A dashed line to compare against."""
    figure.add_scatter(
        x=[x.min(), x.max()],
        y=[level, level],
        mode="lines",
        name=name,
        line={"color": theme.faint, "width": 1, "dash": "dash"},
        hoverinfo="skip",
    )


def square_width(plot_height: int) -> int:
    return plot_height + _LEFT + _RIGHT


def logarithms(values: np.ndarray) -> np.ndarray:
    return np.log10(np.where(np.isfinite(values) & (values > 0), values, np.nan)).astype(np.float32)


def on_log_scale(values: np.ndarray, theme: Theme, title: str, pixels: float) -> dict[str, Any]:
    """Heatmap settings for the ``logarithms`` of sizes; plotly has no logarithmic colour axis."""
    logs = logarithms(values)
    known = logs[np.isfinite(logs)]
    low, high = (float(known.min()), float(known.max())) if known.size else (0.0, 1.0)
    high = max(high, low + 0.01)
    ticks = np.log10(svg.log_ticks(low, high)).tolist()
    names = [svg.number(10**tick) for tick in ticks]
    return colour_scale(low, high, theme.sequential, title, pixels, tickvals=ticks, ticktext=names)
