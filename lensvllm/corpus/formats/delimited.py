"""CSV and TSV files, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from lensvllm.corpus.formats.rows import BadRowError, Row
from lensvllm.corpus.formats.text import TextFile

_SEPARATORS = ",;\t|"
_LONGEST_FIELD = 2**31 - 1
_NEEDLESSLY_QUOTED = re.compile(r'(^|\t)"[^"\t]+"(\t|$)')
_CHOOSE = "Pass --quoting none if quotes are part of the text, or --quoting csv if they enclose it"


class DelimitedFile(TextFile):
    all_text = True

    def __init__(
        self,
        path: Path,
        encoding: str | None,
        prefers_tabs: bool,
        quoting: str | None,
        choose: Callable[[list[str]], object],
    ) -> None:
        """``choose`` raises ``BadRowError`` for a header in which it finds no prompt column."""
        super().__init__(path, encoding)
        self._separators = "\t" * prefers_tabs + _SEPARATORS
        self._quoting, self._choose = quoting, choose
        self._reader = partial(
            csv.reader, quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL
        )

    def __iter__(self) -> Iterator[Row]:
        lines, separators = self.lines(), self._separators
        for start, first in lines:  # noqa: B007 (the header's line)
            if re.fullmatch(r'"?sep=(.)"?\s*', first, re.IGNORECASE):
                separators = first.lstrip('"')[4]
            elif first.strip(_SEPARATORS + ' "\n'):
                break
        else:
            return
        separator, header = self._header(f"line {start}", first, separators)
        # Where the header has a space after each separator, so have the lines.
        spaced = first.count(f"{separator} ") == len(header) - 1 > 0
        named = max(place for place, name in enumerate(header, 1) if name)
        fix = f"Put double quotes around text with {separator!r} or a line break in it"
        fix += ", and drop --quoting none" * (self._quoting == "none")
        for number, cells, written in self._cells(lines, start, separator, spaced):
            if self._quoting is None and '"' not in first:
                self._check_quotes(number, written, separator, range(named, len(header) + 1))
            yield f"line {number}", _row(header, named, cells, fix)

    def _header(self, place: str, line: str, separators: str) -> tuple[str, list[str]]:
        """The separator is the one that sets a prompt column apart, or else the most columns."""
        try:
            splits = {
                s: [*map(str.strip, next(self._reader([line], delimiter=s, skipinitialspace=True)))]
                for s in separators
            }
        except csv.Error as error:
            raise self.fault(place, f"this is no header ({error})") from None
        faults = []
        for separator, names in sorted(splits.items(), key=lambda split: -len(split[1])):
            try:
                self._choose(names)
            except BadRowError as fault:
                faults.append(fault)
            else:
                self.require_distinct(place, names)
                return separator, names
        raise self.fault(
            place, f"{faults[0]}. The first line must name the columns, with no title above"
        )

    def _cells(
        self, lines: Iterator[tuple[int, str]], start: int, separator: str, spaced: bool
    ) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each row's first line number, its cells, and the lines that they were read from."""
        written: list[str] = []

        def texts() -> Iterator[str]:
            for _, line in lines:
                written.append(line)
                yield line

        reader = self._reader(texts(), delimiter=separator, strict=True, skipinitialspace=spaced)
        while True:
            number = start + reader.line_num + 1
            limit = csv.field_size_limit(_LONGEST_FIELD)
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise self.fault(
                    f"line {number}",
                    f"a double quote is not closed where it should be ({error}, on line "
                    f"{start + reader.line_num}). Pass --quoting none if quotes are part of the "
                    'text. Or put quotes around the whole value, and write "" for one inside it',
                ) from None
            finally:
                csv.field_size_limit(limit)
            if cells is None:
                return
            if any(cell.strip() for cell in cells):
                yield number, cells, written
            written.clear()

    def _check_quotes(self, number: int, written: list[str], separator: str, widths: range) -> None:
        """Many files, and most with tabs, are written with no quoting. Could this be one?"""
        if len(written) == 1:
            if separator == "\t" and _NEEDLESSLY_QUOTED.search(written[0]):
                doubt = f"line {number}: the double quotes around a value are removed"
                self.doubts.setdefault("removed", f"{doubt}. {_CHOOSE}")
            return
        place = f"line {number}"
        problem = (
            f"a double quote opens here and closes on line {number + len(written) - 1}, so these "
            f"lines make one row, though each could be a row of its own. {_CHOOSE}"
        )
        ends = [line.count(separator) + 1 in widths for line in (written[0], written[-1])]
        # A value seldom holds tabs that mimic the columns. Commas do so often.
        if all(ends) and separator == "\t" and widths.start > 1:
            raise self.fault(place, problem)
        if all(line.count(separator) + 1 in widths for line in written if line.strip()):
            self.doubts.setdefault("joined", f"{place}: {problem}")


def _row(header: list[str], named: int, cells: list[str], fix: str) -> object:
    """``named`` is how many columns there are, without the empty ones at the end."""
    if [cell.strip() for cell in cells] == header:
        return BadRowError("this repeats the header. Remove the line")
    if any(cell.strip() for cell in cells[len(header) :]) or len(cells) < named:
        return BadRowError(f"there are {len(cells)} values for the header's {named} columns. {fix}")
    # A first column without a name is the row number that pandas and R write.
    if any(c.strip() for c, n in zip(cells[1:], header[1:], strict=False) if not n):
        return BadRowError("a value stands in a column with no name. Name it")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
