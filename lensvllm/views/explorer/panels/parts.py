"""Markup that several panels use."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.views import svg
from lensvllm.views.explorer.colorings import Coloring
from lensvllm.views.explorer.value_colorings import NORM
from lensvllm.views.markup import for_html, shorten, token_name
from lensvllm.views.svg import element, label, upright
from lensvllm.views.theme import COOL, FONT, OPACITY, WARM


def css(colour: Sequence[int], opacity: float = 1) -> str:
    return f"rgba({colour[0]},{colour[1]},{colour[2]},{opacity:.2f})"


def tint(strength: float) -> str | None:
    """The style of a token whose colour strength, from -1 to 1, is given."""
    colour = css(WARM if strength > 0 else COOL, abs(strength) * OPACITY)
    return f"background-color:{colour}" if abs(strength) > 0.02 else None


def sets(**changes: Any) -> str:
    """The value of ``data-set`` for a change of focus."""
    return json.dumps(changes, separators=(",", ":"))


def panel_heading(title: str, note: str = "", end: str = "") -> str:
    """A panel's heading, from markup."""
    ending = element("span", end, class_="lens-end") if end else ""
    return element("div", f"<b>{title}</b> {faint(note)} {ending}", class_="lens-head")


def faint(markup: str, tag: str = "span") -> str:
    return element(tag, markup, class_="lens-faint")


def word(text: str) -> str:
    return element("span", for_html(token_name(text), 24), class_="lens-word")


def chip(text: object, figure: str, **attributes: object) -> str:
    """A short text with a small number after it."""
    body = f"{for_html(text, 20)} <small>{for_html(figure)}</small>"
    return element("span", body, class_="lens-word", **attributes)


def chip_row(*markups: str) -> str:
    return element("div", " ".join(markups), class_="lens-chips")


def pair(left: str, right: str) -> str:
    """Clicks on the right name the requests of the trace beside."""
    halves = element("div", left) + element("div", right, data_beside="")
    return element("div", halves, class_="lens-pair") if left or right else ""


def cell_name(coloring: Coloring, layer: int, column: int) -> str:
    """As markup. pointer.js names cells in the same way."""
    name = "norm" if column == NORM else f"{coloring.noun} {column}"
    place = f"Layer {layer}" if coloring.has_layers else coloring.name
    return for_html(f"{place}, {coloring.names[column] if coloring.names else name}")


def chart(body: str, width: float, height: float, description: str) -> str:
    return element(
        "svg",
        body,
        class_="lens-chart",
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        fill="currentColor",
        font_family=FONT,
        font_size=11,
        role="img",
        aria_label=description,
    )


def packed(values: np.ndarray) -> dict[str, Any]:
    """Values for hover text, at two bytes each."""
    values = np.nan_to_num(values.astype(np.float64))
    low, step = float(values.min()), float(np.ptp(values)) / 65535 or 1
    codes = ((values - low) / step).round().astype("<u2")
    return {"low": low, "step": step, "values": base64.b64encode(codes.tobytes()).decode()}


@dataclass(frozen=True)
class CellGrid:
    """A coloring's layers, downwards, and its columns, within a box of a chart."""

    coloring: Coloring
    left: float
    top: float
    width: float
    height: float

    @property
    def cell(self) -> tuple[float, float]:
        return self.width / len(self.coloring.columns), self.height / len(self.coloring.layers)

    def x(self, place: Any) -> Any:
        return self.left + (place + 0.5) * self.cell[0]

    def y(self, index: Any) -> Any:
        return self.top + (index + 0.5) * self.cell[1]

    def box(self, **attributes: object) -> str:
        return element(
            "rect", x=self.left, y=self.top, width=self.width, height=self.height, **attributes
        )

    def axes(self, title: str, name_every_column: bool = False) -> str:
        layers, columns = self.coloring.layers, self.coloring.columns
        bottom = self.top + self.height
        marks = [
            label(self.left - 5, self.y(index), layers[index], "end")
            for index in range(0, len(layers), svg.stride(len(layers), self.height / 20))
            if self.coloring.has_layers
        ]
        if names := self.coloring.names:
            every = svg.stride(len(names), self.width / 44)
            room = int(self.cell[0] * every / 5.2)
            marks += [
                label(self.x(place), bottom + 10, shorten(names[place], room), font_size=10)
                for place in range(0, len(names), every)
            ]
        elif name_every_column:
            marks += [
                upright(self.x(place), bottom + 4, "norm" if c == NORM else c, "end", font_size=10)
                for place, c in enumerate(columns)
            ]
        else:
            marks += [
                label(self.x(place), bottom + 10, columns[place])
                for place in range(0, len(columns), svg.stride(len(columns), self.width / 34))
            ]
        return (
            self.box(fill="#808694", opacity="0.07")
            + element("g", "".join(marks), opacity="0.68")
            + label(self.left + self.width / 2, bottom + (40 if name_every_column else 25), title)
            + upright(6, self.top + self.height / 2, "Layer" * self.coloring.has_layers)
        )

    def marker(self, layer: int, column: int) -> str:
        # A cell of a large model is too small to see by its own outline.
        width, height = (max(side, 7) for side in self.cell)
        return element(
            "rect",
            class_="lens-marker",
            x=self.x(self.coloring.columns.index(column)) - width / 2,
            y=self.y(self.coloring.layers.index(layer)) - height / 2,
            width=width,
            height=height,
            rx=1.5,
            fill="none",
            stroke="currentColor",
            stroke_width=2,
        )

    def area(self, **hover: Any) -> str:
        """What takes the clicks. It goes last, above the picture."""
        coloring = self.coloring
        grid = {
            "view": coloring.name,
            "noun": coloring.noun,
            "layers": coloring.layers,
            "columns": coloring.columns,
            **({"titles": coloring.names} if coloring.names else {}),
            **({} if coloring.has_layers else {"flat": True}),
        }
        return self.box(fill="#000", fill_opacity=0, data_grid=sets(**grid, **hover))
