"""A figure as SVG, for viewers that run no plotly: exported notebooks, GitHub, e-mail.

plotly's own export starts a browser, and its offline renderer puts 5 MB of script in a notebook.
This draws the heatmaps, lines and markers that ``trace.plot`` uses from the figure as it stands.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import plotly.graph_objects as go
import plotly.io

from lensvllm.views import svg
from lensvllm.views.markup import LETTER_WIDTH, columns
from lensvllm.views.svg import element, label, upright
from lensvllm.views.theme import FONT

_WIDTH = 900
_MOST_MARKERS = 1200


def with_static_svg(figure: go.Figure) -> go.Figure:
    """Make this one figure carry a static SVG whenever a notebook shows it."""
    # Set on the instance, so that the figure's type and everyone else's figures stay as they are.
    figure._ipython_display_ = figure.show = partial(_show, figure)
    return figure


def _show(figure: go.Figure, *arguments: Any, **options: Any) -> None:
    if arguments or options or plotly.io.renderers.default not in ("plotly_mimetype", "vscode"):
        plotly.io.show(figure, *arguments, **options)
        return
    from IPython.display import display

    bundle = figure._repr_mimebundle_() | {"text/plain": f"<Figure: {title_of(figure)}>"}
    if all(trace.type in _MARKS for trace in figure.data):
        try:
            bundle["image/svg+xml"] = to_svg(figure)
        except (TypeError, ValueError, IndexError) as error:
            # The user can put anything in a figure, and plotly must still get to show it.
            bundle["text/plain"] += f" (no still picture: {error})"
    display(bundle, raw=True)


def title_of(figure: go.Figure) -> str:
    return plain_text(figure.layout.title.text)


def to_svg(figure: go.Figure) -> str:
    """Draw a figure of heatmaps and scatter traces."""
    layout = figure.layout
    width, height, margin = layout.width or _WIDTH, layout.height or 450, layout.margin
    box = (margin.l, margin.t, width - margin.l - margin.r, height - margin.t - margin.b)
    paper = layout.paper_bgcolor or layout.template.layout.paper_bgcolor or "white"
    ink = layout.font.color or layout.template.layout.font.color or "black"
    parts = [
        element("rect", width=width, height=height, fill=paper),
        label(14, 24, title_of(figure), "start", font_size=16, font_weight=600),
        label(14, 46, plain_text(layout.title.subtitle.text), "start", opacity=0.7),
    ]
    axes: dict[str, _Axis] = {}
    for x_name, y_name in dict.fromkeys((t.xaxis or "x", t.yaxis or "y") for t in figure.data):
        traces = [t for t in figure.data if (t.xaxis or "x", t.yaxis or "y") == (x_name, y_name)]
        x = axes[x_name] = _Axis(layout, x_name, traces, box)
        y = axes[y_name] = _Axis(layout, y_name, traces, box)
        parts += _frame(x, y, ruled=traces[0].type != "heatmap")
        for picture in layout.images:
            size = {"width": x.end - x.start, "height": y.start - y.end}
            place = {"x": x.start, "y": y.end, "preserveAspectRatio": "none"}
            parts.append(element("image", href=picture.source, **size, **place))
        for trace in traces:
            parts += _MARKS[trace.type](trace, x, y)
    for note in layout.annotations:
        x_name, _, kind = (note.xref or "").partition(" ")
        if kind == "domain" and x_name in axes:
            x, y = axes[x_name], axes["y" + x_name[1:]]
            parts.append(
                label(x.start, y.end - 11, plain_text(note.text), "start", font_weight=600)
            )
    parts += _keys(figure, box)
    return element(
        "svg",
        "".join(parts),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        fill=ink,
        color=ink,
        font_family=FONT,
        font_size=12,
        style="max-width:100%;height:auto;white-space:pre",
    )


class _Axis:
    """Maps data to pixels, from ``start`` (left or bottom) to ``end``."""

    def __init__(self, layout: Any, name: str, traces: list[Any], box: tuple[float, ...]) -> None:
        self.horizontal = name[0] == "x"
        self.style = style = layout[f"{name[0]}axis{name[1:]}"]
        left, top, width, height = box
        self.start, self.end = (
            left + share * width if self.horizontal else top + (1 - share) * height
            for share in style.domain or (0, 1)
        )
        values = np.concatenate([np.asarray(trace[name[0]]) for trace in traces])
        self.categories = list(dict.fromkeys(values.tolist())) if style.type == "category" else []
        places = self._places(values)
        places = places[np.isfinite(places)]
        low, high = (float(places.min()), float(places.max())) if len(places) else (0.0, 1.0)
        pad = 0.5 if traces[0].type == "heatmap" else (high - low) * 0.04 or 0.5
        self.low, self.high = map(float, style.range or (low - pad, high + pad))
        if style.autorange == "reversed":
            self.low, self.high = self.high, self.low

    def __call__(self, values: Any) -> np.ndarray:
        share = (self._places(np.asarray(values)) - self.low) / (self.high - self.low)
        return self.start + share * (self.end - self.start)

    def ticks(self) -> list[tuple[float, str]]:
        style, length = self.style, abs(self.end - self.start)
        most = int(length / (60 if self.horizontal else 45))
        values: Any
        texts = style.ticktext
        if style.tickvals is not None:
            values = style.tickvals
        elif self.categories:
            values = self.categories[:: int(style.dtick or 1)]
            texts = [str(value) for value in values]
        elif style.type == "log":
            values = svg.log_ticks(self.low, self.high)
        else:
            values = svg.round_ticks(self.low, self.high, most)
        texts = _formatted(values, style) if texts is None else texts
        low, high = sorted((self.start, self.end))
        pairs = zip(self(values), map(plain_text, texts), strict=True)
        return [(place, text) for place, text in pairs if low - 1 <= place <= high + 1]

    def _places(self, values: np.ndarray) -> np.ndarray:
        if self.categories:
            index = {category: place for place, category in enumerate(self.categories)}
            return np.array([index[value] for value in values.tolist()], float)
        values = values.astype(float)
        return (
            np.log10(np.where(values > 0, values, np.nan)) if self.style.type == "log" else values
        )


def _frame(x: _Axis, y: _Axis, ruled: bool) -> Iterator[str]:
    depth = 16.0
    for place, text in x.ticks() if x.style.showticklabels is not False else []:
        if x.style.tickangle:
            depth = max(depth, columns(text) * LETTER_WIDTH + 4)
            yield upright(place, y.start + 6, text, "end", font_size=11)
        else:
            yield label(place, y.start + 13, text, font_size=11)
    for place, text in y.ticks():
        if ruled:
            line = svg.points([x.start, x.end], [place, place])
            yield element("polyline", points=line, stroke="currentColor", opacity="0.12")
        if y.style.showticklabels is not False:
            yield label(x.start - 6, place, text, "end", font_size=11)
    yield label((x.start + x.end) / 2, y.start + depth + 18, plain_text(x.style.title.text))
    yield upright(20, (y.start + y.end) / 2, plain_text(y.style.title.text))


def _heatmap(trace: Any, x: _Axis, y: _Axis) -> Iterator[str]:
    values = np.asarray(trace.z, float)
    low, high = _limits(trace)
    rgba = svg.paint((values - low) / (high - low), _scale(trace.colorscale))
    xs, ys = x(trace.x), y(trace.y)
    (left, width), (top, height) = _extent(xs, x), _extent(ys, y)
    rgba[..., 3] = rgba[..., 3] * (trace.opacity or 1)
    yield svg.picture(rgba if ys[0] <= ys[-1] else rgba[::-1], left, top, width, height)
    if trace.texttemplate:
        dark = rgba[..., :3] @ [0.3, 0.59, 0.11] < 128
        # One element a line and colour, since a notebook keeps every byte.
        for line, (texts, place) in enumerate(zip(trace.text, ys, strict=True)):
            for shade, chosen in (("#fff", dark[line]), ("#222", ~dark[line])):
                cells = "".join(
                    f'<tspan x="{xs[i]:.0f}">{html.escape(plain_text(texts[i]))}</tspan>'
                    for i in np.flatnonzero(chosen)
                )
                yield element(
                    "text", cells, y=place + 3, fill=shade, font_size=9, text_anchor="middle"
                )


def _extent(centres: np.ndarray, axis: _Axis) -> tuple[float, float]:
    """Where evenly spaced cells begin, and how far they reach."""
    if len(centres) == 1:
        return min(axis.start, axis.end), abs(axis.end - axis.start)
    cell = float(np.ptp(centres)) / (len(centres) - 1)
    return float(centres.min()) - cell / 2, cell * len(centres)


def _scatter(trace: Any, x: _Axis, y: _Axis) -> Iterator[str]:
    xs, ys, mode = x(trace.x), y(trace.y), trace.mode or "lines"
    if trace.fill == "toself":
        yield element("polygon", points=svg.points(xs, ys), fill=trace.fillcolor)
    elif "lines" in mode:
        yield element(
            "polyline",
            points=svg.points(xs, ys),
            fill="none",
            stroke=trace.line.color or "currentColor",
            stroke_width=trace.line.width or 2,
            stroke_dasharray="5 4" if trace.line.dash else None,
        )
    if "markers" in mode:
        sizes = np.broadcast_to(6 if trace.marker.size is None else trace.marker.size, xs.shape)
        shown = np.flatnonzero(np.isfinite(xs + ys))[:: len(xs) // _MOST_MARKERS + 1]
        dots = "".join(
            f'<circle cx="{xs[i]:.0f}" cy="{ys[i]:.0f}" r="{sizes[i] / 2:.1f}"/>' for i in shown
        )
        yield element("g", dots, fill=_colour(trace), fill_opacity=trace.marker.opacity)


_MARKS = {"heatmap": _heatmap, "scatter": _scatter}


def _keys(figure: go.Figure, box: tuple[float, ...]) -> Iterator[str]:
    left, top, height = box[0] + box[2] + 16, box[1], min(box[3], 260) - 24
    named = [t for t in figure.data if t.type == "scatter" and t.name and t.showlegend is not False]
    for place, trace in enumerate(named if figure.layout.showlegend else []):
        y = top + 10 + place * 20
        yield element("rect", x=left, y=y - 5, width=10, height=10, rx=2, fill=_colour(trace))
        yield label(left + 16, y, plain_text(trace.name), "start")
    for trace in figure.data:
        if trace.type == "heatmap" and trace.showscale is not False:
            bar, (low, high) = trace.colorbar, _limits(trace)
            ramp = svg.paint(np.linspace(1, 0, 96)[:, None], _scale(trace.colorscale))
            yield label(left, top + 6, plain_text(bar.title.text), "start")
            yield svg.picture(ramp, left, top + 24, 12, height)
            values = svg.round_ticks(low, high) if bar.tickvals is None else bar.tickvals
            texts = _formatted(values, bar) if bar.ticktext is None else bar.ticktext
            for value, text in zip(values, texts, strict=True):
                y = top + 24 + height * (high - value) / (high - low)
                yield label(left + 17, y, plain_text(text), "start", font_size=11)


def _limits(trace: Any) -> tuple[float, float]:
    low = np.nanmin(trace.z) if trace.zmin is None else trace.zmin
    high = np.nanmax(trace.z) if trace.zmax is None else trace.zmax
    return low, high if high > low else low + 1


def _colour(trace: Any) -> str:
    choices = (trace.fillcolor, trace.marker.color, trace.line.color)
    return next((colour for colour in choices if isinstance(colour, str)), "currentColor")


def _scale(stops: Any) -> list[tuple[float, list[float]]]:
    def channels(colour: str) -> list[float]:
        if colour.startswith("#"):
            return [*bytes.fromhex(colour[1:7]), 255]
        red, green, blue = map(float, re.findall(r"[\d.]+", colour)[:3])
        return [red, green, blue, 255]

    return [(stop, channels(colour)) for stop, colour in stops]


def _formatted(values: Any, style: Any) -> list[str]:
    show = "{:.0%}".format if (style.tickformat or "").endswith("%") else svg.number
    return [
        (value if isinstance(value, str) else show(value)) + (style.ticksuffix or "")
        for value in values
    ]


def plain_text(markup: object) -> str:
    return html.unescape(re.sub("<[^>]*>", "", str("" if markup is None else markup)))
