"""The text, with each token coloured by the chosen cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from lensvllm.analysis.rows.text import display_texts
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertColoring, TopKColoring
from lensvllm.views.explorer.feature_coloring import FeatureColoring
from lensvllm.views.explorer.panels.controls import button
from lensvllm.views.explorer.panels.parts import cell_name, faint, pair, panel_heading, sets, tint
from lensvllm.views.explorer.passages import PASSAGE_ROWS
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import count, for_html, percent, token_name
from lensvllm.views.svg import element

_LEAD = 16
_AROUND = 3
_LONGEST_TOKEN = 64


def text(state: State) -> str:
    """Passages, coloured by the chosen cell. A click chooses a token."""
    if not state.size:
        return ""
    page, pages = state.page, len(state.pages)
    pager = " ".join(
        [
            faint(f"{page + 1} / {pages:,}"),
            button("◂", "Previous page", {"pages": -1} if page else None),
            button("▸", "Next page", {"pages": 1} if page + 1 < pages else None),
        ]
    )
    if state.focus.request is not None:
        order = "in order"
    elif len(state.rows) < state.size and not len(state.strongest):
        order = f"strongest first, from a sample of {count(len(state.rows), 'token')}"
    else:
        order = "strongest first"
    name = cell_name(state.coloring, *state.cell)
    return (
        panel_heading(f"{name} in the text", f"{order} · click a token", pager if pages > 1 else "")
        + passage_list(state, state.pages[page])
        + key(state)
    )


def passage_list(state: State, numbers: Sequence[int], linked: bool = True) -> str:
    body = "".join(_passages(state, number, linked) for number in numbers)
    return element("div", body, class_="lens-passages", data_page=" ".join(map(str, numbers)))


def key(state: State) -> str:
    """What the colours and the underline mean."""
    coloring = state.coloring
    if isinstance(coloring, FeatureColoring):
        entries = [(tint(1), "its strongest"), (tint(0.2), "barely active")]
    elif not isinstance(coloring, ExpertColoring):
        centre = "zero" if coloring.is_around_zero else "the median"
        entries = [(tint(-0.8), f"below {centre}"), (tint(0.8), "above it")]
    elif coloring.has_weights and coloring.passages.snapshot.layout.top_k > 1:
        entries = [(tint(1), "its first choice"), (tint(0.3), "chosen with less weight")]
    else:
        entries = [(tint(1), "visits the expert")]
    if state.snapshot.rows["generated"].to_numpy().any():
        entries.append(("border-bottom:2px solid #009e73", "generated"))
    spans = (element("span", f"&nbsp;{text}&nbsp;", style=style) for style, text in entries)
    return element("div", " &ensp;".join(spans), class_="lens-key")


def _passages(state: State, number: int, linked: bool) -> str:
    """A passage, and beside it the same positions of its partner."""
    request, rows = int(state.passages.owners[number]), state.passages.rows_of([number])
    own = _passage(state, request, rows, linked)
    if not (other := state.follower) or not state.beside:
        return own
    if (partner := state.beside.requests.get(request)) is None:
        return pair(own, faint("No request has this prompt.", "p"))
    whole, span = state.snapshot.row_span(request), other.snapshot.row_span(partner)
    start, stop = state.passages.positions[rows[[0, -1]]] + [0, 1]
    # The partner may begin earlier, or go on for longer.
    start -= PASSAGE_ROWS * (rows[0] == whole.start)
    stop += PASSAGE_ROWS * (rows[-1] + 1 == whole.stop)
    beside = np.arange(*span.start + other.passages.positions[span].searchsorted([start, stop]))
    return pair(own, _passage(other, partner, beside, linked))


def _passage(state: State, request: int, rows: np.ndarray, linked: bool) -> str:
    passages, snapshot = state.passages, state.snapshot
    if not state.mask[rows].any():
        return faint(f"Request {request} has no such tokens.", "p")
    is_last = rows[-1] + 1 == snapshot.row_span(request).stop
    rows = rows[state.mask[rows]]
    values, strengths = state.marks_of(rows)
    ids, prompt_tokens = passages.sequence(request), snapshot.requests.at[request, "prompt_tokens"]
    place_of = {position: place for place, position in enumerate(passages.positions[rows].tolist())}
    words = []
    for position, piece in _with_context(state, ids, list(place_of), is_last):
        shown = for_html(piece, _LONGEST_TOKEN)
        if (place := place_of.get(position)) is None:
            words.append(element("span", broken(shown, piece), class_="lens-context"))
            continue
        kinds = {
            "lens-generated": position >= prompt_tokens,
            "lens-found": state.found[rows[place]],
            "lens-chosen": rows[place] == state.row,
        }
        name = token_name(piece) if piece else "part of a character"
        words.append(
            element(
                "span",
                broken(shown, piece),
                data_position=position,
                data_tip=f"{name[:_LONGEST_TOKEN]} · position {position} · "
                + _value_text(state, values[place]),
                class_=" ".join(kind for kind, holds in kinds.items() if holds) or None,
                style=tint(strengths[place]),
            )
        )
    body = element("div", "".join(words), class_="lens-words", data_request=request)
    return element("div", _heading(state, request, values, linked) + body, class_="lens-passage")


def _with_context(
    state: State, ids: np.ndarray, kept: list[int], is_last: bool
) -> Iterator[tuple[int, str]]:
    """The kept tokens among a few neighbours, with position -1 for what is left out."""
    near = np.add.outer(kept, np.arange(-_AROUND, _AROUND + 1)).ravel()
    ends = np.arange(kept[0] - _LEAD, kept[0]), np.arange(kept[-1], kept[-1] + _LEAD * is_last)
    shown = np.unique(np.concatenate([near, *ends]))
    shown = shown[(shown >= 0) & (shown < len(ids))]
    shown = shown[ids[shown] >= 0]
    for run in np.split(shown, np.flatnonzero(np.diff(shown) > 1) + 1):
        if run[0]:
            yield -1, " … "
        yield from zip(run.tolist(), texts_of(state, ids, run[0], run[-1] + 1), strict=True)
    if shown[-1] + 1 < len(ids):
        yield -1, " …"


def whole_text(state: State, request: int, position: int) -> str:
    """One token's text, with the whole of any character that it has a part of."""
    return texts_of(state, state.passages.sequence(request), position, position + 1, True)[0]


