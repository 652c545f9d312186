"""Several heatmaps in one figure, on shared axes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from lensvllm.views.markup import for_plotly

_GAP, _SIDE_GAP = 34, 0.025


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
        line, column = divmod(place, self.across)
        suffix = str(place + 1) if place else ""
        figure.add_heatmap(
            hoverongaps=False,
            showscale=not place,
            xaxis=f"x{suffix}",
            yaxis=f"y{suffix}",
            **heatmap,
        )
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
