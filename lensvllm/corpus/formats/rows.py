"""What every format gives: its rows in order, each with its place for messages."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lensvllm.errors import UsageError

Row = tuple[str, Any]
"""A place such as ``"line 3"``, and a dict by column, a bare prompt, or a ``BadRowError``."""


class BadRowError(Exception):
    """One row cannot be used, and the others can. The message gives the cause and the fix."""


class RowSource(ABC):
    """Can be iterated again and again. A fault that spoils more than one row is raised."""

    all_text = False
    """Whether numbers and truth values come as text."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.doubts: dict[str, str] = {}
        """By kind, the first thing that could have been read in another way."""

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    def fault(self, place: str, problem: object) -> UsageError:
        return UsageError(f"{self.name}, {place}: {problem}.")

    def require_distinct(self, place: str, names: list[str]) -> None:
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise self.fault(place, f"two columns are called {repeated[0]!r}. Rename one")
