"""Where the chosen token looks."""

from __future__ import annotations

import numpy as np

from lensvllm.analysis.activations import attention as patterns
from lensvllm.errors import UsageError
from lensvllm.views import svg
from lensvllm.views.explorer.panels.controls import button
from lensvllm.views.explorer.panels.parts import (
    chart,
    chip,
    chip_row,
    faint,
    panel_heading,
    sets,
    tint,
    word,
)
from lensvllm.views.explorer.panels.text import broken, texts_of, whole_text
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import cell_word, for_html, percent, token_name
from lensvllm.views.svg import element, label, upright
from lensvllm.views.theme import WARM

_WIDTH = 640
_STEP = 16
_AHEAD = 8
_MOST_CHIPS = 4


def attention(state: State) -> str:
    """The chosen token's attention in every head of a layer. A click chooses a head or a token."""
    if state.row is None:
        return ""
    passages, snapshot = state.passages, state.snapshot
    request, position = passages.address(state.row)
    layers, token = patterns.attention_layers(snapshot), {"token": [request, position]}
    layer = state.layer_among(layers)
    index = layers.index(layer)
    pager = " ".join(
        button(sign, tip, token | {"layer": layers[to]} if 0 <= to < len(layers) else None)
        for sign, tip, to in (("◂", "Previous layer", index - 1), ("▸", "Next layer", index + 1))
    )
    pager = f"{faint(f'layer {layer}')} {pager}"
    title = f"Attention of {word(whole_text(state, request, position))}"
    note = f"request {request}, position {position}"
    if isinstance(found := state.attention, UsageError):
        return panel_heading(title, note, pager) + faint(for_html(found), "div")
    weights, chosen = np.nan_to_num(found), min(state.head or 0, len(found) - 1)
    # The window moves in steps, so that most clicks inside it leave it where it is.
    start = max(position // _STEP - 2, 0) * _STEP
    shown = range(start, min(start + 3 * _STEP + _AHEAD, len(passages.sequence(request))))
    is_lost = bool(np.isnan(found).any())
    return (
        panel_heading(title, f"{note} · click a token", pager)
        + _heads(state, request, weights, range(start, position + 1), chosen)
        + _text(state, request, weights[chosen], shown)
        + _strongest(state, request, weights[chosen], chosen)
        + faint("Some queries or keys are not finite, and those heads are blank.", "div") * is_lost
    )


def _heads(state: State, request: int, weights: np.ndarray, keys: range, chosen: int) -> str:
    """Head by key. The keys before the window share a column, apart from the first."""
    texts = texts_of(state, state.passages.sequence(request), keys.start, keys.stop, repeat=True)
    names, cells = [cell_word(text, 9) for text in texts], weights[:, keys.start :]
    if keys.start:
        names = [cell_word(whole_text(state, request, 0), 9), f"({keys.start - 1:,} more)", *names]
        cells = np.column_stack([weights[:, 0], weights[:, 1 : keys.start].sum(1), cells])
    left, top, count = 36, 2, len(weights)
    across, height = min((_WIDTH - left - 2) / len(names), 28), min(max(count * 12, 48), 320)
    down, width = height / count, across * len(names)
    ramp = [(0.0, (*WARM, 0)), (1.0, (*WARM, 255))]
    marks = [
        label(left - 5, top + (number + 0.5) * down, number, "end")
        for number in range(0, count, svg.stride(count, height / 12))
    ] + [
        upright(left + (place + 0.5) * across, top + height + 4, name, "end", font_size=10)
        for place, name in enumerate(names)
    ]
    rows = [
        element(
            "rect",
            x=left,
            y=top + number * down,
            width=width,
            height=down,
            fill="#808694",
            fill_opacity="0.07",
            stroke="currentColor" if number == chosen else None,
            data_set=sets(head=number, token=[request, keys.stop - 1]),
            data_tip=f"Head {number}: {percent(line.max())} to {names[line.argmax()]}",
        )
        for number, line in enumerate(cells)
    ]
    body = (
        svg.picture(svg.paint(np.sqrt(cells.clip(0, 1)), ramp), left, top, width, height)
        + element("g", "".join(marks), opacity="0.68")
        + upright(6, top + height / 2, "Head")
        + "".join(rows)
    )
    return chart(body, _WIDTH, height + 66, "The token's attention, head by key")


def _text(state: State, request: int, weights: np.ndarray, shown: range) -> str:
    passages, query = state.passages, len(weights) - 1
    kept = set(passages.positions[passages.snapshot.row_span(request)].tolist())
    texts = texts_of(state, passages.sequence(request), shown.start, shown.stop)
    spans = []
    for at, piece in zip(shown, texts, strict=True):
        weight = f" · {percent(weights[at])}" if at <= query else ""
        name = token_name(piece) if piece else "part of a character"
        spans.append(
            element(
                "span",
                broken(for_html(piece, 64), piece),
                data_position=at if at in kept else None,
                data_tip=f"{name[:64]} · position {at}{weight}",
                class_="lens-chosen" if at == query else "lens-context" if at > query else None,
                style=tint(np.sqrt(weights[at])) if at <= query else None,
            )
        )
    body = "… " * bool(shown.start) + "".join(spans)
    return element("div", body, class_="lens-words", data_request=request)


def _strongest(state: State, request: int, weights: np.ndarray, chosen: int) -> str:
    chips = [
        chip(token_name(whole_text(state, request, at)), f"{percent(weights[at])} at {at}")
        for at in np.argsort(-weights, kind="stable")[:_MOST_CHIPS].tolist()
        if weights[at] > 0
    ]
    return chip_row(faint(f"Head {chosen} looks at"), *chips)
