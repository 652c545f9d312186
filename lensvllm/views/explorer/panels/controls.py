"""The bar above the panels: the trace's name, and the filters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from lensvllm.views.captions import short_name
from lensvllm.views.explorer.panels.parts import faint, sets
from lensvllm.views.explorer.state import State
from lensvllm.views.markup import count, for_html
from lensvllm.views.svg import element

_TITLES = {"generated": "tokens"}


def controls(state: State) -> str:
    focus, menus = state.focus, []
    if len(state.colorings) > 1:
        colorings = [(name, {"view": name}, name == focus.view) for name in state.colorings]
        menus.append(_menu("show", "view", colorings))
    if state.comparable and state.coloring is state.experts:
        colourings = [
            ("chance" if by is None else by, {"by": by}, by == focus.by)
            for by in (None, *state.comparable)
        ]
        menus.append(_menu("colour by", "by", colourings))
    for name, field in state.passages.fields.items():
        others = {key: value for key, value in focus.filters.items() if key != name}
        choices = [("all", {"filters": others}, name not in focus.filters)] + [
            (field.word(v), {"filters": others | {name: v}}, focus.filters.get(name) == v)
            for v in field.values
        ]
        menus.append(_menu(_TITLES.get(name, name), name, choices, name in focus.filters))
    return caption(state) + element("div", "".join(menus) + _request_picker(state))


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


def _request_picker(state: State) -> str:
    passages, current = state.passages, state.focus.request
    if len(passages.requests) == 1:
        return ""
    matching = passages.owners[passages.numbers_in(passages.mask(state.focus.filters))]
    before = matching[matching < (-1 if current is None else current)][-1:]
    after = matching[matching > (-1 if current is None else current)][:1]

    def step(sign: str, tip: str, found: np.ndarray) -> str:
        return button(sign, tip, {"request": int(found[0])} if len(found) else None)

    box = element(
        "input",
        type="number",
        name="request",
        placeholder="all",
        value=current,
        class_=None if current is None else "lens-on",
    )
    return element(
        "span",
        element("label", faint("request") + box.removesuffix("</input>"))
        + step("◂", "Previous request", before)
        + step("▸", "Next request", after)
        + ("" if current is None else button("all", "All requests", {"request": None})),
        class_="lens-group",
    )