def texts_of(
    state: State, ids: np.ndarray, start: int, stop: int, repeat: bool = False
) -> list[str]:
    """Texts of a run of tokens, read with the neighbours that may share a character with them."""
    first = max(start - 3, 0)
    texts = display_texts(state.snapshot.vocabulary, ids[first : stop + 3], repeat=repeat)
    return list(texts[start - first : stop - first])


def broken(markup: str, piece: str) -> str:
    return markup.replace("↵", "↵<br>") if "\n" in piece else markup


def _value_text(state: State, value: float) -> str:
    coloring = state.coloring
    if not isinstance(coloring, ExpertColoring):
        if np.isnan(value):
            return "not active" if isinstance(coloring, FeatureColoring) else "no value"
        return svg.number(value) + " RMS" * state.is_in_rms
    if np.isnan(value):
        return "does not visit"
    if np.isinf(value):
        return "visits, with a weight that is not finite"
    return f"weight {value:.3f}" if coloring.has_weights else "visits"


def _heading(state: State, request: int, values: np.ndarray, linked: bool) -> str:
    snapshot = state.snapshot
    names = [name for name, label in snapshot.labels.items() if label.over == "request"][:3]
    labels = [value for name in names if pd.notna(value := snapshot.requests.at[request, name])]
    action = {"data_set": sets(request=request), "data_tip": "Show only this one"} if linked else {}
    link = element("span", f"request {request}", **action)
    parts = [link, *(element("span", f"· {for_html(value, 24)}") for value in labels)]
    if isinstance(state.coloring, TopKColoring):
        share = f"{percent(1 - np.isnan(values).mean())} of {count(len(values), 'token')}"
        parts.append(element("span", share, class_="lens-end"))
    return faint(" ".join(parts), "div")
