"""The arrays of several stores, read end to end."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lensvllm.store import schema
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.location import Location


@dataclass(frozen=True, eq=False)
class JoinedArrays(StoredArrays):
    """``location`` is the first store's, which also gives the arrays that never grow."""

    parts: tuple[StoredArrays, ...] = ()
    requests: tuple[np.ndarray, ...] = ()
    """Each store's own request numbers."""
    offsets: dict[str, np.ndarray] = field(default_factory=dict)
    """What is added to each store's values, for every array of numbers that must stay distinct."""
    held: dict[str, np.ndarray] = field(default_factory=dict)
    """The arrays of the merged labels."""

    @property
    def locations(self) -> list[Location]:
        return [part.location for part in self.parts]

    def read_into(
        self, path: str, rows: np.ndarray, others: list[np.ndarray], values: np.ndarray
    ) -> None:
        if path in self.held:
            values[:] = self.held[path][rows]
            return
        starts = self._starts(path)
        cuts = rows.searchsorted(starts)
        for number, part in enumerate(self.parts):
            run = slice(cuts[number], cuts[number + 1])
            if run.start == run.stop:
                continue
            part.read_into(path, rows[run] - starts[number], others, values[run])
            if path in ("request", "requests/request"):
                # A saved selection has gaps in its numbers.
                values[run] = self.requests[number].searchsorted(values[run])
            if path in self.offsets:
                values[run] += self.offsets[path][number]

    def band_starts(self, path: str) -> np.ndarray:
        pairs = zip(self.parts, self._starts(path), strict=False)
        return np.concatenate([part.band_starts(path) + start for part, start in pairs])

    def verify(self) -> None:
        for part in self.parts:
            part.verify()

    def _starts(self, path: str) -> np.ndarray:
        counted = schema.table_key(path) if path in self.columns else path
        return counts_before([part.manifest.length(counted) for part in self.parts])


def counts_before(counts: list[int]) -> np.ndarray:
    """How many come before each, and last the total."""
    return np.cumsum([0, *counts], dtype=np.int64)
