"""The heatmap from which everything else is reached."""

from __future__ import annotations

from typing import Any

import numpy as np

from lensvllm.analysis.rows.groups import ratio
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertColoring
from lensvllm.views.explorer.feature_coloring import FeatureColoring
from lensvllm.views.explorer.panels.features import ranked_features
from lensvllm.views.explorer.panels.parts import (
    CellGrid,
    chart,
    chip,
    chip_row,
    faint,
    packed,
    panel_heading,
    sets,
)
from lensvllm.views.explorer.state import State
from lensvllm.views.explorer.value_colorings import ScalarColoring, VectorColoring
from lensvllm.views.markup import count, for_html, percent, shorten
from lensvllm.views.svg import element, label
from lensvllm.views.theme import GREEN, SIGNED, chance_ceiling

_WIDTH = 640
_MARKING = 6


def heatmap(state: State) -> str:
    """Layer by expert or by channel, or a ranked list of features. A click chooses a cell."""
    if not state.size:
        return panel_heading("No token passes these filters") + faint(
            "Set one of them back to all."
        )
    if isinstance(coloring := state.coloring, FeatureColoring):
        return ranked_features(state, coloring)
    grid = CellGrid(coloring, 36, 4, _WIDTH - 116, min(max(len(coloring.layers) * 12, 84), 300))
    if isinstance(coloring, ScalarColoring):
        return _scalars(state, coloring, grid)
    if not isinstance(coloring, ExpertColoring):
        return _vectors(state, grid)
    by = state.focus.by
    return _experts(state, coloring, grid) if by is None else _leaders(state, coloring, grid, by)


def _experts(state: State, coloring: ExpertColoring, grid: CellGrid) -> str:
    shares = coloring.counts(state.focus.filters, state.focus.request) / state.size
    scale = state.leader or state
    assert scale.experts is not None
    usual = scale.experts.counts(scale.focus.filters, scale.focus.request) / max(scale.size, 1)
    top = max(chance_ceiling(usual, coloring.chance), coloring.chance + 1e-9)

    def shade(values: np.ndarray) -> np.ndarray:
        return svg.paint(np.interp(values, [0, coloring.chance, top], [0, 0.5, 1]), SIGNED)

    ticks = {
        0: "0%",
        1: "≥ " * bool(shares.max() > top) + percent(top),
        coloring.chance / top: f"{percent(coloring.chance)} chance",
    }
    key = _key(grid, shade(np.linspace(top, 0, 64)[:, None]), ticks)
    hover = {"chance": coloring.chance, **packed(shares)}
    picture = _chart(state, grid, shade(shares), key, "expert utilization", **hover)
    note = "share of the tokens that visit each expert"
    if (furthest := np.abs(shares / coloring.chance - 1).max()) < 0.25:
        # Otherwise an even load looks like a picture that failed to draw.
        note = f"even: each expert is within {percent(furthest)} of its share by chance"
    note += " · click a cell"
    return panel_heading("Expert utilization", note) + picture


def _leaders(state: State, coloring: ExpertColoring, grid: CellGrid, by: str) -> str:
    if len(groups := state.shares_by_value(coloring)) < 2:
        return _experts(state, coloring, grid) + faint(
            f"These tokens have no two values of {for_html(by)}, so colours are against chance."
        )
    names, hues, shares = zip(*groups, strict=True)
    leaders, ranked = np.argmax(shares, 0), np.sort(shares, 0)
    leads = ranked[-1] - ranked[-2]
    reach = max(float(leads.max()), coloring.chance)
    colours = np.array([[*bytes.fromhex(hue[1:]), 0] for hue in hues], np.uint8)[leaders]
    colours[..., 3] = (255 * leads / reach).round()
    left = grid.left + grid.width + 8
    legend = "".join(
        element("rect", x=left, y=grid.top + 2 + 12 * place, width=8, height=8, rx=2, fill=hue)
        + label(left + 12, grid.top + 6 + 12 * place, shorten(name, 11), "start", font_size=10)
        for place, (name, hue) in enumerate(zip(names, hues, strict=True))
    )
    hover = {"names": names, "leaders": "".join(map(str, leaders.ravel())), **packed(leads)}
    picture = _chart(state, grid, colours, legend, "the experts' preferences", **hover)
    note = f"which uses each one most; full colour is a lead of {percent(reach)[:-1]} points"
    marking = [
        _marking(coloring, name, hue, np.where(leaders == place, leads, 0))
        for place, (name, hue) in enumerate(zip(names, hues, strict=True))
    ]
    heading = panel_heading(f"Experts by {for_html(by, 24)}", f"{note} · click a cell")
    return heading + picture + faint("The largest leads, as layer.expert", "div") + "".join(marking)


