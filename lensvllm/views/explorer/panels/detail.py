"""One cell: whom it serves, and on which tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertLens
from lensvllm.views.explorer.panels.parts import COOL, HUES, WARM, cell_name, css, faint, head, sets
from lensvllm.views.explorer.panels.text import texts_of
from lensvllm.views.explorer.passages import Field
from lensvllm.views.explorer.state import Scene
from lensvllm.views.markup import count, for_html, percent, token_name
from lensvllm.views.svg import element

_MOST_BARS = 8
_MOST_TOKENS = 12

Bar = tuple[Field, float, dict[str, Any]]
"""A field, the measure under one of its values, and the filters that lead to that value."""


def detail(scene: Scene) -> str:
    """The chosen cell by label, and the tokens that are most typical of it."""
    if not scene.size:
        return ""
    lens, values = scene.lens, scene.marks[0]
    if isinstance(lens, ExpertLens):
        share = _measure(scene, dict(scene.focus.filters))
        note = f"{percent(share)} of the tokens · {share / lens.chance:.2f} times chance"
        bars, tokens = _bars(scene, lens.chance, percent), _typical(scene, ~np.isnan(values))
    else:
        known = values[np.isfinite(values)]
        note = f"median {svg.number(np.median(known))}" if len(known) else "no finite value"
        if len(known) and scene.is_in_rms:
            note += " times the token's RMS"
        bars, tokens = _bars(scene, 0, svg.number), _extremes(scene, values)
    return head(cell_name(lens, *scene.cell), note) + bars + tokens


def _measure(scene: Scene, filters: dict[str, Any]) -> float:
    """An expert's exact share, or a value's median over the sample, under other filters."""
    lens, (layer, column) = scene.lens, scene.cell
    mask = scene.corpus.mask(filters, scene.focus.request)
    if isinstance(lens, ExpertLens):
        if not (size := int(mask.sum())):
            return np.nan
        return lens.counts(filters, scene.focus.request)[lens.layers.index(layer), column] / size
    values = lens.marks(lens.base.rows[mask[lens.base.rows]], layer, column)[0]
    return float(np.nanmedian(values)) if np.isfinite(values).any() else np.nan


def _groups(scene: Scene) -> Iterator[Bar]:
    room, lens = _MOST_BARS, scene.lens
    for name, field in scene.corpus.fields.items():
        # A filter outside the table costs a pass over the trace for each of its values.
        is_dear = isinstance(lens, ExpertLens) and not lens.is_tabled(name)
        if name in ("role", "special") or (is_dear and len(lens.base.rows) < scene.corpus.size):
            continue
        choices = [{**scene.focus.filters, name: value} for value in field.values]
        found = [(field, _measure(scene, f), f) for f in choices]
        found = [bar for bar in found if np.isfinite(bar[1])]
        if len(found) > room:
            found = sorted(found, key=lambda bar: -bar[1])[:room]
        if len(found) > 1:
            yield from found
            room -= len(found)
        if room < 2:
            return


def _bars(scene: Scene, centre: float, show: Any) -> str:
    bars = list(_groups(scene))
    if not bars:
        return ""
    values = [bar[1] for bar in bars]
    low, high = min(0, *values), max(min(4 * centre, 1), *values)

    def at(value: float) -> float:
        return 100 * (value - low) / (high - low or 1)

    lines: list[str] = []
    for place, (field, value, filters) in enumerate(bars):
        start, end = sorted((at(0), at(value)))
        colour = css(WARM if value >= centre else COOL, 0.85)
        if field.name == scene.focus.by:
            colour = HUES[field.values.index(filters[field.name])]
        style = f"left:{start:.1f}%;width:{end - start:.1f}%;background:{colour}"
        track = element("b", style=style) + element("i", style=f"left:{at(centre):.1f}%")
        lines.append(
            element(
                "div",
                f"<span>{for_html(field.word(filters[field.name]), 20)}</span> "
                + element("span", track, class_="lens-track")
                + f" <span>{show(value)}</span>",
                class_="lens-apart" if place and bars[place - 1][0] is not field else None,
                data_set=sets(filters=filters),
                data_tip=f"The line marks {'chance' if centre else 'zero'}. Click to filter.",
            )
        )
    return element("div", "".join(lines), class_="lens-shares")


def _typical(scene: Scene, visits: np.ndarray) -> str:
    if not visits.any():
        return faint(f"None of {_among(scene)} visits this expert.", "div")
    _, kind, seen = np.unique(
        scene.corpus.token_ids[scene.rows], return_inverse=True, return_counts=True
    )
    hits = np.bincount(kind, visits).astype(int)
    # Wilson's lower bound ranks 9 of 10 above both 1 of 1 and 30 of 100.
    sure = (hits + 1.92 - 1.96 * np.sqrt(hits * (seen - hits) / seen + 0.96)) / (seen + 3.84)
    best = [k for k in np.argsort(-sure, kind="stable")[:_MOST_TOKENS] if hits[k]]
    chips = [(scene.rows[(kind == k) & visits][0], f"{hits[k]:,}/{seen[k]:,}") for k in best]
    return _chips(scene, f"Typical tokens: visits/occurrences among {_among(scene)}", chips)


def _extremes(scene: Scene, values: np.ndarray) -> str:
    order = np.argsort(-values, kind="stable")[: np.isfinite(values).sum()]
    parts = []
    for title, ranked in ((f"Highest among {_among(scene)}", order), ("Lowest", order[::-1])):
        _, first = np.unique(scene.corpus.token_ids[scene.rows[ranked]], return_index=True)
        best = ranked[np.sort(first)[: _MOST_TOKENS // 2]]
        parts.append(_chips(scene, title, [(scene.rows[i], svg.number(values[i])) for i in best]))
    return "".join(parts)


def _among(scene: Scene) -> str:
    return count(len(scene.rows), "sampled token" if len(scene.rows) < scene.size else "token")


def _chips(scene: Scene, title: str, chips: list[tuple[int, str]]) -> str:
    corpus, spans = scene.corpus, []
    for row, figure in chips:
        request, position = corpus.address(row)
        (text,) = corpus.snapshot.vocabulary.texts([corpus.token_ids[row]])
        if "\\x" in text:
            (whole,) = texts_of(scene, corpus.sequence(request), position, position + 1, True)
            text = f"part of {whole}" if whole != text else text
        spans.append(
            element(
                "span",
                f"{for_html(token_name(text), 20)} <small>{figure}</small>",
                class_="lens-word",
                data_set=sets(token=[request, position]),
                data_tip=f"Follow it in request {request}, position {position}",
            )
        )
    return faint(title, "div") + element("div", " ".join(spans), class_="lens-chips")
