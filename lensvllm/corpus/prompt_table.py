"""Rows as a corpus: a prompt from each, and its other columns as labels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from lensvllm.corpus.formats.rows import BadRowError, RowSource
from lensvllm.corpus.label_columns import LabelColumns
from lensvllm.corpus.prompt_columns import PromptColumns, is_empty, prompt_from
from lensvllm.errors import UsageError, warn
from lensvllm.plan.arguments import short

OnBadRow = Literal["refuse", "skip", "pass_empty"]
"""``"pass_empty"`` refuses all but empty prompts, which ``collect`` then treats as in a list."""


@dataclass(frozen=True)
class _Record:
    place: str
    prompt: Any = None
    problem: str | None = None
    parts: dict[str, Any] = field(default_factory=dict)
    """The cells that the prompt was made of."""
    others: dict[str, Any] = field(default_factory=dict)


class PromptTable:
    """Checks every row at once, and reads the prompts again whenever it is iterated.

    A row that is skipped gives ``None``, so that the rows after it keep their numbers.
    """

    def __init__(
        self, rows: RowSource, columns: PromptColumns, on_bad: OnBadRow, chat: bool = False
    ) -> None:
        """With ``chat``, each text is a user's message."""
        self._rows, self._columns, self._on_bad, self._chat = rows, columns, on_bad, chat
        self._count = 0
        self.chosen: list[str] = []
        """The columns that the prompts are made of."""
        self.skipped: dict[str, str] = {}
        """Why each row was skipped, by its place."""
        self.example: tuple[str, Any] = ("", None)
        """The place and the prompt of the first row that fills the most of those columns."""
        labels = self._check()
        for doubt in rows.doubts.values():
            warn(f"{rows.name}, {doubt}.")
        for warning in columns.unseen_parts(self.chosen, labels.filled()):
            warn(warning)
        self.labels = labels.labels()
        """The other columns, with one value a row."""

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (record.prompt for record in self._records())

    def _check(self) -> LabelColumns:
        labels, most_filled = LabelColumns(self._rows.all_text), -1
        seen: dict[str, Any] = {}
        for record in self._records():
            self._count += 1
            labels.add(record.others)
            seen |= record.parts | record.others
            if record.problem is not None:
                self.skipped[record.place] = record.problem
            elif (filled := sum(not is_empty(p) for p in record.parts.values())) > most_filled:
                self.example, most_filled = (record.place, record.prompt), filled
        if len(self.skipped) == self._count:
            first = [f" On {place}, {problem}." for place, problem in self.skipped.items()][:1]
            raise UsageError(f"{self._rows.name} holds no prompts.{''.join(first)}")
        for name in self.chosen:
            if name not in seen:
                raise UsageError(f"{self._rows.name}: {self._columns.lacking(name, [*seen])}.")
        return labels

    def _records(self) -> Iterator[_Record]:
        self.chosen = []
        for place, row in self._rows:
            try:
                yield self._record(place, row)
            except BadRowError as error:
                if self._on_bad == "skip":
                    yield _Record(place, problem=str(error))
                    continue
                # A first row with no prompt column is a fault of the whole table.
                can_skip = self._on_bad == "refuse" and (self.chosen or not isinstance(row, dict))
                advice = ". --skip-bad leaves out such rows" * bool(can_skip)
                raise self._rows.fault(place, f"{error}{advice}") from None

    def _record(self, place: str, row: Any) -> _Record:
        if isinstance(row, BadRowError):
            raise row
        parts, others, cells = {}, {}, {"": row}
        if isinstance(row, dict):
            self.chosen = self.chosen or self._columns.choose(list(row))
            if not (parts := {name: row[name] for name in self.chosen if name in row}):
                raise BadRowError(f"there is no {self.chosen[0]!r}, only {short([*row])}. Add it")
            cells = {name: row.get(name) for name in self.chosen}
            others = {name: cell for name, cell in row.items() if name not in cells}
        if not all(map(is_empty, cells.values())):
            prompt = prompt_from(cells)
        elif self._on_bad == "pass_empty":
            prompt = next((cell for cell in cells.values() if isinstance(cell, str)), [])
        else:
            name = " and ".join(map(repr, parts)) or "the prompt"
            raise BadRowError(f"{name} {'are' if len(parts) > 1 else 'is'} empty. Fill it in")
        if self._chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        return _Record(place, prompt, None, parts, others)
