"""The one renderer of reprs: a result describes itself as a ``Summary``, shown as text or HTML.

Every string in a summary is plain text, and is escaped here.
"""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from lensvllm.views.markup import NO_MATH, for_html, visible

Fact = str | Sequence[Sequence[str]]
"""One text, or lines of a name, a value and perhaps a remark, which only HTML has room for."""

_LONGEST_TEXT = 2000
# The styles are inline, because notebook viewers drop style sheets.
_FAINT = "opacity:.65"
_CODE = "font-family:var(--jp-code-font-family,monospace);font-size:12px"
_CELL = "text-align:left;vertical-align:top;padding:1px 14px 1px 0;border:0"
_TABLE = "border-collapse:collapse;margin:0;font-size:inherit;table-layout:auto;color:inherit"
_NOTE = "border-left:3px solid #e69f00;padding:2px 8px;margin:4px 0"


@dataclass(frozen=True)
class Summary:
    """The parts of a repr, in the order in which they are shown. Empty ones are left out."""

    title: str = ""
    subtitle: str = ""
    warnings: Sequence[str] = ()
    sentences: Sequence[str] = ()
    facts: Mapping[str, Fact] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    notes: Sequence[str] = ()

    html_only: Collection[str] = ()
    """The names of the facts and tables that plain text leaves out."""
    in_brackets: bool = False
    """Whether plain text puts the title in angle brackets."""
    float_format: str = ".3g"
    most_lines: int | None = None
    """How many lines of a table are shown."""

    def without(self, *names: str) -> Summary:
        """Without these facts and tables."""
        facts = {name: fact for name, fact in self.facts.items() if name not in names}
        tables = {name: table for name, table in self.tables.items() if name not in names}
        return replace(self, facts=facts, tables=tables)

    def text(self) -> str:
        shown, indent = self.without(*self.html_only), "  " if self.title else ""
        title = visible(": ".join(filter(None, (self.title, self.subtitle))))
        head = [f"<{title}>" if self.in_brackets else title] if title else []
        head += [*_bullets(self.warnings, indent), *map(visible, self.sentences)]
        head += [indent + line for line in _fact_lines(shown.facts)]
        tables = [
            textwrap.indent(cells.to_string(index=_has_index(cells)), indent) + f"\n{more}"
            for cells, more in map(self._cells, shown.tables.values())
        ]
        parts = ["\n".join(head), *tables, "\n".join(_bullets(self.notes, indent))]
        return "\n\n".join(part.rstrip() for part in parts if part)

    def html(self) -> str:
        title = _element("b", self.title, "font-size:14px")
        title += _element("span", self.subtitle and f" · {self.subtitle}", _FAINT)
        facts = [
            [_cell(name, _FAINT), f'<td style="{_CELL}">{_fact_html(fact)}</td>']
            for name, fact in self.facts.items()
            if fact
        ]
        parts = [
            title,
            *(_element("div", warning, _NOTE) for warning in self.warnings),
            *(_element("div", sentence, "white-space:pre-wrap") for sentence in self.sentences),
            _table(facts),
            *(_table_html(table, *self._cells(table)) for table in self.tables.values()),
            *(_element("div", note, _NOTE) for note in self.notes),
        ]
        body = "".join(f'<div style="margin:4px 0">{part}</div>' for part in parts if part)
        return f'<div class="{NO_MATH}" style="font-size:13px;line-height:1.5">{body}</div>'

    def _cells(self, table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
        """A table's first lines as text, and a sentence that counts any others."""

        def text(value: object) -> str:
            if pd.isna(value):  # type: ignore[call-overload]
                return ""
            return format(value, self.float_format) if isinstance(value, float) else visible(value)

        cells = table.iloc[: self.most_lines].astype(object).map(text)
        more = len(table) - len(cells)
        cells = cells.rename(index=visible) if _has_index(cells) else cells
        return cells, f"… and {more:,} more." if more else ""


class Summarized:
    """Gives a result its text and HTML reprs."""

    def _summarize(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summarize().text()

    def _repr_html_(self) -> str:
        return self._summarize().html()


def list_methods(prefix: str, accessor: type) -> Summary:
    """Each public method of a class, with the first line of its docstring."""
    public = {name: method for name, method in vars(accessor).items() if name[0] != "_"}
    return Summary(
        facts={f"{prefix}.{n}()": (m.__doc__ or "").partition("\n")[0] for n, m in public.items()}
    )


def _has_index(table: pd.DataFrame) -> bool:
    """Whether the index says more than each line's number."""
    return any(table.index.names) or not pd.api.types.is_integer_dtype(table.index)


def _bullets(notes: Iterable[str], indent: str) -> Iterator[str]:
    for note in map(visible, notes):
        yield textwrap.fill(note, 98, initial_indent=f"{indent}- ", subsequent_indent=f"{indent}  ")


def _fact_lines(facts: Mapping[str, Fact]) -> Iterator[str]:
    width = max((len(name) for name, fact in facts.items() if fact), default=0)
    for heading, fact in facts.items():
        lines = [(fact, "")] if fact and isinstance(fact, str) else fact
        inner = max((len(line[0]) for line in lines), default=0)
        for place, line in enumerate(lines):
            shown = f"{'' if place else heading:<{width}}  {line[0]:<{inner}}  {line[1]}"
            yield visible(shown).rstrip()


def _fact_html(fact: Fact) -> str:
    if isinstance(fact, str):
        return for_html(fact, _LONGEST_TEXT)
    return _table(map(_cell, line, (_CODE, "", _FAINT)) for line in fact)


def _table_html(given: pd.DataFrame, cells: pd.DataFrame, more: str) -> str:
    labels = cells.index.nlevels if _has_index(cells) else 0
    is_text = (pd.api.types.is_string_dtype(column) for _, column in given.items())
    styles = [_FAINT] * labels + ["" if text else "text-align:right" for text in is_text]
    names = [*(name or "" for name in cells.index.names[:labels]), *cells.columns]
    lines = (cells.reset_index() if labels else cells).to_numpy()
    heading = map(_cell, names, [f"{style};font-weight:600" for style in styles])
    table = _table([heading, *(map(_cell, line, styles) for line in lines)])
    return table + _element("div", more, _FAINT)


def _table(lines: Iterable[Iterable[str]]) -> str:
    body = "".join(f'<tr style="background:none">{"".join(line)}</tr>' for line in lines)
    return f'<table style="{_TABLE}">{body}</table>' if body else ""


def _cell(text: str, style: str) -> str:
    return f'<td style="{_CELL};{style}">{for_html(text, _LONGEST_TEXT)}</td>'


def _element(tag: str, text: str, style: str) -> str:
    return f'<{tag} style="{style}">{for_html(text, _LONGEST_TEXT)}</{tag}>' if text else ""
