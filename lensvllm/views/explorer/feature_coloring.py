"""An SAE's features as a coloring: one layer, with far more columns than a heatmap could show."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from lensvllm.analysis.features.rows import FeatureRows, used_slots
from lensvllm.analysis.rows.blockwise import each_block
from lensvllm.analysis.rows.groups import Groups
from lensvllm.plan.features import FeatureSet
from lensvllm.views.explorer.colorings import Sample, TopKColoring
from lensvllm.views.explorer.passages import Passages

_STRONGEST = 8


class FeatureColoring(TopKColoring):
    noun, chance = "feature", 0.0

    def __init__(self, passages: Passages, about: FeatureSet) -> None:
        self.features = FeatureRows(passages.snapshot, about)
        self.name, self.has_layers = f"{about.name} features", about.layer is not None
        self.columns = range(about.encoding.size)
        self._start(passages, (about.layer or 0,), 8 * about.slots)

    @property
    def identity(self) -> object:
        about = self.features.about
        return super().identity, about.digest, about.encoding, about.site

    def read(self, rows: np.ndarray, layers: slice = slice(None)) -> Sample:
        used = used_slots(ids := self.features.ids[rows].to_numpy())
        self.features.check(ids)
        values = self.features.values[rows].to_numpy()
        return Sample(rows, values[None, :, used].copy(), ids[None, :, used].copy())

    def _marks(self, sample: Sample, at: Any, layer: int, column: int) -> tuple[np.ndarray, None]:
        assert sample.columns is not None
        row, slot = np.nonzero((ids := sample.columns[at]) == column)
        values = np.full(len(ids), np.nan, np.float32)
        values[row] = sample.values[at][row, slot]
        return values, None

    def strengths_of(
        self, values: np.ndarray, layer: int, column: int, among: np.ndarray | None = None
    ) -> np.ndarray:
        """Against the feature's strongest value, and never invisible."""
        peak = self._strongest[1][column, 0] or np.nanmax(np.abs(values), initial=1e-30)
        return np.nan_to_num(np.sign(values) * (0.15 + 0.85 * (np.abs(values) / peak).clip(max=1)))

    def strongest_rows(self, column: int) -> np.ndarray:
        rows = self._strongest[0][column]
        return np.asarray(rows[rows >= 0])

    def default_cell(self) -> tuple[int, int]:
        return self.layers[0], int(self.spread.argmax())

    @cached_property
    def spread(self) -> np.ndarray:
        """For each feature, how much its density differs from passage to passage."""
        assert self.base.columns is not None
        _, passage, sizes = np.unique(
            self.passages.passage_of(self.base.rows), return_inverse=True, return_counts=True
        )
        row, slot = np.nonzero((ids := self.base.columns[0]) >= 0)
        cells, counts = np.unique(passage[row] * self.width + ids[row, slot], return_counts=True)
        own, feature = np.divmod(cells, self.width)
        mean = np.bincount(feature, counts, self.width) / sizes.sum()
        squares = np.bincount(feature, counts**2 / sizes[own], self.width) / sizes.sum()
        return np.asarray(squares - mean**2 + 1e-3 * mean * (1 - mean))

    @cached_property
    def typical_tokens(self) -> np.ndarray:
        """For each feature, the token that has most of it in the sample, or else its strongest."""
        assert self.base.columns is not None
        passages, ids, best = self.passages, self.base.columns[0], self._strongest[0][:, 0]
        tokens, kind, seen = np.unique(
            passages.token_ids[self.base.rows], return_inverse=True, return_counts=True
        )
        row, slot = np.nonzero((ids >= 0) & self.ordinary(self.base.rows)[:, None])
        keys = ids[row, slot].astype(np.int64) * len(tokens) + kind[row]
        pairs, which = np.unique(keys, return_inverse=True)
        feature, own = np.divmod(pairs, len(tokens))
        # Between the sum, which common tokens would win, and the mean, which lone ones would.
        scores = np.bincount(which, np.abs(self.base.values[0][row, slot])) / np.sqrt(seen[own])
        order = np.lexsort((-scores, feature))
        first = order[np.unique(feature[order], return_index=True)[1]]
        found = np.where(best < 0, -1, passages.token_ids[best])
        found[feature[first]] = tokens[own[first]]
        return found

    def _visits(self, groups: Groups) -> np.ndarray:
        return self.features.visits(groups)[:, None]

    @cached_property
    def _strongest(self) -> tuple[np.ndarray, np.ndarray]:
        """(feature, rank): rows and magnitudes from the whole trace, less its first tokens.

        Most features are too rare for a sample to hold their best rows.
        """
        rows = np.full((self.width, _STRONGEST), -1)
        sizes = np.zeros(rows.shape, np.float32)
        is_ordinary = self.ordinary(np.arange(self.passages.size))

        def candidates(at: np.ndarray, ids: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
            self.features.check(ids)
            ids, values = ids[:, (used := used_slots(ids))], np.abs(values[:, used])
            row, slot = np.nonzero((values > sizes[:, -1][ids]) & is_ordinary[at, None])
            return [at[row], ids[row, slot], values[row, slot]]

        inputs = np.arange(self.passages.size), self.features.ids, self.features.values
        for row, ids, values in each_block(candidates, *inputs):
            touched = np.unique(ids)
            row, values = np.append(rows[touched], row), np.append(sizes[touched], values)
            order = np.lexsort((-values, ids := np.append(touched.repeat(_STRONGEST), ids)))
            best = order[ids[order].searchsorted(touched)[:, None] + np.arange(_STRONGEST)]
            rows[touched], sizes[touched] = row[best], values[best]
        return rows, sizes
