"""One cell: whom it serves, and on which tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lensvllm.analysis.top_k import wilson_low
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import TopKColoring
from lensvllm.views.explorer.panels.examples import examples
from lensvllm.views.explorer.panels.parts import (
    cell_name,
    chip,
    chip_row,
    css,
    faint,
    panel_heading,
    sets,
)
from lensvllm.views.explorer.panels.text import whole_text
from lensvllm.views.explorer.passages import FilterField
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import count, for_html, percent, token_name
from lensvllm.views.svg import element
from lensvllm.views.theme import COOL, WARM

_MOST_BARS = 8
_MOST_TOKENS = 12

Bar = tuple[FilterField, float, dict[str, Any]]
"""A field, the measure under one of its values, and the filters that lead to that value."""


def detail(state: State) -> str:
    """The chosen cell by label, and the tokens that are most typical of it."""
    if not state.size:
        return ""
    coloring, values = state.coloring, state.marks[0]
    if isinstance(coloring, TopKColoring):
        share = _measure(state, dict(state.focus.filters))
        note = f"{percent(share)} of the tokens"
        note += f" · {share / coloring.chance:.2f} times chance" if coloring.chance else ""
        bars, tokens = _bars(state, coloring.chance, percent), _typical(state, ~np.isnan(values))
    else:
        known = values[np.isfinite(values)]
        note = f"median {svg.number(np.median(known))}" if len(known) else "no finite value"
        if len(known) and state.is_in_rms:
            note += " times the token's RMS"
        bars, tokens = _bars(state, 0, svg.number), _extremes(state, values)
    return panel_heading(cell_name(coloring, *state.cell), note) + bars + tokens + examples(state)


def _measure(state: State, filters: dict[str, Any]) -> float:
    """Under other filters: an exact share of the rows, or a value's median over the sample."""
    coloring, (layer, column) = state.coloring, state.cell
    mask = state.passages.mask(filters, state.focus.request)
    if isinstance(coloring, TopKColoring):
        if not (size := int(np.count_nonzero(mask))):
            return np.nan
        counts = coloring.counts(filters, state.focus.request)
        return counts[coloring.layers.index(layer), column] / size
    values = coloring.marks(coloring.base.rows[mask[coloring.base.rows]], layer, column)[0]
    return float(np.nanmedian(values)) if np.isfinite(values).any() else np.nan


def _groups(state: State, notes: list[str]) -> Iterator[Bar]:
    room, coloring, size = _MOST_BARS, state.coloring, state.passages.size
    for name, field in state.passages.fields.items():
        # A filter outside the table costs a pass over the trace for each of its values.
        is_slow = isinstance(coloring, TopKColoring) and not coloring.is_tabled(name)
        if name in ("role", "special") or (is_slow and len(coloring.base.rows) < size):
            continue
        choices = [{**state.focus.filters, name: value} for value in field.values]
        found = [(field, _measure(state, f), f) for f in choices]
        found = [bar for bar in found if np.isfinite(bar[1])]
        if len(found) > 1 and name in state.focus.filters:
            notes.append(f"The bars of {for_html(name, 24)} ignore its filter.")
        if len(found) > room:
            notes.append(f"The {room} highest of the {len(found)} values of {for_html(name, 24)}.")
            found = sorted(found, key=lambda bar: -bar[1])[:room]
        if len(found) > 1:
            yield from found
            room -= len(found)
        if room < 2:
            return


def _bars(state: State, centre: float, show: Any) -> str:
    notes: list[str] = []
    if not (bars := list(_groups(state, notes))):
        return ""
    values = [bar[1] for bar in bars]
    low, high = min(0, *values), max(min(4 * centre, 1), *values)

    def at(value: float) -> float:
        return 100 * (value - low) / (high - low or 1)

    lines: list[str] = []
    for place, (field, value, filters) in enumerate(bars):
        start, end = sorted((at(0), at(value)))
        colour = css(WARM if value >= centre else COOL, 0.85)
        if field.name == state.focus.by:
            colour = state.hues.get(filters[field.name], colour)
        style = f"left:{start:.1f}%;width:{end - start:.1f}%;background:{colour}"
        track = element("b", style=style) + element("i", style=f"left:{at(centre):.1f}%")
        lines.append(
            element(
                "div",
                f"<span>{for_html(field.word(filters[field.name]), 20)}</span> "
                + element("span", track, class_="lens-track")
                + f" <span>{show(value)}</span>",
                class_="lens-apart" if place and bars[place - 1][0] is not field else None,
                data_set=sets(filter=[field.name, filters[field.name]]),
                data_tip=f"The line marks {'chance' if centre else 'zero'}. Click to filter.",
            )
        )
    return element("div", "".join(lines), class_="lens-shares") + "".join(
        faint(note, "div") for note in notes
    )


def _typical(state: State, visits: np.ndarray) -> str:
    if not visits.any():
        return faint(f"None of {_among(state)} has this {state.coloring.noun}.", "div")
    _, kind, seen = np.unique(
        state.passages.token_ids[state.rows], return_inverse=True, return_counts=True
    )
    hits = np.bincount(kind, visits).astype(int)
    sure = wilson_low(hits / seen, seen)
    best = [k for k in np.argsort(-sure, kind="stable")[:_MOST_TOKENS] if hits[k]]
    chips = [(state.rows[(kind == k) & visits][0], f"{hits[k]:,}/{seen[k]:,}") for k in best]
    what = "visits" if state.coloring is state.experts else "active"
    return _chips(state, f"Typical tokens: {what}/occurrences among {_among(state)}", chips)


def _extremes(state: State, values: np.ndarray) -> str:
    known = np.flatnonzero(np.isfinite(values))
    order = known[np.argsort(-values[known], kind="stable")]
    parts = []
    for title, ranked in ((f"Highest among {_among(state)}", order), ("Lowest", order[::-1])):
        _, first = np.unique(state.passages.token_ids[state.rows[ranked]], return_index=True)
        best = ranked[np.sort(first)[: _MOST_TOKENS // 2]]
        parts.append(_chips(state, title, [(state.rows[i], svg.number(values[i])) for i in best]))
    return "".join(parts)


def _among(state: State) -> str:
    return count(len(state.rows), "sampled token" if len(state.rows) < state.size else "token")


def _chips(state: State, title: str, chips: list[tuple[int, str]]) -> str:
    passages, spans = state.passages, []
    for row, figure in chips:
        request, position = passages.address(row)
        (text,) = passages.snapshot.vocabulary.texts([passages.token_ids[row]])
        if "\\x" in text:
            whole = whole_text(state, request, position)
            text = f"part of {whole}" if whole != text else text
        tip = f"Follow it in request {request}, position {position}"
        action = sets(token=[request, position])
        spans.append(chip(token_name(text), figure, data_set=action, data_tip=tip))
    return faint(title, "div") + chip_row(*spans)
