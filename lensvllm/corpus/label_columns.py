"""The columns beside the prompts, as labels: each of one kind, and with a name that is free."""

from __future__ import annotations

import datetime
import decimal
import json
import math
import re
import uuid
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from lensvllm.analysis.rows.labelling import TAKEN_NAMES
from lensvllm.errors import UsageError, warn
from lensvllm.plan.arguments import short
from lensvllm.store.labels import Label

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PLAIN_DIGITS = re.compile(rf"[0-9]+|{_DECIMAL.pattern}")
_LIKE_A_NUMBER = re.compile(r"[-+(\u2212]?\d[\d\s,.\uff0e]*[-)%]?")
_NO_NUMBER = {"na", "n/a", "#n/a", "nan", "null"}
_AS_TEXT = (
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64),
    *(pd.Period, pd.Interval, decimal.Decimal, uuid.UUID, PurePath),
)


class LabelColumns:
    """Takes a row at a time. A row need not have every column."""

    def __init__(self, all_text: bool) -> None:
        self._all_text = all_text
        self._count = 0
        self._columns: dict[str, list[Any]] = {}
        self._unusable: dict[str, str] = {}
        # A million rows share a few values.
        self._texts: dict[str, str] = {}

    def add(self, row: Mapping[str, Any]) -> None:
        for name, cell in row.items():
            if name in self._unusable:
                continue
            try:
                value = cell.strip() or None if self._all_text else _scalar(cell)
            except TypeError as error:
                self._unusable[name] = str(error)
                self._columns.pop(name, None)
                continue
            if isinstance(value, str):
                value = self._texts.setdefault(value, value)
            values = self._columns.setdefault(name, [])
            values += [None] * (self._count - len(values)) + [value]
        self._count += 1

    def filled(self) -> list[str]:
        """The columns that have a value in some row."""
        return [n for n, cells in self._columns.items() if any(c not in (None, "") for c in cells)]

    def labels(self) -> dict[str, list[Any]]:
        """With one value a row."""
        for name, cause in self._unusable.items():
            warn(f"The column {name!r} is left out, and the model does not see it: {cause}.")
        labels = {}
        for name, values in self._columns.items():
            values += [None] * (self._count - len(values))
            typed = _typed if self._all_text else _of_one_kind
            labels[self._free(name)] = typed(name, values)
        return labels

    def _free(self, name: str) -> str:
        """Tables often have an ``output`` or a ``role``, and a trace has its own."""
        if name and name not in TAKEN_NAMES:
            return name
        if (free := f"label_{name}") in self._columns:
            raise UsageError(f"A label cannot be called {name!r}. Rename that column.")
        warn(f"The column {name!r} becomes the label {free!r}, as a trace uses that name.")
        return free


def _scalar(cell: Any) -> Any:
    """Text, a number, a truth value or ``None``. Raises ``TypeError`` for such as an image."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=_as_text)
    return cell if cell is None or isinstance(cell, str | int | float) else _as_text(cell)


def _as_text(value: Any) -> str:
    if not isinstance(value, _AS_TEXT):
        raise TypeError(f"it holds {type(value).__name__} objects, which a label cannot")
    return str(value)


def _of_one_kind(name: str, values: list[Any]) -> list[Any]:
    """As they are if a label holds them exactly, and else as text."""
    try:
        Label.encode(name, "request", np.fromiter(values, object))
    except UsageError:
        if set(kinds := {type(v): v for v in values if not pd.isna(v)}) != {str}:
            warn(
                f"The column {name!r} is read as text, since it mixes kinds of values or holds "
                f"numbers that would be rounded. It has {' and '.join(map(short, kinds.values()))}."
            )
        return [v if isinstance(v, str) else None if pd.isna(v) else json.dumps(v) for v in values]
    return values


def _typed(name: str, cells: list[str | None]) -> list[Any]:
    """Numbers or truth values if every cell plainly is one. Anything else stays as written.

    >>> _typed("a", ["1", "NA", "20"]), _typed("b", ["007", "8"]), _typed("c", ["TRUE"])
    ([1, None, 20], ['007', '8'], [True])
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
        numbers = set(filter(_LIKE_A_NUMBER.fullmatch, given))
        odd = (cell for cell in cells if cell in given and not _PLAIN_DIGITS.fullmatch(cell))
        if 2 * len(numbers) > len(given) and (first := next(odd, None)):
            warn(
                f"The column {name!r} is read as text, since it holds {short(first)}. If it is "
                "meant as numbers, write them as in -1234.5, and leave a cell empty for none."
            )
        return list(cells)
    return [values.get(cell) for cell in cells]
