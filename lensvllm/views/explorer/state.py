"""What the explorer is looking at, and everything that follows from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lensvllm.analysis.activations import attention as patterns
from lensvllm.analysis.arguments import row_at
from lensvllm.errors import UsageError
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.explorer.beside import Beside
from lensvllm.views.explorer.colorings import Coloring, ExpertColoring, Sample, TopKColoring
from lensvllm.views.explorer.feature_coloring import FeatureColoring
from lensvllm.views.explorer.options import Focus
from lensvllm.views.explorer.passages import Passages
from lensvllm.views.explorer.value_colorings import NORM, Colorings, VectorColoring
from lensvllm.views.markup import shorten, visible
from lensvllm.views.theme import HUES, MOST_COLOURS

PAGE_ROWS = 480
PAGE_PASSAGES = 6


@dataclass(frozen=True, eq=False)
class State:
    """A valid focus on a trace. Every property is worked out on first use."""

    passages: Passages
    colorings: Colorings
    focus: Focus
    cells: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Where each view was left."""
    history: tuple[Focus, ...] = ()
    beside: Beside | None = None
    leader: State | None = None
    """For the state of the trace beside: the one that it follows, and whose scale it has."""

    @property
    def shown(self) -> Focus:
        """The focus, with the token and the page that were left to the explorer."""
        token = None if self.row is None else self.passages.address(self.row)
        return replace(self.focus, token=token, page=self.page, head=self.head)

    @cached_property
    def follower(self) -> State | None:
        """The same view of the trace beside, with those filters that it has."""
        if self.beside is None:
            return None
        focus, passages = self.focus, self.beside.colorings.passages
        offered = {(name, value) for name, f in passages.fields.items() for value in f.values}
        focus = replace(
            focus,
            filters={name: v for name, v in focus.filters.items() if (name, v) in offered},
            request=None if focus.request is None else self.beside.requests.get(focus.request),
            by=focus.by if focus.by in passages.fields else None,
            head=self.head,
        )
        return State(passages, self.beside.colorings, focus, leader=self)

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
    def features(self) -> FeatureColoring | None:
        own = self.colorings.get(str(self.focus.view))
        return own if isinstance(own, FeatureColoring) else self.colorings.first(FeatureColoring)

    @property
    def activations(self) -> VectorColoring | None:
        own = self.coloring
        return own if isinstance(own, VectorColoring) else self.colorings.first(VectorColoring)

    @property
    def comparable(self) -> list[str]:
        """What experts and features can be compared by."""
        fields = self.passages.fields.values() if self.experts or self.features else ()
        return [field.name for field in fields if 2 <= len(field.values) <= MOST_COLOURS]

    @property
    def hues(self) -> dict[object, str]:
        """For each value of ``by``. The two sides give a value the same one."""
        if (by := self.focus.by) is None:
            return {}
        return dict(zip((self.leader or self).passages.fields[by].values, HUES, strict=False))

    def shares_by_value(self, coloring: TopKColoring) -> list[tuple[str, str, np.ndarray]]:
        """For each value of ``by`` that has rows: its name, its hue and its (layer, column)."""
        if (by := self.focus.by) is None:
            return []
        field, request, found = self.passages.fields[by], self.focus.request, []
        hues = self.hues
        for value in (one for one in hues if one in field.values):
            filters = {by: value, **self.focus.filters}
            size = int(np.count_nonzero(self.passages.mask(filters, request)))
            if size and filters[by] == value:
                name = shorten(visible(field.word(value)), 40)
                found.append((name, hues[value], coloring.counts(filters, request) / size))
        return found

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
        return self.marks_of(self.rows)

    def marks_of(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's value in the cell, and how strongly to colour it, from -1 to 1."""
        (values, own), scale = self.coloring.marks(rows, *self.cell), self.leader or self
        strengths = scale.coloring.strengths_of(values, *self.cell, scale.rows)
        return values, np.asarray(own if strengths is None else strengths)

    @cached_property
    def strongest(self) -> np.ndarray:
        """The whole trace's strongest rows, if they are known, that pass the filters."""
        rows = self.coloring.strongest_rows(self.cell[1])
        return np.asarray(rows[self.mask[rows]])

    @cached_property
    def attention(self) -> np.ndarray | UsageError:
        """(head, key): the token's weights in the nearest layer; or why there are none."""
        assert self.row is not None
        request, position = self.passages.address(self.row)
        layer = self.layer_among(patterns.attention_layers(self.snapshot))
        try:
            at = slice(position, position + 1)
            return np.asarray(patterns.attention(self.snapshot, request, layer, None, at)[:, 0])
        except UsageError as error:
            return error

    @cached_property
    def head(self) -> int | None:
        has_patterns = set(patterns.NEEDED) <= set(self.snapshot.layout.sites)
        if self.focus.head is not None or not has_patterns or self.row is None:
            return self.focus.head
        if isinstance(weights := self.attention, UsageError):
            return None
        # Many heads rest on the first token or on their own, which shows nothing.
        return int(np.nan_to_num(weights[:, 1:-1]).max(1, initial=0).argmax())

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
        others, own = self._requests, -1 if self.focus.request is None else self.focus.request
        others = others[others > own] if steps > 0 else others[others < own][::-1]
        return int(others[: abs(steps)][-1]) if len(others) and steps else None

    @cached_property
    def _requests(self) -> np.ndarray:
        passages = self.passages
        return np.unique(passages.owners[passages.numbers_in(passages.mask(self.focus.filters))])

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
            best = dict.fromkeys(self.passages.passage_of(self.strongest).tolist())
            order = np.append(np.array([*best], int), order[~np.isin(order, [*best])])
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
        if (leader := self.leader) and leader.beside:
            request, position = leader.shown.token or (-1, -1)
            partner = leader.beside.requests.get(request)
            return None if partner is None else row_at(self.snapshot, partner, position)
        if self.focus.token is not None:
            return row_at(self.snapshot, *self.focus.token)
        if not self.size:
            return None
        rows = self.passages.rows_of(self.pages[self.page][:1])
        rows = rows[self.mask[rows]]
        values = np.nan_to_num(self.coloring.marks(rows, *self.cell)[0], nan=-np.inf)
        # A request's first token is unlike every other, and a poor first example.
        return int(rows[np.where(self.passages.positions[rows] == 0, -np.inf, values).argmax()])
