"""Where in a model a site can be seen, as plain data that client and workers share."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Point:
    module: str
    items: list[int | str]
    """The arguments or outputs of the module whose sum is the site."""
    width: int
    """The width of one rank's rows."""
    is_input: bool = False
    scale: float = 1.0
    """What the tensors must be multiplied by."""
    parts: list[list[int]] | None = None
    """Where ranks hold columns, or the site is a part: [start, stop, ranks that hold the same]."""
    is_partial: bool = False
    """The site is the sum of the ranks' tensors."""

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and self.parts is None and not self.is_partial

    def whole_width(self, ranks: int) -> int:
        if self.parts is None:
            return self.width
        return sum((stop - start) * ranks // copies for start, stop, copies in self.parts)
