"""A cell's strongest snippets and its histogram, folded away until they are asked for."""

from __future__ import annotations

import numpy as np

from lensvllm.analysis.rows.text import in_context
from lensvllm.views import svg
from lensvllm.views.explorer.colorings import ExpertColoring
from lensvllm.views.explorer.panels.parts import chart, css, faint, sets, tint
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import count, for_html, shorten, tail
from lensvllm.views.svg import element, label
from lensvllm.views.theme import WARM

_SNIPPETS, _BINS, _WIDTH, _HEIGHT = 8, 24, 400, 48


def examples(state: State) -> str:
    """Of the sampled rows; for an expert or a feature, of those that have it."""
    values, coloring = state.marks[0], state.coloring
    known = np.isfinite(values)
    rows, sizes = state.rows[known], values[known]
    if len(unsampled := np.setdiff1d(state.strongest, rows)):
        rows = np.append(rows, unsampled)
        sizes = np.append(sizes, coloring.marks(unsampled, *state.cell)[0])
    if not len(rows) or (isinstance(coloring, ExpertColoring) and not coloring.has_weights):
        return ""
    best = np.argsort(-sizes, kind="stable")[:_SNIPPETS]
    snippets = "".join(_snippet(state, rows[place], sizes[place]) for place in best)
    body = element("div", snippets, class_="lens-snippets")
    body += _histogram(values[known]) if known.any() else ""
    return element("details", faint("Strongest snippets and histogram", "summary") + body)


def _snippet(state: State, row: int, value: float) -> str:
    request, position = state.passages.address(row)
    ids = state.passages.sequence(request)
    before, own, after = in_context(state.snapshot.vocabulary, ids, position, 8)
    cells = (
        element("span", element("span", for_html(tail(before, 40))))
        + element("span", for_html(own, 20), style=tint(1))
        + element("span", for_html(shorten(after, 40)))
        + element("small", svg.number(value))
    )
    tip = f"Follow it in request {request}, position {position}"
    return element("div", cells, data_set=sets(token=[request, position]), data_tip=tip)


def _histogram(values: np.ndarray) -> str:
    counts, edges = np.histogram(values.astype(float), _BINS)
    step, bars = _WIDTH / _BINS, []
    for place, number in enumerate(counts.tolist()):
        # A lone outlier is what one looks for, so no bar is too low to see.
        height = max(_HEIGHT * number / counts.max(), 1.5 * bool(number))
        box = {"x": place * step, "width": step - 1}
        low, high = map(svg.number, edges[place : place + 2])
        tip = f"{low} to {high}: {count(number, 'token')}"
        bars.append(element("rect", y=_HEIGHT - height, height=height, fill=css(WARM, 0.8), **box))
        bars.append(element("rect", height=_HEIGHT, fill_opacity=0, data_tip=tip, **box))
    ends = label(0, _HEIGHT + 10, svg.number(edges[0]), "start")
    ends += label(_WIDTH / 2, _HEIGHT + 10, count(len(values), "token"))
    ends += label(_WIDTH, _HEIGHT + 10, svg.number(edges[-1]), "end")
    body = "".join(bars) + element("g", ends, opacity="0.68")
    return chart(body, _WIDTH, _HEIGHT + 18, "Histogram of the values")
