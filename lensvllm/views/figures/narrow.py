"""Laying a figure out again for a narrow page, such as one column of a paper."""

from __future__ import annotations

import inspect
import math
import re
import textwrap
from typing import Any

import plotly.graph_objects as go
import plotly.io

from lensvllm.errors import WrongTypeError
from lensvllm.plan.arguments import integer, short
from lensvllm.views.figures.facets import restack
from lensvllm.views.figures.static_svg import plain_text
from lensvllm.views.markup import columns

ROOMY, _NARROWEST = 720, 240
_LEFT, _KEY, _FACET, _SMALL_FACET = 46, 84, 150, 90
_TITLE, _SMALL = 13, 10
"""Font sizes. A letter is at most about 0.6 as wide."""


def fit_figure(figure: go.Figure, width: int) -> go.Figure:
    """A copy of a lensvllm figure for ``width`` pixels, of which 96 make an inch.

    Under 720 pixels, titles wrap, facets stack, the legend moves below, and crowded labels are
    thinned. The figures' own ``write_image`` and ``to_image`` do this by themselves.

    >>> fit_figure(trace.plot.expert_utilization(by="domain"), 324).layout.width
    324
    """
    if not isinstance(figure, go.Figure):
        raise WrongTypeError(f"fit_figure takes a plotly figure, not {short(figure)}.")
    width, figure = integer(width, "width", _NARROWEST, 1 << 14), go.Figure(figure)
    layout = figure.layout
    was_wide = layout.width
    layout.width = width
    sizes = layout.height, *(layout.margin[side] for side in "lrtb")
    if width >= min(was_wide or ROOMY, ROOMY) or None in sizes:
        return figure
    has_bar = any(_bar(trace) for trace in figure.data)
    across = width - _LEFT - (right := _KEY if has_bar else 12)
    down = layout.height - layout.margin.t - layout.margin.b
    facet = _FACET if len(figure.data) <= 4 else _SMALL_FACET
    if was_wide:
        # A figure with a width of its own has square cells, or an image.
        down *= across / (was_wide - layout.margin.l - layout.margin.r)
    down = restack(figure, down, across // facet)
    top, bottom = _wrap_titles(layout, width), layout.margin.b + _move_legend(figure, width)
    layout.margin = {"l": _LEFT, "r": right, "t": top, "b": bottom}
    layout.height = round(top + down + bottom)
    layout.title.update(y=1 - 20 / layout.height, yanchor="auto", pad={"l": 4})
    for axis in figure.select_xaxes():
        _thin_ticks(figure, axis, across * (axis.domain[1] - axis.domain[0] if axis.domain else 1))
    for trace in figure.data:
        if bar := _bar(trace):
            title = {"text": " ".join(_lines_of(bar.title.text)), "side": "right"}
            bar.update(title=title, thickness=8, xpad=2, len=min(bar.len or down, down))
            bar.title.font.size = bar.tickfont.size = _SMALL - 1
        if trace.type == "heatmap" and trace.texttemplate:
            trace.textfont.size = None
    figure.update_xaxes(title_font_size=_SMALL, tickfont_size=_SMALL - 1)
    figure.update_yaxes(title_font_size=_SMALL, tickfont_size=_SMALL - 1)
    return figure


def _lines_of(markup: str | None) -> list[str]:
    return [part for part in re.split("<br>|</?sup>", markup or "") if part.strip()]


def with_fitted_export(figure: go.Figure) -> go.Figure:
    """Make this one figure fit itself to the width at which it is exported."""

    def export(method: str) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            own = inspect.signature(getattr(plotly.io, method))
            options = own.bind(figure, *arguments, **options).arguments
            del options["fig"]
            width = options.get("width")
            fitted = fit_figure(figure, max(round(width), _NARROWEST)) if width else figure
            size = {"width": fitted.layout.width or 900, "height": fitted.layout.height}
            given = {name: value for name, value in options.items() if value is not None}
            return getattr(go.Figure, method)(fitted, **size | given)

        call.__doc__ = getattr(go.Figure, method).__doc__
        return call

    figure.write_image, figure.to_image = export("write_image"), export("to_image")
    return figure


def _bar(trace: Any) -> Any:
    owner = trace if trace.type == "heatmap" else getattr(trace, "marker", None)
    if owner is None or not (owner is trace if owner.showscale is None else owner.showscale):
        return None
    return owner.colorbar


def _wrap_titles(layout: Any, width: int) -> int:
    """Returns the room that they take."""
    height = 30 if layout.annotations else 16
    for part, size in ((layout.title, _TITLE), (layout.title.subtitle, _SMALL)):
        lines = textwrap.wrap(part.text or "", int(width / size / 0.6), break_long_words=False)
        part.update(text="<br>".join(lines), font_size=size)
        height += round(1.35 * size * len(lines))
    return height + 20


def _move_legend(figure: go.Figure, width: int) -> int:
    """Returns the room that it takes."""
    names = [t.name for t in figure.data if t.name and t.showlegend is not False]
    if not (figure.layout.showlegend and names):
        return 0
    widest = 46 + 0.6 * _SMALL * max(columns(plain_text(name)) for name in names)
    figure.layout.legend.update(
        orientation="h", xref="container", yref="container", x=0, y=0, xanchor="left",
        yanchor="bottom", font_size=_SMALL, title={"side": "top", "font": {"size": _SMALL}},
    )  # fmt: skip
    lines = math.ceil(len(names) / max(width // widest, 1))
    return 20 * (lines + bool(figure.layout.legend.title.text))


def _thin_ticks(figure: go.Figure, axis: Any, pixels: float) -> None:
    if axis.tickvals is not None:
        names = axis.tickvals if axis.ticktext is None else axis.ticktext
    elif axis.type == "category":
        names = next((trace.x for trace in figure.data if trace.x is not None), ())
    else:
        return
    longest = max((columns(plain_text(str(name))) for name in names), default=1)
    room = 5 + 0.6 * _SMALL * longest
    if axis.tickangle or (longest > 4 and room * len(names) > pixels):
        axis.tickangle, room = -90, _SMALL
    every = max(math.ceil(room * len(names) / pixels), 1)
    if axis.tickvals is None:
        axis.dtick = max(every, axis.dtick or 1)
    else:
        axis.tickvals, axis.ticktext = axis.tickvals[::every], [str(n) for n in names[::every]]
