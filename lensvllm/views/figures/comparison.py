"""The figure of a comparison: the error by layer and token, with the flips on it."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from lensvllm.analysis.comparing.divergence import Divergence
from lensvllm.analysis.rows.text import display_texts
from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.arguments import integer, short
from lensvllm.views.captions import quoted, side_names
from lensvllm.views.figures import canvas
from lensvllm.views.markup import for_plotly, token_name
from lensvllm.views.theme import Theme, resolve_theme

MOST_COLUMNS = 256


def error_map(found: Divergence, pair: Any, site: Any, theme: str | None) -> go.Figure:
    colours, line = resolve_theme(theme), _line(found, pair)
    site = found.main_site if site is None else site
    if not isinstance(site, str) or site not in found.shared.sites:
        raise UsageError(
            f"site={short(site)} was not compared.{did_you_mean(site, found.shared.sites)} Choose "
            f"from {', '.join(found.shared.sites)}."
        )
    rows = slice(*found.matching.bounds[line : line + 2])
    errors, has_layers = found.errors_at(site, rows), found.shared.layer_dim(site) is not None
    layers: list[Any] = found.shared.layers(site) if has_layers else [site]
    # A long request is drawn in runs of tokens, each with its largest error, so no spike is lost.
    run = -(-len(errors) // MOST_COLUMNS)
    starts = np.arange(0, len(errors), run)
    values = np.fmax.reduceat(errors, starts).T
    request, request_b = found.matching.table.loc[line, ["request", "request_b"]]
    positions = found.coordinate("position", rows)[starts]
    ids = found.a.token_ids(request)
    texts = np.array(display_texts(found.a.vocabulary, ids, repeat=True), object)[positions]
    flips = _flips(found, rows, starts, layers)
    height = canvas.rows_height(len(layers))
    title = f"Error of {for_plotly(site)} in request {request}"
    title += f" against {request_b}" * int(request != request_b)
    notes = _notes(found, line, values, bool(len(flips[0])), run)
    figure = canvas.new_figure(colours, title, for_plotly(" · ".join(notes), 150), height)
    names = [f"{for_plotly(token_name(t))} at {p}" for t, p in zip(texts, positions, strict=True)]
    figure.add_heatmap(
        x=np.arange(len(starts)),
        y=layers,
        text=[names] * len(layers),
        customdata=values,
        showscale=bool((values > 0).any()),
        hovertemplate="<b>%{text}</b><br>layer %{y}: error %{customdata:.3g}<extra></extra>",
        **_shades(values, colours, height),
    )
    if len(flips[0]):
        figure.add_scatter(
            x=flips[0],
            y=np.array(layers)[flips[1]],
            mode="markers",
            marker={"size": 7 if len(starts) <= 64 else 3, "color": colours.diverging[-2]},
            hovertemplate="experts flipped in layer %{y}<extra></extra>",
        )
    figure.update_layout(
        xaxis_range=[-0.5, len(starts) - 0.5],
        yaxis=canvas.layer_axis(layers, height, "Layer" * has_layers),
    )
    canvas.set_token_axis(figure, texts.tolist(), positions)
    return figure


def _shades(values: np.ndarray, theme: Theme, height: float) -> dict[str, Any]:
    """A logarithmic scale, with a blank step below it for no difference at all."""
    scale = canvas.on_log_scale(values, theme, "Error", height)
    low, high = scale["zmin"], scale["zmax"]
    zero = low - (high - low) / 9
    z = np.select([values == 0, np.isinf(values)], [zero, high], canvas.logarithms(values))
    blank, *shades = theme.sequential
    stops = zip(np.linspace(0.09, 1, len(shades)).tolist(), shades, strict=True)
    scale["colorbar"]["tickvals"].append(zero)
    scale["colorbar"]["ticktext"].append("0")
    colours = [(0, blank), (0.08, blank), *stops]
    return scale | {"z": z.astype(np.float32), "zmin": zero, "colorscale": colours}


def _line(found: Divergence, pair: Any) -> int:
    if pair is None:
        compared = found.matching.lengths > 0
        changed = (line for line in found.changes if compared[line])
        return int(next(chain(changed, found.differing), compared.argmax()))
    if not 0 <= (line := integer(pair, "pair")) < len(found.matching.table):
        raise UsageError(
            f"pair={line} is not a line of comparison.pairs, which has 0 to "
            f"{len(found.matching.table) - 1}."
        )
    if not found.matching.lengths[line]:
        raise UsageError(f"pair={line} has no compared row. Choose one that has, from .pairs.")
    return line


def _flips(
    found: Divergence, rows: slice, starts: np.ndarray, layers: list[Any]
) -> tuple[np.ndarray, ...]:
    """The column and line of each cell in which experts flipped."""
    if "expert_ids" not in found.shared.sites or isinstance(layers[0], str):
        return np.empty(0, int), np.empty(0, int)
    shares = pd.DataFrame(
        found.errors_at("expert_ids", rows), None, found.shared.layers("expert_ids")
    )
    return np.nonzero(np.logical_or.reduceat(shares.reindex(columns=layers).to_numpy() > 0, starts))


def _notes(found: Divergence, line: int, values: np.ndarray, flips: bool, run: int) -> list[str]:
    own, other = side_names(found.a, found.b)
    notes = [f"{own or 'a'} against {other or 'b'}"] * bool(own or other)
    if not (values > 0).any():
        notes.append("no difference")
    elif (values == 0).any():
        notes.append("blank cells are identical")
    notes += ["dots are flipped experts"] * flips + [f"the largest of each {run} tokens"] * (
        run > 1
    )
    if change := found.changes.get(line):
        texts = quoted(change.token_text), quoted(change.token_text_b)
        notes.append(f"position {change.position} is {texts[0]} against {texts[1]}")
    return notes
