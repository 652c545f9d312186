"""The losses of a knock-out, beside those of its random masks."""

from __future__ import annotations

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from lensvllm.errors import UsageError
from lensvllm.views.captions import base_name
from lensvllm.views.figures import canvas
from lensvllm.views.markup import columns, count, for_plotly, shorten
from lensvllm.views.theme import resolve_theme

MOST_LINES = 144
_LONGEST_NAME = 20


def knock_out(
    table: pd.DataFrame, controls: np.ndarray, model: str, tokens: int, theme: str | None
) -> go.Figure:
    """``controls`` holds the random masks' increases for each line of ``table``."""
    colours = resolve_theme(theme)
    if len(table) > MOST_LINES:
        raise UsageError(
            f"This knock-out has {len(table):,} pairs of a mask and a domain, and the figure shows "
            f"at most {MOST_LINES}. result.table.increase.unstack() has them all."
        )
    masks, domains = (table.index.get_level_values(level) for level in ("mask", "domain"))
    y = np.arange(len(table)) + 0.6 * pd.factorize(masks)[0]
    plain = [
        f"{shorten(domain, _LONGEST_NAME)} text without {shorten(mask, _LONGEST_NAME)} experts"
        for mask, domain in table.index
    ]
    names = np.array([for_plotly(name) for name in plain])
    subtitle = (
        f"{for_plotly(base_name(model))} · "
        f"{count(tokens, 'held-out token')} · lines span one standard error over prompts each way"
    )
    figure = canvas.new_figure(
        colours, "What masking experts costs each domain", subtitle, max(26 * (y[-1] + 1.4), 130)
    )
    canvas.zero_line(figure, colours, span := [y[-1] + 0.7, -0.7])
    figure.add_scatter(
        x=controls.ravel(),
        y=y.repeat(controls.shape[1]),
        mode="markers",
        name="Random mask",
        marker={"color": colours.faint, "size": 6, "opacity": 0.55},
        hovertemplate="A random mask of the same size: %{x:+.3f}<extra></extra>",
    )
    is_own = np.asarray(masks == domains)
    kinds = {
        "Own domain": (is_own, colours.series[1]),
        "Other domain": (~is_own, colours.series[0]),
    }
    for kind, (chosen, colour) in kinds.items():
        lines = table[chosen]
        # Lines, since the static SVG has no error bars.
        for middle, error, level in zip(
            lines.increase, lines.standard_error, y[chosen], strict=True
        ):
            if np.isfinite(error):
                figure.add_scatter(
                    x=[middle - error, middle + error],
                    y=[level, level],
                    mode="lines",
                    line={"color": colour, "width": 2},
                    hoverinfo="skip",
                    legendgroup=kind,
                    showlegend=False,
                )
        if len(lines):
            figure.add_scatter(
                x=lines.increase.to_numpy(),
                y=y[chosen],
                mode="markers",
                name=kind,
                legendgroup=kind,
                marker={"color": colour, "size": 10},
                text=names[chosen],
                customdata=lines[["baseline", "displaced"]].to_numpy(),
                hovertemplate="<b>%{text}</b><br>%{x:+.3f} on a loss of %{customdata[0]:.3f}<br>"
                "%{customdata[1]:.1%} of its choices are displaced<extra></extra>",
            )
    return figure.update_layout(
        showlegend=True,
        legend_tracegroupgap=0,
        margin_l=20 + round(6.2 * max(map(columns, plain))),
        xaxis_title_text="Increase in loss (nats a token)",
        yaxis={"tickvals": y.tolist(), "ticktext": names.tolist(), "range": span},
    )