def _marking(coloring: ExpertColoring, name: str, hue: str, leads: np.ndarray) -> str:
    """The experts in which one value leads by most."""
    chips = []
    for flat in np.argsort(-leads, axis=None, kind="stable")[: min(_MARKING, (leads > 0).sum())]:
        index, expert = divmod(int(flat), leads.shape[1])
        layer, points = coloring.layers[index], f"{100 * leads[index, expert]:.0f}"
        tip = f"Layer {layer}, expert {expert}: {name} leads by {points} points"
        action = sets(view=coloring.name, layer=layer, column=expert)
        chips.append(chip(f"{layer}.{expert}", f"+{points}", data_set=action, data_tip=tip))
    title = element("span", for_html(name, 14), style=f"color:{hue};min-width:64px")
    return chip_row(title, *chips) if chips else ""


def _vectors(state: State, grid: CellGrid) -> str:
    values = state.sample.values[:, state.mask[state.sample.rows]]
    known = np.isfinite(values)
    means = np.where(known, values, 0).sum(1) / np.maximum(known.sum(1), 1)
    reach = float(np.abs(means[:, 1:]).max()) or 1
    # One or two channels dwarf the rest, which a linear scale would leave blank.
    colours = svg.paint(0.5 + np.sign(means) * np.sqrt(np.abs(means) / reach) / 2, SIGNED)
    norms = np.median(np.nan_to_num(values[..., 0]), 1)
    greens = [(0, (*GREEN, 40)), (1, (*GREEN, 255))]
    colours[:, 0] = svg.paint(norms / (norms.max() or 1), greens)
    means[:, 0] = 0
    noun = state.coloring.noun
    ticks = {0.5 + r / 2: f"{r * abs(r) * reach:+.2g} RMS" for r in (-1, -0.5, 0.5, 1)} | {0.5: "0"}
    key = _key(grid, svg.paint(np.linspace(1, 0, 64)[:, None], SIGNED), ticks)
    hover = {"unit": "times the token's RMS", "norms": [*map(svg.number, norms)], **packed(means)}
    picture = _chart(state, grid, colours, key, state.coloring.name, **hover)
    return (
        panel_heading(for_html(f"Largest {noun}s of {state.coloring.name}"), _over(state)) + picture
    )


def _scalars(state: State, coloring: ScalarColoring, grid: CellGrid) -> str:
    values, note = state.sample.values[:, state.mask[state.sample.rows]], _over(state)
    if not coloring.is_mixed and not (later := coloring.ordinary(state.rows)).all():
        values, note = values[:, later], _over(state, ", less first ones")
    known = np.isfinite(values)
    means = ratio(values.sum(1, np.float64, where=known), known.sum(1))
    scale: list[tuple[float, Any]] = [(0.0, (*GREEN, 12)), (1.0, (*GREEN, 255))]
    top = float(np.abs(np.nan_to_num(means)).max()) or 1
    if coloring.is_mixed:
        low, high = np.fmin.reduce(means), np.fmax.reduce(means)
        shares, ticks = (means - low) / np.where(high > low, high - low, 1), {0: "low", 1.0: "high"}
    elif (means < 0).any():
        shares, scale = 0.5 + means / top / 2, SIGNED
        ticks = {share: svg.number(top * (2 * share - 1)) for share in (0, 0.5, 1)}
    else:
        shares, ticks = means / top, {share: svg.number(top * share) for share in (0, 0.5, 1)}
    written = "".join(
        label(grid.x(place), grid.y(index), svg.number(mean), font_size=9)
        for (index, place), mean in np.ndenumerate(means)
        if np.isfinite(mean) and grid.cell[0] > 44 and grid.cell[1] > 9
    )
    key = _key(grid, svg.paint(np.linspace(1, 0, 64)[:, None], scale), ticks)
    texts = [svg.number(mean) if np.isfinite(mean) else "" for mean in means.ravel()]
    picture = _chart(
        state, grid, svg.paint(shares, scale), written + key, coloring.name, means=texts
    )
    return panel_heading(for_html(coloring.title), note) + picture


def _chart(
    state: State, grid: CellGrid, colours: np.ndarray, marks: str, name: str, **hover: Any
) -> str:
    """The cells in their axes, with ``marks`` such as a key, the chosen cell, and hover data."""
    is_vector = isinstance(grid.coloring, VectorColoring)
    title = f"The largest {grid.coloring.noun}s" if is_vector else grid.coloring.noun.title()
    body = (
        grid.axes(title, name_every_column=is_vector)
        + svg.picture(colours, grid.left, grid.top, grid.width, grid.height)
        + marks
        + grid.marker(*state.cell)
        + grid.area(**hover)
    )
    return chart(body, _WIDTH, grid.height + (54 if is_vector else 38), f"Heatmap of {name}")


def _over(state: State, but: str = "") -> str:
    sampled = "a sample of " if len(state.rows) < state.size else ""
    return f"mean over {sampled}{count(len(state.rows), 'token')}{but} · click a cell"


def _key(grid: CellGrid, ramp: np.ndarray, ticks: dict[float, str]) -> str:
    left, top, height = grid.left + grid.width + 8, grid.top + 4, min(grid.height - 8, 150)
    names = "".join(
        label(left + 12, top + height * (1 - share), text, "start", font_size=10)
        for share, text in ticks.items()
    )
    return svg.picture(ramp, left, top, 8, height) + element("g", names, opacity="0.68")
