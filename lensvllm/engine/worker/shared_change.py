"""A change to a process that several blocks may need at once."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack


class SharedChange:
    """Made for the first block that needs it, and undone when the last of them lets go."""

    def __init__(self) -> None:
        self._marks: set[str] = set()
        self._undo = ExitStack()

    def make(self, mark: str, change: Callable[[ExitStack], object]) -> None:
        if not self._marks:
            change(self._undo)
        self._marks.add(mark)

    def release(self, mark: str) -> None:
        self._marks.discard(mark)
        if not self._marks:
            self._undo.close()
