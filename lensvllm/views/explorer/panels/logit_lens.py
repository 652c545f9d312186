"""The logit lens around the chosen token."""

from __future__ import annotations

import numpy as np

from lensvllm.analysis.activations.logit_lens import logit_lens as read_lens
from lensvllm.views.explorer.panels.controls import button
from lensvllm.views.explorer.panels.parts import (
    chip,
    chip_row,
    css,
    faint,
    panel_heading,
    sets,
    word,
)
from lensvllm.views.explorer.panels.text import whole_text
from lensvllm.views.explorer.state import State
from lensvllm.views.logit_lens_text import MOST_CANDIDATES, hover_lines
from lensvllm.views.markup import cell_word, for_html, percent, token_name
from lensvllm.views.svg import element
from lensvllm.views.theme import COOL

_TOKENS = 7
_MOST_LAYERS = 32


def logit_lens(state: State) -> str:
    """What each layer would predict after the chosen token and its neighbours."""
    if state.row is None:
        return ""
    passages, snapshot = state.passages, state.snapshot
    request, position = passages.address(state.row)
    span = snapshot.row_span(request)
    # Pages, so that a click inside the table does not move it.
    start = span.start + (state.row - span.start) // _TOKENS * _TOKENS
    stop = min(start + _TOKENS, span.stop)
    start = max(stop - _TOKENS, span.start)
    layer, layers = state.layer_among(snapshot.layout.layers), snapshot.layout.layers
    places = np.linspace(0, len(layers) - 1, _MOST_LAYERS).round().astype(int)
    shown = sorted({layer, *(layers[place] for place in places)})
    wanted = slice(passages.positions[start], passages.positions[stop - 1] + 1)
    predicted = read_lens(snapshot, request, wanted)
    predicted = predicted.sel(layer=shown).transpose("layer", "position", ...)
    positions = predicted["position"].values.tolist()
    names = [whole_text(state, request, at) for at in positions]
    texts, probs = predicted["lens_token_text"].values, predicted["lens_probs"].values
    came = predicted["lens_token_ids"].values[..., 0] == predicted["next_token_id"].values
    lines = ["<th></th>" + "".join(f"<th>{for_html(cell_word(name, 8))}</th>" for name in names)]
    for index, (number, tips) in enumerate(zip(shown, hover_lines(predicted), strict=True)):
        cells = [
            element(
                "td",
                f"<b>{text}</b>" if came[index, place] else text,
                style=f"background-color:{css(COOL, np.nan_to_num(probs[index, place, 0]) * 0.7)}",
                class_="lens-cell" if (number, at) == (layer, position) else None,
                data_set=sets(layer=number, token=[request, at]),
                data_tip=" · ".join(tips[place][1:]) or None,
            )
            for place, at in enumerate(positions)
            for text in [for_html(cell_word(texts[index, place, 0], 8))]
        ]
        lines.append(f"<th>{number}</th>{''.join(cells)}")
    at = shown.index(layer), positions.index(position)
    chips = [
        chip(token_name(text), percent(prob))
        for text, prob in zip(texts[at][:MOST_CANDIDATES], probs[at], strict=False)
    ]
    pager = " ".join(
        button(
            sign, tip, {"token": passages.address(row)} if span.start <= row < span.stop else None
        )
        for sign, tip, row in (("◂", "Earlier tokens", start - 1), ("▸", "Later tokens", stop))
    )
    note = f"request {request}, position {position} · click a cell"
    some = f" {len(shown)} of {len(layers)} layers are shown." * (len(shown) < len(layers))
    return (
        panel_heading("Logit lens", note, pager)
        + element("table", "".join(f"<tr>{line}</tr>" for line in lines), class_="lens-table")
        + faint(f"Each layer's top token: blue if it is sure, bold if it came next.{some}", "div")
        + chip_row(faint(f"Layer {layer}, after"), word(names[at[1]]), faint("→"), *chips)
    )
