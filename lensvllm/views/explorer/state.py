"""What the explorer is looking at, and everything that follows from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from lensvllm.analysis.arguments import number_among, require_tokens, row_at, whole_number
from lensvllm.errors import UsageError, WrongTypeError, did_you_mean
from lensvllm.plan.arguments import short
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_rows, require_site
from lensvllm.views.explorer.colorings import Coloring, ExpertColoring, Sample
from lensvllm.views.explorer.options import Focus, PanelOptions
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

    @classmethod
    def open(cls, snapshot: Snapshot, **changes: Any) -> State:
        require_rows(snapshot)
        require_tokens(snapshot, "The explorer")
        colorings = Colorings.of(snapshot)
        return cls(colorings.passages, colorings, Focus()).moved(**changes)

    def moved(self, **changes: Any) -> State:
        """The state after a click or a call. Raises if the trace has no such place."""
        changes = self._as_focus(changes)
        focus = replace(self.focus, **changes)
        name = next(iter(self.colorings)) if focus.view is None else focus.view
        if not isinstance(name, str) or name not in self.colorings:
            raise UsageError(
                f"view={short(name)} is not one of this trace's: {', '.join(self.colorings)}."
            )
        if "layer" in changes and "view" not in changes:
            name = self._view_with(focus.layer, name)
        coloring, layer, column = self.colorings[name], focus.layer, focus.column
        if name != self.focus.view:
            column = changes.get("column")
            had_layers = self.focus.view is not None and self.coloring.has_layers
            layer = (
                layer if "layer" in changes or (had_layers and layer in coloring.layers) else None
            )
        if layer is None or column is None:
            default = coloring.default_cell()
            layer = default[0] if layer is None else layer
            column = default[1] if column is None else column
        if whole_number(coloring.noun, column) not in coloring.columns:
            column = number_among(
                coloring.noun, column, [c for c in coloring.columns if c >= 0], "this view"
            )
        if not isinstance(focus.filters, Mapping):
            raise WrongTypeError(
                f"filters={short(focus.filters)} must be a dict, as {{'domain': 'code'}}."
            )
        self.passages.check_filters(focus.filters)
        token = focus.token
        if changes.keys() & {"filters", "request"} and "token" not in changes:
            token = None
        # A request is read in order, so another expert leaves its page as it is.
        reorders = {"filters", "request"} | (
            {"view", "layer", "column"} if focus.request is None else set()
        )
        page = 0 if changes.keys() & reorders and "page" not in changes else focus.page
        focus = Focus(
            view=name,
            layer=number_among("layer", layer, coloring.layers, f"the {name} view"),
            column=int(column),
            by=None if focus.by is None else self._by(focus.by),
            filters=dict(focus.filters),
            request=None if focus.request is None else self._request(focus.request),
            page=max(whole_number("page", page), 0),
            token=None if token is None else self._token(token),
            head=None if focus.head is None else self._head(focus.head),
        )
        return replace(self, focus=focus)

    @property
    def snapshot(self) -> Snapshot:
        return self.passages.snapshot

    @property
    def coloring(self) -> Coloring:
        return self.colorings[str(self.focus.view)]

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
        return self.coloring.marks(self.rows, *self.cell)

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

    def _as_focus(self, changes: dict[str, Any]) -> dict[str, Any]:
        changes = dict(changes)
        if "expert" in changes:
            changes |= {"view": ExpertColoring.name, "column": changes.pop("expert")}
        if "channel" in changes:
            vectors = self.activations if self.focus.view else self.colorings.first(VectorColoring)
            name = vectors.name if vectors else "resid_post"
            changes = {"view": name, "column": changes.pop("channel")} | changes
        known = [option.name for option in fields(PanelOptions)]
        for name in changes.keys() - set(known):
            hint = did_you_mean(name, known)
            if name in self.passages.fields:
                hint = f" Did you mean filters={{{short(name)}: {short(changes[name])}}}?"
            raise UsageError(
                f"The explorer has no option {short(name)}.{hint} It takes {', '.join(known)}."
            )
        return changes

    def _view_with(self, layer: Any, name: str) -> str:
        """The named coloring, unless only others have this layer."""
        colorings = (self.colorings[name], *self.colorings.values())
        number = None if layer is None else whole_number("layer", layer)
        return next(
            (one.name for one in colorings if one.has_layers and number in one.layers), name
        )

    def _head(self, head: Any) -> int:
        snapshot = self.snapshot
        require_site(snapshot, ("q", "k"), "head=")
        return number_among("head", head, range(snapshot.layout.sizes["head"]), "this model")

    def _by(self, by: Any) -> str:
        if not isinstance(by, str) or by not in self.comparable:
            raise UsageError(
                f"by={short(by)} must be a label with 2 to {MOST_COMPARED} values, in a trace with "
                f"routing. This trace has {', '.join(self.comparable) or 'none'}."
            )
        return by

    def _request(self, request: Any) -> int:
        return number_among("request", request, self.passages.requests.tolist())

    def _token(self, token: Any) -> tuple[int, int]:
        if not isinstance(token, list | tuple) or len(token) != 2:
            raise WrongTypeError(
                f"token={short(token)} must be a request and a position, as in (0, 5)."
            )
        request = self._request(token[0])
        held = self.passages.positions[self.snapshot.row_span(request)].tolist()
        return request, number_among("position", token[1], held, f"request {request}")
