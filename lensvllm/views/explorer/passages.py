"""A trace as text to read: what it can be filtered by, its passages, and samples of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lensvllm.analysis.rows.coding import factorize_rows
from lensvllm.analysis.rows.search import (
    RequestText,
    as_pattern,
    matches,
    request_texts,
    rows_under,
)
from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.arguments import short
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.markup import value_word

PASSAGE_ROWS = 160
MOST_VALUES = 40
_SAMPLED_PLACES = 64


@dataclass(frozen=True, eq=False)
class FilterField:
    """A label or coordinate with few enough values for a menu."""

    name: str
    values: list[Any]
    codes: np.ndarray
    """For each row, an index into ``values``, or -1."""

    def word(self, value: Any) -> str:
        return value_word(self.name, value)


class Passages:
    """A trace's rows, cut into passages. It holds a few bytes a row, and no site."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        lengths = snapshot.requests["rows"].to_numpy()
        pieces = -(-lengths // PASSAGE_ROWS)
        nth = np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
        offsets = nth * np.repeat(lengths, pieces) // np.repeat(pieces, pieces)
        starts = np.repeat(lengths.cumsum() - lengths, pieces) + offsets
        self.size = int(lengths.sum())
        self.bounds = np.append(starts, self.size)
        """Passage ``i`` is the rows from ``bounds[i]`` to ``bounds[i + 1]``, all of one request."""
        self.owners = np.repeat(snapshot.requests.index.to_numpy(), pieces)
        self.requests = np.unique(self.owners)
        self.positions = snapshot.rows["position"].to_numpy()
        self.token_ids = snapshot.rows["token_id"].to_numpy()
        self.sequence = lru_cache(32)(snapshot.token_ids)
        """A request's whole prompt and output."""
        self.search = lru_cache(2)(self._search)

    def _search(self, text: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each match, and for each row whether it is one of those."""
        if text is None:
            return np.empty((0, 2), int), np.zeros(self.size, bool)
        found = matches(self._texts, as_pattern(text, "search"))
        return found, rows_under(found, self.size)

    @cached_property
    def _texts(self) -> list[RequestText]:
        return list(request_texts(self.snapshot))

    @cached_property
    def fields(self) -> dict[str, FilterField]:
        fields = {}
        snapshot = self.snapshot
        changed = ["interventions"] if snapshot.attributes.get("interventions") else []
        kinds = ("modality", "role", "message_part", "generated", "special")
        for name in (*snapshot.labels, *changed, *kinds):
            lengths = None
            if name in snapshot.requests.columns:
                held = snapshot.requests.loc[snapshot.requests["rows"] > 0, [name, "rows"]]
                (codes, values), lengths = factorize_rows(held[name].to_numpy()), held["rows"]
            else:
                codes, values = factorize_rows(snapshot.rows.variables[name])
            divides = len(values) > 1 or (codes < 0).any()
            if divides and 0 < len(values) <= MOST_VALUES and all(map(_fits_json, values)):
                codes = codes.astype(np.int8)
                codes = codes if lengths is None else codes.repeat(lengths)
                fields[name] = FilterField(name, values.tolist(), codes)
        return fields

    def check_filters(self, filters: Mapping[str, Any]) -> None:
        for name, value in filters.items():
            if name not in self.fields:
                raise UsageError(
                    f"The explorer cannot filter by {short(name)}."
                    f"{did_you_mean(name, self.fields)} It offers "
                    f"{', '.join(self.fields) or 'no filter'} here: those with 2 to "
                    f"{MOST_VALUES} values. For others use trace.select(...).explore()."
                )
            if not np.isscalar(value) or value not in self.fields[name].values:
                raise UsageError(
                    f"{name}={short(value)} is not one of {self.fields[name].values}. "
                    "For several values use trace.select(...).explore()."
                )

    def mask(self, filters: Mapping[str, Any], request: int | None = None) -> np.ndarray:
        """Which rows pass the filters."""
        mask = np.full(self.size, request is None)
        if request is not None:
            mask[self.snapshot.row_span(request)] = True
        for name, value in filters.items():
            mask &= self.fields[name].codes == self.fields[name].values.index(value)
        return mask

    def numbers_in(self, mask: np.ndarray) -> np.ndarray:
        """The passages that have a row in the mask."""
        return np.flatnonzero(np.logical_or.reduceat(mask, self.bounds[:-1]))

    def passage_of(self, rows: Any) -> np.ndarray:
        return np.asarray(np.searchsorted(self.bounds, rows, "right") - 1)

    def rows_of(self, passages: Any) -> np.ndarray:
        spans = [np.arange(self.bounds[i], self.bounds[i + 1]) for i in passages]
        return np.concatenate(spans) if spans else np.empty(0, int)

    def address(self, row: int) -> tuple[int, int]:
        return int(self.owners[self.passage_of(row)]), int(self.positions[row])

    def sample(self, mask: np.ndarray, budget: int, places: int = _SAMPLED_PLACES) -> np.ndarray:
        """About ``budget`` rows: whole passages of the mask, from places all over the trace.

        Neighbours share chunks, so a few runs of passages cost far less than scattered ones.
        """
        numbers = self.numbers_in(mask)
        lengths = np.diff(self.bounds)[numbers]
        if lengths.sum() <= budget:
            return self.rows_of(numbers)
        wanted = max(int(budget / lengths.mean()), 1)
        parts = np.array_split(numbers, min(places, wanted))
        run = wanted // len(parts)
        # Even steps would keep meeting one label where the labels take turns.
        random = np.random.default_rng(0)
        runs = [part[random.integers(max(len(part) - run, 0) + 1) :][:run] for part in parts]
        return self.rows_of(np.concatenate(runs))


def _fits_json(value: Any) -> bool:
    """Whether a menu's value comes back from the browser as it went."""
    return isinstance(value, str) or abs(float(value)) <= 2**53
