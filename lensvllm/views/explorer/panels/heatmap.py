"""The heatmap from which everything else is reached."""

from __future__ import annotations

from typing import Any

import numpy as np

from lensvllm.analysis.rows.groups import ratio
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertLens
from lensvllm.views.explorer.panels.parts import (
    GREEN,
    HUES,
    SIGNED,
    Grid,
    chart,
    faint,
    head,
    packed,
)
from lensvllm.views.explorer.state import Scene
from lensvllm.views.explorer.value_colorings import MeasureLens
from lensvllm.views.markup import count, for_html, percent, shorten, visible
from lensvllm.views.svg import element, label
from lensvllm.views.theme import chance_ceiling

_WIDTH = 640


def heatmap(scene: Scene) -> str:
    """Layer by expert, or by channel. A click chooses a cell."""
    if not scene.size:
        return head("No token passes these filters") + faint("Set one of them back to all.")
    lens = scene.lens
    grid = Grid(lens, 36, 4, _WIDTH - 116, min(max(len(lens.layers) * 12, 84), 300))
    if isinstance(lens, MeasureLens):
        return _measures(scene, lens, grid)
    if not isinstance(lens, ExpertLens):
        return _values(scene, grid)
    by = scene.focus.by
    return _experts(scene, lens, grid) if by is None else _leaders(scene, lens, grid, by)


def _experts(scene: Scene, lens: ExpertLens, grid: Grid) -> str:
    shares = lens.counts(scene.focus.filters, scene.focus.request) / scene.size
    top = max(chance_ceiling(shares, lens.chance), lens.chance + 1e-9)

    def shade(values: np.ndarray) -> np.ndarray:
        return svg.paint(np.interp(values, [0, lens.chance, top], [0, 0.5, 1]), SIGNED)

    ticks = {
        0: "0%",
        1: "≥ " * bool(shares.max() > top) + percent(top),
        lens.chance / top: f"{percent(lens.chance)} chance",
    }
    body = (
        grid.axes("Expert")
        + svg.picture(shade(shares), grid.left, grid.top, grid.width, grid.height)
        + _key(grid, shade(np.linspace(top, 0, 64)[:, None]), ticks)
        + grid.marker(*scene.cell)
        + grid.area(chance=lens.chance, **packed(shares))
    )
    note = "share of the tokens that visit each expert"
    if (furthest := np.abs(shares / lens.chance - 1).max()) < 0.25:
        # Otherwise an even load looks like a picture that failed to draw.
        note = f"even: each expert is within {percent(furthest)} of its share by chance"
    note += " · click a cell"
    return head("Expert utilization", note) + chart(
        body, _WIDTH, grid.height + 38, "Heatmap of expert utilization"
    )


def _leaders(scene: Scene, lens: ExpertLens, grid: Grid, by: str) -> str:
    field, request = scene.corpus.fields[by], scene.focus.request
    shares, names, hues = [], [], []
    for value, hue in zip(field.values, HUES, strict=False):
        filters = {**scene.focus.filters, by: value}
        if size := int(scene.corpus.mask(filters, request).sum()):
            shares.append(lens.counts(filters, request) / size)
            names.append(shorten(visible(field.word(value)), 40))
            hues.append(hue)
    if len(shares) < 2:
        return _experts(scene, lens, grid) + faint(
            f"These tokens have no two values of {for_html(by)}, so colours are against chance."
        )
    leaders, ranked = np.argmax(shares, 0), np.sort(shares, 0)
    leads = ranked[-1] - ranked[-2]
    reach = max(float(leads.max()), lens.chance)
    colours = np.array([[*bytes.fromhex(hue[1:]), 0] for hue in hues], np.uint8)[leaders]
    colours[..., 3] = (255 * leads / reach).round()
    left = grid.left + grid.width + 8
    legend = "".join(
        element("rect", x=left, y=grid.top + 2 + 12 * place, width=8, height=8, rx=2, fill=hue)
        + label(left + 12, grid.top + 6 + 12 * place, shorten(name, 11), "start", font_size=10)
        for place, (name, hue) in enumerate(zip(names, hues, strict=True))
    )
    body = (
        grid.axes("Expert")
        + svg.picture(colours, grid.left, grid.top, grid.width, grid.height)
        + legend
        + grid.marker(*scene.cell)
        + grid.area(names=names, leaders="".join(map(str, leaders.ravel())), **packed(leads))
    )
    note = f"which uses each one most; full colour is a lead of {percent(reach)[:-1]} points"
    return head(f"Experts by {for_html(by, 24)}", f"{note} · click a cell") + chart(
        body, _WIDTH, grid.height + 38, "Heatmap of the experts' preferences"
    )


