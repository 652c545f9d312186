"""What the browser asks for, as a move of the explorer.

Menus, arrows and pagers name a step and not its end, so that those made while the kernel is busy
add up.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import short
from lensvllm.views.explorer.moves import moved
from lensvllm.views.explorer.state import State


def after(state: State, action: dict[str, Any]) -> State:
    focus = state.focus
    match action:
        case {"beside": dict(clicked)} if state.beside:
            current, own = (state.shown.token or (None,))[0], dict(clicked)
            if "token" in own:
                own["token"] = state.beside.own_request(own["token"][0], current), own["token"][1]
            if "request" in own:
                own["request"] = state.beside.own_request(own["request"], current)
            return after(state, own)
        case {"filter": [name, value]}:
            others = {key: own for key, own in focus.filters.items() if key != name}
            return moved(state, filters=others if value is None else others | {name: value})
        case {"typed": ["search", text]}:
            return moved(state, search=_read_search(text))
        case {"typed": [name, text]}:
            return moved(state, **{name: _read_number(name, text)})
        case {"tokens": steps}:
            return _step_tokens(state, steps)
        case {"pages": steps}:
            return moved(state, page=min(max(state.page + steps, 0), len(state.pages) - 1))
        case {"requests": steps}:
            request = state.neighbour(steps)
            return state if request is None else moved(state, request=request)
        case {"matches": steps}:
            return _step_matches(state, steps)
        case {"back": _} if state.history:
            return replace(state, focus=state.history[-1], history=state.history[:-1])
        case {"back": _}:
            return state
    return moved(state, **action)


def _read_search(text: str) -> str | re.Pattern[str] | None:
    if not (pattern := re.fullmatch("/(.+)/", text)):
        return text or None
    try:
        return re.compile(pattern[1])
    except re.error as error:
        raise UsageError(
            f"{short(text)} is no regular expression: {error}. Without the slashes, it is text."
        ) from None


def _read_number(name: str, text: str) -> int | None:
    if text and not re.fullmatch("-?[0-9]{1,18}", text):
        raise UsageError(f"{short(text)} is no {name}. Type a whole number.")
    return int(text) if text else None


def _step_tokens(state: State, steps: int) -> State:
    """In the order of the text, from page to page."""
    passages, order = state.passages, [number for page in state.pages for number in page]
    if state.row is None or not state.mask[state.row]:
        return state
    at = order.index(int(passages.passage_of(state.row)))
    rows = passages.rows_of(order[max(at - abs(steps), 0) : at + abs(steps) + 1])
    rows = rows[state.mask[rows]]
    place = np.clip(np.argmax(rows == state.row) + steps, 0, len(rows) - 1)
    return moved(state, token=passages.address(rows[place]))


def _step_matches(state: State, steps: int) -> State:
    if not len(rows := state.matches):
        return state
    place = rows.searchsorted(state.row or 0, "right" if steps > 0 else "left")
    row = rows[(place + steps - (steps > 0)) % len(rows)]
    return moved(state, token=state.passages.address(row))
