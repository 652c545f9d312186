"""The bar above the panels: the trace's name, the search and the filters."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from lensvllm.views.captions import short_name
from lensvllm.views.explorer.colorings import TopKColoring
from lensvllm.views.explorer.panels.parts import faint, pair, sets
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import count, for_html
from lensvllm.views.svg import element

_TITLES = {"generated": "tokens"}


def controls(state: State) -> str:
    focus, menus = state.focus, []
    if len(state.colorings) > 1:
        colorings = [(name, {"view": name}, name == focus.view) for name in state.colorings]
        menus.append(_menu("show", "view", colorings))
    if state.comparable and isinstance(state.coloring, TopKColoring):
        title, plain = (
            ("colour by", "chance") if state.coloring is state.experts else ("rank by", "all")
        )
        colourings = [
            (plain if by is None else by, {"by": by}, by == focus.by)
            for by in (None, *state.comparable)
        ]
        menus.append(_menu(title, "by", colourings))
    for name, field in state.passages.fields.items():
        choices = [("all", {"filter": [name, None]}, name not in focus.filters)] + [
            (field.word(v), {"filter": [name, v]}, focus.filters.get(name) == v)
            for v in field.values
        ]
        menus.append(_menu(_TITLES.get(name, name), name, choices, name in focus.filters))
    back = button("↩", "Back", {"back": True} if state.history else None)
    tip = "Copy the code for this view"
    copy = element("button", "code", data_copy=code(state), aria_label=tip, data_tip=tip)
    tools = element("span", _finder(state) + back + copy, class_="lens-group")
    tools = _cell_picker(state) + tools
    pickers = "".join(menus) + _request_picker(state)
    return caption(state) + tools + element("div", pickers, class_="lens-menus") + sides(state)


def sides(state: State) -> str:
    """What is on the left and on the right, if there are two traces."""
    if (other := state.follower) is None:
        return ""
    ignored = [name for name in state.focus.filters if name not in other.focus.filters]
    ignored += ["request"] * (other.focus.request is None and state.focus.request is not None)
    note = faint(f" · not filtered by {for_html(', '.join(ignored), 60)}") if ignored else ""
    return pair(f"Left: {caption(state)}", f"Right: {caption(other)}{note}")


def code(state: State) -> str:
    """The call that opens this view."""
    options = vars(state.shown).copy()
    if state.shown.expert is not None:
        options = {"expert" if n == "column" else n: v for n, v in options.items() if n != "view"}
    elif state.shown.feature is not None:
        options = {"feature" if n == "column" else n: v for n, v in options.items()}
    given = [f"{n}={v!r}" for n, v in options.items() if v is not None and v != {}]
    given = ["color=color"] * ("color" in state.colorings) + [o for o in given if o != "page=0"]
    return f"trace.explore({', '.join(['beside=other'] * bool(state.beside) + given)})"


def caption(state: State) -> str:
    """The model, and how much of the trace passes the filters."""
    passages = state.passages
    amount = count(passages.size, "token")
    if state.size < passages.size:
        amount = f"{state.size:,} of {amount}"
    return f"<b>{for_html(short_name(passages.snapshot))}</b> {faint(amount)}"


def button(sign: str, tip: str, change: dict[str, Any] | None) -> str:
    if change is None:
        return element("button", sign, disabled="", aria_label=tip)
    return element("button", sign, data_set=sets(**change), aria_label=tip, data_tip=tip)


def _menu(
    title: str, name: str, choices: Iterable[tuple[str, Any, bool]], is_set: bool = False
) -> str:
    options = "".join(
        element("option", for_html(text, 40), value=sets(**change), selected="" if chosen else None)
        for text, change, chosen in choices
    )
    menu = element("select", options, name=name, class_="lens-on" if is_set else None)
    return element("label", faint(for_html(title, 24)) + menu)


def _box(name: str, value: object, is_set: bool = False, **attributes: object) -> str:
    kind = "lens-on" if is_set else None
    box = element("input", name=name, value=value, class_=kind, autocomplete="off", **attributes)
    return box.removesuffix("</input>")


def _cell_picker(state: State) -> str:
    coloring, (layer, column) = state.coloring, state.cell
    boxes = [("layer", _box("layer", layer))] * (len(coloring.layers) > 1)
    if not coloring.names:
        hint = {"placeholder": "norm"} if column < 0 else {}
        boxes.append((coloring.noun, _box("column", None if column < 0 else column, False, **hint)))
    return "".join(element("label", faint(for_html(title)) + box) for title, box in boxes)


def _finder(state: State) -> str:
    search, rows = state.focus.search, state.matches
    text = f"/{search.pattern}/" if isinstance(search, re.Pattern) else search
    box = _box("search", text, bool(text), placeholder="find text or /pattern/", aria_label="Find")
    if search is None:
        return box
    place = np.flatnonzero(rows == state.row)
    amount = f"{place[0] + 1:,} / {len(rows):,}" if len(place) else f"{len(rows):,} found"
    steps = (("◂", "Previous match", -1), ("▸", "Next match", 1))
    buttons = (button(sign, tip, {"matches": n} if len(rows) else None) for sign, tip, n in steps)
    return box + faint(amount) + "".join(buttons)


def _request_picker(state: State) -> str:
    current = state.focus.request
    if len(state.passages.requests) == 1:
        return ""

    def step(sign: str, tip: str, steps: int) -> str:
        return button(sign, tip, None if state.neighbour(steps) is None else {"requests": steps})

    box = _box("request", current, current is not None, placeholder="all")
    return element(
        "span",
        element("label", faint("request") + box)
        + step("◂", "Previous request", -1)
        + step("▸", "Next request", 1)
        + ("" if current is None else button("all", "All requests", {"request": None})),
        class_="lens-group",
    )
