"""Several heatmaps in one figure, on shared axes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from lensvllm.views.figures.static_svg import plain_text
from lensvllm.views.markup import for_plotly

_GAP, _SIDE_GAP, _TALLEST_NARROW = 34, 0.025, 160


@dataclass(frozen=True)
class Facets:
    count: int
    across: int
    each: float
    """The height of one, in pixels."""

    @property
    def height(self) -> float:
        return math.ceil(self.count / self.across) * (self.each + _GAP) - _GAP

    def add(
        self,
        figure: go.Figure,
        title: str | None,
        x_axis: dict[str, Any],
        y_axis: dict[str, Any],
        **heatmap: Any,
    ) -> None:
        """The next heatmap. Only the outer ones name their axes."""
        place = len(figure.data)
        suffix = _suffix(place)
        figure.add_heatmap(
            hoverongaps=False,
            showscale=not place,
            xaxis=f"x{suffix}",
            yaxis=f"y{suffix}",
            **heatmap,
        )
        self.set_axes(figure, place, x_axis, y_axis)
        if title is not None:
            figure.add_annotation(
                text=for_plotly(title, 96 // self.across),
                xref=f"x{suffix} domain",
                yref=f"y{suffix} domain",
                x=0,
                y=1,
                xanchor="left",
                yanchor="bottom",
                showarrow=False,
                font={"size": 13, "weight": 600},
            )

    def set_axes(
        self, figure: go.Figure, place: int, x_axis: dict[str, Any], y_axis: dict[str, Any]
    ) -> None:
        (line, column), suffix = divmod(place, self.across), _suffix(place)
        top, width = 1 - line * (self.each + _GAP) / self.height, (1 + _SIDE_GAP) / self.across
        sideways = [column * width, min((column + 1) * width - _SIDE_GAP, 1)]
        for own, other, axis, domain, is_outer in (
            ("x", "y", x_axis, sideways, place + self.across >= self.count),
            ("y", "x", y_axis, [max(top - self.each / self.height, 0), top], not column),
        ):
            figure.layout[f"{own}axis{suffix}"] = axis | {
                "title": axis["title"] if is_outer else {"text": ""},
                "domain": domain,
                "anchor": f"{other}{suffix}",
                "matches": own if place else None,
                "showticklabels": is_outer,
            }


def restack(figure: go.Figure, height: float, most_across: int) -> float:
    """Put at most so many facets in a line. Takes and returns the height of the plot."""
    axes = list(figure.select_xaxes())
    if len(axes) < 2 or len(axes) != len(figure.data) or axes[-1].matches != "x":
        return height
    bottom, top = figure.layout.yaxis.domain
    across = min(len({axis.domain[0] for axis in axes}), max(most_across, 1))
    facets = Facets(len(axes), across, min((top - bottom) * height, _TALLEST_NARROW / across**0.5))
    last = figure.layout[f"xaxis{_suffix(len(axes) - 1)}"]
    x_axis, y_axis = last.to_plotly_json(), figure.layout.yaxis.to_plotly_json()
    for place in range(len(axes)):
        facets.set_axes(figure, place, x_axis, y_axis)
    for note in figure.layout.annotations:
        note.update(text=for_plotly(plain_text(note.text), 34 // across), font_size=11)
    return facets.height


def _suffix(place: int) -> str:
    return str(place + 1) if place else ""
