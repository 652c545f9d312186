"""A result's repr: a title, some facts, a table and notes, as text or as HTML."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass

import pandas as pd

_CELL = "padding:1px 14px 1px 0;border:0;vertical-align:top"


@dataclass(frozen=True)
class Sheet:
    title: str
    facts: dict[str, str]
    table: pd.DataFrame
    """Of text."""
    notes: list[str]

    def text(self) -> str:
        width = max(map(len, self.facts))
        facts = [f"  {name:<{width}}  {fact}" for name, fact in self.facts.items()]
        table = textwrap.indent(self.table.rename_axis(None).to_string(), "  ")
        notes = [
            textwrap.fill(note, 98, initial_indent="  - ", subsequent_indent="    ")
            for note in self.notes
        ]
        return "\n".join([self.title, *facts, "", table, *[""] * bool(notes), *notes])

    def html(self) -> str:
        def row(cells: list[str], align: str, style: str = "") -> str:
            first, *others = map(html.escape, cells)
            body = "".join(f'<td style="{_CELL};text-align:{align}">{c}</td>' for c in others)
            name = f'<td style="{_CELL};text-align:left;opacity:.65">{first}</td>'
            return f'<tr style="background:none;{style}">{name}{body}</tr>'

        facts = [row([name, fact], "left") for name, fact in self.facts.items()]
        lines = [row(["", *self.table.columns], "right", "font-weight:600")]
        lines += [row(list(line), "right") for line in self.table.itertuples()]
        style = "border-collapse:collapse;margin:6px 0;font-size:inherit;table-layout:auto"
        tables = "".join(f'<table style="{style}">{"".join(t)}</table>' for t in (facts, lines))
        notes = "".join(
            '<div style="border-left:3px solid #e69f00;padding:2px 8px;margin:4px 0">'
            f"{html.escape(note)}</div>"
            for note in self.notes
        )
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font-size:13px;line-height:1.5">'
            f'<b style="font-size:14px">{html.escape(self.title)}</b>{tables}{notes}</div>'
        )
