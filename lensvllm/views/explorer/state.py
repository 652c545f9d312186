"""What the explorer is looking at, and everything that follows from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lensvllm.analysis.arguments import row_at
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.explorer.colorings import Coloring, ExpertColoring, Sample
from lensvllm.views.explorer.options import Focus
from lensvllm.views.explorer.passages import Passages
from lensvllm.views.explorer.value_colorings import NORM, Colorings, VectorColoring

PAGE_ROWS = 480
PAGE_PASSAGES = 6
MOST_COMPARED = 7


@dataclass(frozen=True, eq=False)
class State:
    """A valid focus on a trace. Every property is worked out on first use."""

    passages: Passages
    colorings: Colorings
    focus: Focus
    cells: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Where each view was left."""
    history: tuple[Focus, ...] = ()

    @property
    def shown(self) -> Focus:
        """The focus, with the token and the page that were left to the explorer."""
        token = None if self.row is None else self.passages.address(self.row)
        return replace(self.focus, token=token, page=self.page)

    @property
    def snapshot(self) -> Snapshot:
        return self.passages.snapshot

    @property
    def coloring(self) -> Coloring:
        return self.colorings[str(self.focus.view)].with_column(self.cell[1])

    @property
    def cell(self) -> tuple[int, int]:
        assert self.focus.layer is not None
        assert self.focus.column is not None
        return self.focus.layer, self.focus.column

    @property
    def is_in_rms(self) -> bool:
        """Whether the cell's values are multiples of each token's RMS."""
        return isinstance(self.coloring, VectorColoring) and self.cell[1] != NORM

    def layer_among(self, layers: Sequence[int]) -> int:
        """The one nearest to the chosen layer, or the last if the coloring has none."""
        if not self.coloring.has_layers:
            return layers[-1]
        return min(layers, key=lambda layer: abs(layer - self.cell[0]))

    @property
    def experts(self) -> ExpertColoring | None:
        return self.colorings.first(ExpertColoring)

    @property
    def activations(self) -> VectorColoring | None:
        own = self.coloring
        return own if isinstance(own, VectorColoring) else self.colorings.first(VectorColoring)

    @property
    def comparable(self) -> list[str]:
        """What the experts can be coloured by."""
        fields = self.passages.fields.values() if self.experts else ()
        return [field.name for field in fields if 2 <= len(field.values) <= MOST_COMPARED]

    @cached_property
    def mask(self) -> np.ndarray:
        return self.passages.mask(self.focus.filters, self.focus.request)

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self.mask))

    @cached_property
    def sample(self) -> Sample:
        return self.coloring.sample(self.mask)

    @cached_property
    def rows(self) -> np.ndarray:
        """The sampled rows that pass the filters: all of them, in a small trace."""
        return self.sample.rows[self.mask[self.sample.rows]]

    @cached_property
    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """The value and colour strength of each of ``rows``."""
        return self.coloring.marks(self.rows, *self.cell, among=self.rows)

    @cached_property
    def found(self) -> np.ndarray:
        """For each row, whether it lies under a match of the search."""
        return self.passages.search(self.focus.search)[1]

    @cached_property
    def matches(self) -> np.ndarray:
        """The first row of each match, in any request, that passes the filters."""
        starts, stops = self.passages.search(self.focus.search)[0].T
        if not len(starts):
            return starts
        passing = np.flatnonzero(self.found & self.passages.mask(self.focus.filters))
        firsts = np.append(passing, self.passages.size)[passing.searchsorted(starts)]
        return np.unique(firsts[firsts < stops])

    def neighbour(self, steps: int) -> int | None:
        """The request so far ahead or behind, or as far as there are any that pass the filters."""
        passages, own = self.passages, -1 if self.focus.request is None else self.focus.request
        others = np.unique(passages.owners[passages.numbers_in(passages.mask(self.focus.filters))])
        others = others[others > own] if steps > 0 else others[others < own][::-1]
        return int(others[: abs(steps)][-1]) if len(others) and steps else None

    @cached_property
    def pages(self) -> list[list[int]]:
        """Passages: one request's in order, or else those where the cell is strongest first."""
        if self.focus.request is not None:
            order = self.passages.numbers_in(self.mask)
        else:
            numbers, which, sizes = np.unique(
                self.passages.passage_of(self.rows), return_inverse=True, return_counts=True
            )
            # Without the added tokens, the shortest passages would win by luck.
            order = numbers[
                np.argsort(-np.bincount(which, self.marks[1]) / (sizes + 8), kind="stable")
            ]
            if self.focus.token is not None and self.mask[self.row]:
                # A token may lie outside the sample. Its passage then comes first.
                own = self.passages.passage_of(self.row)
                order = order if own in order else np.append(own, order)
        pages: list[list[int]] = [[]]
        room = PAGE_ROWS
        for passage, length in zip(
            order.tolist(), np.diff(self.passages.bounds)[order], strict=True
        ):
            if length > room or len(pages[-1]) == PAGE_PASSAGES:
                pages.append([])
                room = PAGE_ROWS
            pages[-1].append(passage)
            room -= length
        return pages

    @property
    def page(self) -> int:
        return min(self.focus.page, len(self.pages) - 1)

    @cached_property
    def row(self) -> int | None:
        """The token that was clicked, or else the strongest one of the first passage shown."""
        if self.focus.token is not None:
            return row_at(self.snapshot, *self.focus.token)
        if not self.size:
            return None
        rows = self.passages.rows_of(self.pages[self.page][:1])
        rows = rows[self.mask[rows]]
        values = np.nan_to_num(self.coloring.marks(rows, *self.cell)[0], nan=-np.inf)
        # A request's first token is unlike every other, and a poor first example.
        return int(rows[np.where(self.passages.positions[rows] == 0, -np.inf, values).argmax()])