def _values(scene: Scene, grid: Grid) -> str:
    values = scene.sample.values[:, scene.mask[scene.sample.rows]]
    known = np.isfinite(values)
    means = np.where(known, values, 0).sum(1) / np.maximum(known.sum(1), 1)
    reach = float(np.abs(means[:, 1:]).max()) or 1
    # One or two channels dwarf the rest, which a linear scale would leave blank.
    colours = svg.paint(0.5 + np.sign(means) * np.sqrt(np.abs(means) / reach) / 2, SIGNED)
    norms = np.median(np.nan_to_num(values[..., 0]), 1)
    greens = [(0, (*GREEN, 40)), (1, (*GREEN, 255))]
    colours[:, 0] = svg.paint(norms / (norms.max() or 1), greens)
    means[:, 0] = 0
    noun = scene.lens.noun
    ticks = {0.5 + r / 2: f"{r * abs(r) * reach:+.2g} RMS" for r in (-1, -0.5, 0.5, 1)} | {0.5: "0"}
    body = (
        grid.axes(f"The largest {noun}s", name_every_column=True)
        + svg.picture(colours, grid.left, grid.top, grid.width, grid.height)
        + _key(grid, svg.paint(np.linspace(1, 0, 64)[:, None], SIGNED), ticks)
        + grid.marker(*scene.cell)
        + grid.area(unit="times the token's RMS", **packed(means))
    )
    return head(for_html(f"Largest {noun}s of {scene.lens.name}"), _over(scene)) + chart(
        body, _WIDTH, grid.height + 54, f"Heatmap of {scene.lens.name}"
    )


def _measures(scene: Scene, lens: MeasureLens, grid: Grid) -> str:
    values, note = scene.sample.values[:, scene.mask[scene.sample.rows]], _over(scene)
    if not lens.measures.is_mixed and not (later := lens.ordinary(scene.rows)).all():
        values, note = values[:, later], _over(scene, ", less first ones")
    known = np.isfinite(values)
    means = ratio(values.sum(1, np.float64, where=known), known.sum(1))
    scale: list[tuple[float, Any]] = [(0.0, (*GREEN, 12)), (1.0, (*GREEN, 255))]
    top = float(np.abs(np.nan_to_num(means)).max()) or 1
    if lens.measures.is_mixed:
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
    body = (
        grid.axes(lens.noun.title())
        + svg.picture(svg.paint(shares, scale), grid.left, grid.top, grid.width, grid.height)
        + written
        + _key(grid, svg.paint(np.linspace(1, 0, 64)[:, None], scale), ticks)
        + grid.marker(*scene.cell)
        + grid.area(means=[svg.number(m) if np.isfinite(m) else "" for m in means.ravel()])
    )
    return head(for_html(lens.measures.title), note) + chart(
        body, _WIDTH, grid.height + 38, f"Heatmap of {lens.name}"
    )


def _over(scene: Scene, but: str = "") -> str:
    sampled = "a sample of " if len(scene.rows) < scene.size else ""
    return f"mean over {sampled}{count(len(scene.rows), 'token')}{but} · click a cell"


def _key(grid: Grid, ramp: np.ndarray, ticks: dict[float, str]) -> str:
    left, top, height = grid.left + grid.width + 8, grid.top + 4, min(grid.height - 8, 150)
    names = "".join(
        label(left + 12, top + height * (1 - share), text, "start", font_size=10)
        for share, text in ticks.items()
    )
    return svg.picture(ramp, left, top, 8, height) + element("g", names, opacity="0.68")
