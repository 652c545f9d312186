"""What the explorer colours text by: a grid of layers and columns over one site."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lensvllm.analysis.routing.counting import visits
from lensvllm.analysis.rows.blockwise import row_parts
from lensvllm.analysis.rows.groups import Groups
from lensvllm.views.explorer.passages import Passages

_SAMPLE_ROWS = 1 << 15
_SAMPLE_BYTES = 256 << 20
_ENOUGH_ROWS = 256
_TABLE_CELLS = 1 << 21


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows held in memory, so that a click reads nothing. Both arrays are (layer, row, slot)."""

    rows: np.ndarray
    values: np.ndarray
    columns: np.ndarray | None = None
    """The column that each value belongs to; ``None`` where a row has a value in every one."""

    def places(self, rows: np.ndarray) -> np.ndarray | None:
        """Where the rows lie, if all of them are here."""
        places = np.searchsorted(self.rows, rows).clip(max=len(self.rows) - 1)
        return places if np.array_equal(self.rows[places], rows) else None


class Coloring(ABC):
    name: str
    noun: str
    layers: tuple[int, ...]
    columns: Sequence[int]
    names: Sequence[str] | None = None
    """Of the columns, unless they go by number."""
    has_layers = True
    """Otherwise ``layers`` is a lone 0, which is never shown."""

    def _start(self, passages: Passages, layers: tuple[int, ...], row_bytes: int) -> None:
        self.passages, self.layers = passages, layers
        self._budget = min(_SAMPLE_ROWS, _SAMPLE_BYTES // row_bytes)
        self._sampled = passages.sample(passages.mask({}), self._budget)
        self._recent: Sample | None = None

    @abstractmethod
    def read(self, rows: np.ndarray, layers: slice = slice(None)) -> Sample: ...

    @abstractmethod
    def _marks(
        self, sample: Sample, at: Any, layer: int, column: int
    ) -> tuple[np.ndarray, np.ndarray | None]: ...

    @abstractmethod
    def default_cell(self) -> tuple[int, int]:
        """The layer and column to open on."""

    @property
    def width(self) -> int:
        """How many columns can be chosen by number."""
        return len(self.columns)

    @property
    def is_around_zero(self) -> bool:
        return False

    @property
    def identity(self) -> object:
        """It is equal in two traces if their cells mean the same."""
        return type(self), self.layers, self.width, self.names

    def ordinary(self, rows: np.ndarray) -> np.ndarray:
        """Which rows set a scale: not first tokens, often attention sinks, unless all are."""
        later = self.passages.positions[rows] > 0
        return np.asarray(later if later.any() else ~later)

    def strongest_rows(self, column: int) -> np.ndarray:
        """Those of the whole trace, if they are known. A sample may lack them."""
        return np.empty(0, int)

    def strengths_of(
        self, values: np.ndarray, layer: int, column: int, among: np.ndarray | None = None
    ) -> np.ndarray | None:
        """On the scale of these rows, or of all. ``None`` if each row has its own scale."""
        return None

    def with_column(self, column: int) -> Coloring:
        return self

    @cached_property
    def base(self) -> Sample:
        return self.read(self._sampled)

    def sample(self, mask: np.ndarray) -> Sample:
        """Rows that stand for the mask. Some of them may lie outside it."""
        enough = min(np.count_nonzero(mask), _ENOUGH_ROWS)
        if mask[self.base.rows].sum() >= enough:
            return self.base
        rows = self.passages.sample(mask, self._budget // 8, places=6)
        if self._recent is None or not np.array_equal(self._recent.rows, rows):
            self._recent = self.read(rows)
        return self._recent

    def marks(
        self, rows: np.ndarray, layer: int, column: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Each row's value in a cell, and any strength of colour that needs no scale."""
        index = self.layers.index(layer)
        for sample in (self.base, self._recent):
            if sample is not None and (places := sample.places(rows)) is not None:
                return self._marks(sample, (index, places), layer, column)
        return self._marks(self.read(rows, slice(index, index + 1)), 0, layer, column)

    def token(self, row: int) -> Sample:
        """One row, in every layer."""
        rows = np.array([row])
        for sample in (self.base, self._recent):
            if sample is not None and (at := sample.places(rows)) is not None:
                columns = None if sample.columns is None else sample.columns[:, at]
                return Sample(rows, sample.values[:, at], columns)
        return self.read(rows)


class TopKColoring(Coloring):
    """A row has a value in a few columns, its experts or its features, and NaN in the others."""

    chance: float

    @abstractmethod
    def _visits(self, groups: Groups) -> np.ndarray:
        """(group, layer, column): how many rows have each."""

    @cached_property
    def _counted(self) -> Callable[..., np.ndarray]:
        return lru_cache(min(64, 4 * _TABLE_CELLS // self.width + 8))(self._count)

    def counts(self, filters: Mapping[str, Any], request: int | None) -> np.ndarray:
        """Exact (layer, column) counts over the rows that pass the filters."""
        codes, table = self._table
        if request is None and filters.keys() <= codes.keys():
            chosen = np.ones(len(table), bool)
            for name, value in filters.items():
                chosen &= codes[name] == self.passages.fields[name].values.index(value)
            return np.asarray(table.sum(0, where=chosen[:, None, None]))
        return self._counted(frozenset(filters.items()), request)

    def is_tabled(self, name: str) -> bool:
        return name in self._table[0]

    @cached_property
    def _table(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each filter's value for each combination that occurs, and their counts, from one pass."""
        groups, count = np.zeros(self.passages.size, np.int32), 1
        tabled: dict[str, np.ndarray] = {}
        for field in sorted(self.passages.fields.values(), key=lambda field: len(field.values)):
            # The last column is for rows without a value, whose code is -1.
            occurs = np.zeros((count, len(field.values) + 1), bool)
            for part in row_parts(len(groups)):
                occurs[groups[part], field.codes[part]] = True
            if occurs.sum() * len(self.layers) * len(self.columns) > _TABLE_CELLS:
                continue
            finer = occurs.cumsum().reshape(occurs.shape) - 1
            for part in row_parts(len(groups)):
                groups[part] = finer[groups[part], field.codes[part]]
            coarser, codes = np.nonzero(occurs)
            tabled = {name: own[coarser] for name, own in tabled.items()} | {field.name: codes}
            count = len(codes)
        return tabled, self._visits(Groups(groups, {"group": np.arange(count)}))

    def _count(self, filters: frozenset[tuple[str, Any]], request: int | None) -> np.ndarray:
        mask = self.passages.mask(dict(filters), request)
        sample = self.sample(mask)
        places = np.flatnonzero(mask[sample.rows])
        if len(places) < np.count_nonzero(mask):
            return np.asarray(self._visits(Groups(mask - np.int8(1), {}))[0])
        assert sample.columns is not None
        each = (ids[places].ravel() + 1 for ids in sample.columns)
        return np.array([np.bincount(ids, minlength=self.width + 1)[1:] for ids in each])


class ExpertColoring(TopKColoring):
    """Columns are experts, and a value is a mixing weight."""

    name, noun = "experts", "expert"

    def __init__(self, passages: Passages) -> None:
        layout = passages.snapshot.layout
        self._start(passages, layout.moe_layers, 6 * len(layout.moe_layers) * layout.top_k)
        self.columns = list(range(layout.experts))
        self.chance = layout.top_k / layout.experts
        self.has_weights = "expert_weights" in layout.sites

    def read(self, rows: np.ndarray, layers: slice = slice(None)) -> Sample:
        chosen = self.passages.snapshot.rows

        def site(name: str) -> np.ndarray:
            values = chosen[name].variable[rows, layers].to_numpy()
            return np.ascontiguousarray(values.swapaxes(0, 1))

        ids = site("expert_ids")
        weights = site("expert_weights") if self.has_weights else np.ones(ids.shape, np.float32)
        return Sample(rows, weights, ids)

    def _marks(
        self, sample: Sample, at: Any, layer: int, column: int
    ) -> tuple[np.ndarray, np.ndarray]:
        assert sample.columns is not None
        weights, used = sample.values[at], sample.columns[at] == column
        # NaN stands for "does not visit", so a weight that is NaN must not pass for that.
        known = np.where(np.isfinite(weights), weights, np.inf)
        weight = np.where(used.any(-1), known.sum(-1, where=used), np.nan)
        return weight, (strengths(weights) * used).sum(-1)

    def default_cell(self) -> tuple[int, int]:
        """The expert whose use differs most from passage to passage."""
        assert self.base.columns is not None
        _, passage, sizes = np.unique(
            self.passages.passage_of(self.base.rows), return_inverse=True, return_counts=True
        )
        spread = np.zeros((len(self.layers), len(self.columns)))
        for index, ids in enumerate(self.base.columns):
            cells = passage[:, None] * len(self.columns) + ids
            counts = np.bincount(cells.ravel(), minlength=len(sizes) * len(self.columns))
            shares = counts.reshape(len(sizes), -1) / sizes[:, None]
            mean = sizes @ shares / sizes.sum()
            # The second term settles a lone passage on an expert that takes half of it.
            spread[index] = sizes @ (shares - mean) ** 2 / sizes.sum() + 1e-3 * mean * (1 - mean)
        index, expert = divmod(int(spread.argmax()), len(self.columns))
        return self.layers[index], expert

    def _visits(self, groups: Groups) -> np.ndarray:
        return visits(self.passages.snapshot, groups)


def strengths(weights: np.ndarray) -> np.ndarray:
    """How strongly to colour each slot: 1 for a token's first choice, and never invisible."""
    weights = np.where(np.isfinite(weights), weights, 1)
    heaviest = weights.max(-1, keepdims=True)
    return np.asarray(0.15 + 0.85 * weights / np.where(heaviest, heaviest, 1))
