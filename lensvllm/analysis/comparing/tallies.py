"""What is kept of errors that pass by in runs of rows, so that they need not all be held."""

from __future__ import annotations

import numpy as np

NO_ROW = np.iinfo(np.int64).max
_ROUNDING_EDGES = np.array(
    [0, *(float(f"{n}5e{power}") for power in range(-48, 37) for n in range(10, 100)), np.inf]
)
"""Where a float32 starts to round to other two significant digits."""


class FirstDifferences:
    """For each pair, the first row with an error above the tolerance, and its earliest place."""

    def __init__(self, pairs: int, tolerance: float) -> None:
        self._tolerance = tolerance
        self.row, self.place = np.full(pairs, NO_ROW), np.zeros(pairs, np.int32)
        self.error = np.zeros(pairs, np.float32)

    def add(self, start: int, errors: np.ndarray, pair: np.ndarray, places: np.ndarray) -> None:
        """``places`` numbers the columns in the order in which the model computes them."""
        above = errors > self._tolerance
        rows = np.flatnonzero(above.any(1))
        pairs, first = np.unique(pair[rows], return_index=True)
        rows = rows[first]
        columns = above[rows].argmax(1)
        row, place = start + rows, places[columns]
        wins = (row < self.row[pairs]) | ((row == self.row[pairs]) & (place < self.place[pairs]))
        pairs = pairs[wins]
        self.row[pairs], self.place[pairs] = row[wins], place[wins]
        self.error[pairs] = errors[rows, columns][wins]


class Spread:
    """The largest error with its place, and the median to two significant digits. NaN is skipped.

    Errors are counted in bins within which all round alike, with each bin's least and greatest.
    """

    def __init__(self) -> None:
        self.largest, self.row, self.column = -np.inf, 0, 0
        bins = 2 * len(_ROUNDING_EDGES) - 1
        self._counts = np.zeros(bins, np.int64)
        self._least, self._greatest = np.full((2, bins), np.nan, np.float32)

    def add(self, start: int, errors: np.ndarray) -> None:
        if (largest := float(np.fmax.reduce(errors, None))) > self.largest:
            row, self.column = divmod(int((errors == largest).argmax()), errors.shape[1])
            self.largest, self.row = largest, start + row
        ordered = np.sort(errors, None).astype(np.float64)
        # An edge is a bin of its own, since it may round either way.
        cuts = np.stack([ordered.searchsorted(_ROUNDING_EDGES, s) for s in ("left", "right")], 1)
        firsts, stops = cuts.ravel()[:-1], cuts.ravel()[1:]
        self._counts += stops - firsts
        held = np.flatnonzero(stops > firsts)
        self._least[held] = np.fmin(self._least[held], ordered[firsts[held]])
        self._greatest[held] = np.fmax(self._greatest[held], ordered[stops[held] - 1])

    @property
    def median(self) -> float:
        """A number that rounds to the same two digits as the median."""
        ends = self._counts.cumsum()
        low, high = ends.searchsorted([(ends[-1] - 1) // 2, ends[-1] // 2], "right")
        if low == high:
            return float(self._least[low])
        return float(np.mean([self._greatest[low], self._least[high]]))
