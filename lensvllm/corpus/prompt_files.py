"""Prompts and labels from .txt, .jsonl, .csv and .tsv files, as people really save them."""

from __future__ import annotations

import csv
import json
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.prompts import plain_prompt

PROMPT_COLUMNS = ("prompt", "text", "messages", "prompt_token_ids")
_KINDS = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv")
_SEPARATORS = ",;\t|"
_UNDECODED = re.compile("[\ud800-\udfff]")
# What a space and the line endings become in UTF-16 that is read in the wrong byte order.
_SWAPPED = re.compile("[\u2000\u0a00\u0d00]")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_NO_NUMBER = {"na", "n/a", "#n/a", "nan", "null"}
_LONGEST_FIELD = 2**31 - 1

Record = tuple[int, Any, dict[str, Any]]
"""A line's number, its prompt and its other values."""


class PromptFile:
    """Checks the whole file at once, and reads the prompts again whenever it is iterated.

    >>> prompts = PromptFile("prompts.csv")
    >>> collect(llm, prompts, "corpus.zarr", labels=prompts.labels)
    """

    def __init__(
        self, path: str | Path, column: str | None = None, encoding: str | None = None
    ) -> None:
        """``column`` holds the prompts. ``encoding`` is needed only if it is not Unicode."""
        self.path, self._column = Path(path), column
        self._kind = self.path.suffix.lower()
        if self._kind not in _KINDS:
            raise UsageError(
                f"{self.path} is not a .txt, .jsonl, .csv or .tsv file. Save the prompts as one "
                "of those; its ending tells how it is read."
            )
        if column is not None and self._kind == ".txt":
            raise UsageError(f"{self.path} has one prompt a line and no columns. Drop --column.")
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UsageError(f"{encoding!r} is not an encoding. Try cp1252 or utf-16.") from None
        with self._open("rb") as file:
            self._encoding = encoding or json.detect_encoding(file.read(4))
        self._order_unsure = not encoding and self._encoding in ("utf-16-le", "utf-16-be")
        self._count = 0
        self.labels: dict[str, list[Any]] = {}
        """The other columns, with one value a prompt."""
        self._read_labels()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        return (prompt for _, prompt, _ in self._records())

    def _read_labels(self) -> None:
        kinds: dict[str, tuple[int, str]] = {}
        # A million lines share a few values.
        shared: dict[str, str] = {}
        for line, _, others in self._records():
            for name, value in others.items():
                if isinstance(value, list | dict):
                    value = json.dumps(value, ensure_ascii=False)
                if isinstance(value, str):
                    value = shared.setdefault(value, value)
                if value is not None:
                    first, kind = kinds.setdefault(name, (line, _kind(value)))
                    if kind != _kind(value):
                        raise self._fault(
                            line,
                            f"{name!r} is {reprlib.repr(value)}, but on line {first} it is {kind}. "
                            "Give a column one kind of value, and null where there is none",
                        )
                values = self.labels.setdefault(name, [])
                values += [None] * (self._count - len(values)) + [value]
            self._count += 1
        if not self._count:
            raise UsageError(f"{self.path} holds no prompts.")
        for name, values in self.labels.items():
            values += [None] * (self._count - len(values))
            if self._kind in (".csv", ".tsv"):
                self.labels[name] = _typed(values)

    def _records(self) -> Iterator[Record]:
        if self._kind == ".txt":
            return ((n, line.rstrip("\n"), {}) for n, line in self._lines() if line.strip())
        return self._table() if self._kind in (".csv", ".tsv") else self._json_lines()

    def _json_lines(self) -> Iterator[Record]:
        column = self._column
        for number, line in self._lines():
            if not line.strip():
                continue
            try:
                entry = json.loads(line, object_pairs_hook=_without_repeats)
                json.dumps(entry, ensure_ascii=False).encode()
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise self._fault(
                    number, f"this is not valid JSON ({cause}). Put one object on each line"
                ) from None
            others = {}
            if isinstance(entry, dict):
                column = column or self._prompt_column(number, list(entry))
                if column not in entry:
                    raise self._fault(
                        number,
                        f"there is no {column!r}, only {list(entry)}. Add it, or use --column",
                    )
                entry, others = entry.pop(column), entry
            if entry is None or (isinstance(entry, str) and not entry.strip()) or entry == []:
                raise self._fault(number, "the prompt is empty. Fill it in, or remove the line")
            yield number, plain_prompt(entry, f"{self.path}, line {number}: the prompt"), others

    def _table(self) -> Iterator[Record]:
        lines = self._lines()
        separators = "\t" + _SEPARATORS if self._kind == ".tsv" else _SEPARATORS
        for start, first in lines:  # noqa: B007 (the header's line)
            if re.fullmatch(r'"?sep=(.)"?\s*', first, re.IGNORECASE):
                separators = first.lstrip('"')[4]
            elif first.strip(_SEPARATORS + ' "\n'):
                break
        else:
            return
        separator, header = self._header(start, first, separators)
        column = self._prompt_column(start, header)
        if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
            raise self._fault(start, f"two columns are called {repeated[0]!r}. Rename one")
        # Where the header has a space after each separator, so have the lines.
        spaced = first.count(f"{separator} ") == len(header) - 1 > 0
        for number, cells in self._cells(lines, start, separator, spaced):
            if [cell.strip() for cell in cells] == header:
                raise self._fault(number, "this repeats the header. Remove the line")
            if any(cell.strip() for cell in cells[len(header) :]) or len(cells) < _named(header):
                raise self._fault(
                    number,
                    f"there are {len(cells)} values for the header's {_named(header)} columns. "
                    f"Put double quotes around text with {separator!r} or a line break in it",
                )
            # A first column without a name is the row number that pandas and R write.
            if any(c.strip() for c, n in zip(cells[1:], header[1:], strict=False) if not n):
                raise self._fault(number, "a value stands in a column with no name. Name it")
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            prompt = self._cell_prompt(number, column, row.pop(column))
            yield number, prompt, {name: cell.strip() or None for name, cell in row.items()}

    def _header(self, number: int, line: str, separators: str) -> tuple[str, list[str]]:
        """The separator is the one that sets a prompt column apart, or else the most columns."""
        try:
            splits = {
                s: [n.strip() for n in next(csv.reader([line], delimiter=s, skipinitialspace=True))]
                for s in separators
            }
        except csv.Error as error:
            raise self._fault(number, f"this is no header ({error})") from None
        return max(splits.items(), key=lambda item: (bool(self._candidates(item[1])), len(item[1])))

    def _cells(
        self, lines: Iterator[tuple[int, str]], start: int, separator: str, spaced: bool
    ) -> Iterator[tuple[int, list[str]]]:
        texts = (line for _, line in lines)
        reader = csv.reader(texts, delimiter=separator, strict=True, skipinitialspace=spaced)
        while True:
            number = start + reader.line_num + 1
            limit = csv.field_size_limit(_LONGEST_FIELD)
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise self._fault(
                    number,
                    f"a double quote is not closed where it should be ({error}). Put quotes "
                    'around the whole value, and write "" for one inside it',
                ) from None
            finally:
                csv.field_size_limit(limit)
            if cells is None:
                return
            if any(cell.strip() for cell in cells):
                yield number, cells

    def _cell_prompt(self, number: int, column: str, cell: str) -> Any:
        if not cell.strip():
            raise self._fault(number, f"{column!r} is empty. Fill it in, or remove the line")
        if column.lower() not in ("messages", "prompt_token_ids"):
            return cell
        try:
            value = json.loads(cell)
        except ValueError:
            raise self._fault(number, f"{column!r} must hold a JSON list") from None
        return plain_prompt(value, f"{self.path}, line {number}: the prompt")

    def _candidates(self, names: list[str]) -> list[str]:
        if self._column is not None:
            return [name for name in names if name == self._column]
        return [name for name in names if name.lower() in PROMPT_COLUMNS]

    def _prompt_column(self, number: int, names: list[str]) -> str:
        found = list(dict.fromkeys(self._candidates(names)))
        if len(found) == 1:
            return found[0]
        if found:
            raise self._fault(number, f"{found} could each be the prompt. Choose with --column")
        wanted = self._column or "prompt"
        raise self._fault(
            number,
            f"no column is called {wanted!r}; there are {reprlib.repr(names)}."
            f"{did_you_mean(wanted, names)} The first line must name the columns, and --column "
            "chooses the one with the prompts",
        )

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines. However the file ends them, each ends in a line feed."""
        number = 0
        with self._open("r", encoding=self._encoding, errors="surrogateescape") as file:
            try:
                for number, line in enumerate(file, 1):
                    if "\0" in line:
                        raise self._fault(
                            number,
                            "there is a NUL character. Remove it, or if the file is not "
                            f"{self._encoding}, name its encoding, as in --encoding utf-16-le",
                        )
                    if _UNDECODED.search(line) or (self._order_unsure and _SWAPPED.search(line)):
                        raise self._not_text(number)
                    # Files that were joined with cat have a byte order mark at each seam.
                    line = line.lstrip("\ufeff")
                    # Old DOS tools end a file with Ctrl-Z.
                    if line.rstrip("\n") != "\x1a":
                        yield number, line
            except UnicodeError:
                raise self._not_text(number + 1) from None

    @contextmanager
    def _open(self, mode: str, **options: Any) -> Iterator[IO[Any]]:
        try:
            with self.path.expanduser().open(mode, **options) as file:
                yield file
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _not_text(self, number: int) -> UsageError:
        return self._fault(
            number,
            f"this is not {self._encoding} text. Save the file as UTF-8, or name its encoding, "
            "as in --encoding cp1252, utf-16-le or utf-16-be",
        )

    def _fault(self, line: int, problem: str) -> UsageError:
        return UsageError(f"{self.path}, line {line}: {problem}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entry = dict(pairs)
    if len(entry) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]!r} comes twice")
    return entry


def _named(header: list[str]) -> int:
    """How many columns there are, without the empty ones at the end."""
    return max(place for place, name in enumerate(header, 1) if name)


def _kind(value: Any) -> str:
    return {str: "text", bool: "a truth value"}.get(type(value), "a number")


def _typed(cells: list[str | None]) -> list[Any]:
    """Numbers or truth values if every cell plainly is one. Anything else stays as written.

    >>> _typed(["1", "NA", "20"]), _typed(["007", "8"]), _typed(["1,5"]), _typed(["TRUE"])
    ([1, None, 20], ['007', '8'], ['1,5'], [True])
    """
    given = {cell for cell in cells if cell is not None and cell.lower() not in _NO_NUMBER}
    if not given:
        return list(cells)
    values: dict[Any, Any]
    if all(map(_INTEGER.fullmatch, given)):
        values = {cell: int(cell) for cell in given}
    elif all(map(_DECIMAL.fullmatch, given)):
        values = {cell: float(cell) for cell in given}
        # Versions such as 1.1 and 1.10 are two labels, and 12e4567 is some thing's id.
        if len(set(values.values())) < len(given) or not all(map(math.isfinite, values.values())):
            return list(cells)
    elif {cell.lower() for cell in given} <= {"true", "false"}:
        values = {cell: cell.lower() == "true" for cell in given}
    else:
        return list(cells)
    return [values.get(cell) for cell in cells]
