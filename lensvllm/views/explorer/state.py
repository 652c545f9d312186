"""What the explorer is looking at, and everything that follows from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from lensvllm.analysis.arguments import require_tokens
from lensvllm.errors import UsageError, WrongTypeError, did_you_mean
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import one_of, require_rows, require_site, whole_number
from lensvllm.views.explorer.colorings import ExpertLens, Lens, Sample
from lensvllm.views.explorer.options import Focus, PanelOptions
from lensvllm.views.explorer.passages import Corpus
from lensvllm.views.explorer.value_colorings import NORM, Lenses, ValueLens

PAGE_ROWS = 480
PAGE_PASSAGES = 6
MOST_COMPARED = 7


@dataclass(frozen=True, eq=False)
class Scene:
    """A valid focus on a trace. Every property is worked out on first use."""

    corpus: Corpus
    lenses: Lenses
    focus: Focus

    @classmethod
    def open(cls, snapshot: Snapshot, **changes: Any) -> Scene:
        require_rows(snapshot)
        require_tokens(snapshot, "The explorer")
        lenses = Lenses.of(snapshot)
        return cls(lenses.corpus, lenses, Focus()).moved(**changes)

    def moved(self, **changes: Any) -> Scene:
        """The scene after a click or a call. Raises if the trace has no such place."""
        changes = self._spelled_out(changes)
        focus = replace(self.focus, **changes)
        name = next(iter(self.lenses)) if focus.view is None else focus.view
        if not isinstance(name, str) or name not in self.lenses:
            raise UsageError(f"view={name!r} is not one of this trace's: {', '.join(self.lenses)}.")
        if "layer" in changes and "view" not in changes:
            name = self._lens_with(focus.layer, name)
        lens, layer, column = self.lenses[name], focus.layer, focus.column
        if name != self.focus.view:
            column = changes.get("column")
            had_layers = self.focus.view is not None and self.lens.has_layers
            layer = layer if "layer" in changes or (had_layers and layer in lens.layers) else None
        if layer is None or column is None:
            telling = lens.most_telling()
            layer = telling[0] if layer is None else layer
            column = telling[1] if column is None else column
        if whole_number(lens.noun, column) not in lens.columns:
            column = one_of(lens.noun, column, [c for c in lens.columns if c >= 0], "this view")
        if not isinstance(focus.filters, Mapping):
            raise WrongTypeError(
                f"filters={focus.filters!r} must be a dict, as {{'domain': 'code'}}."
            )
        self.corpus.check_filters(focus.filters)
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
            layer=one_of("layer", layer, lens.layers, f"the {name} view"),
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
    def lens(self) -> Lens:
        return self.lenses[str(self.focus.view)]

    @property
    def cell(self) -> tuple[int, int]:
        assert self.focus.layer is not None
        assert self.focus.column is not None
        return self.focus.layer, self.focus.column

    @property
    def is_in_rms(self) -> bool:
        """Whether the cell's values are multiples of each token's RMS."""
        return isinstance(self.lens, ValueLens) and self.cell[1] != NORM

    def layer_among(self, layers: Sequence[int]) -> int:
        """The one nearest to the chosen layer, or the last if the lens has none."""
        if not self.lens.has_layers:
            return layers[-1]
        return min(layers, key=lambda layer: abs(layer - self.cell[0]))

    @property
    def experts(self) -> ExpertLens | None:
        return next((lens for lens in self.lenses.values() if isinstance(lens, ExpertLens)), None)

    @property
    def activations(self) -> ValueLens | None:
        lenses = (self.lens, *self.lenses.values())
        return next((lens for lens in lenses if isinstance(lens, ValueLens)), None)

    @property
    def comparable(self) -> list[str]:
        """What the experts can be coloured by."""
        fields = self.corpus.fields.values() if self.experts else ()
        return [field.name for field in fields if 2 <= len(field.values) <= MOST_COMPARED]

    @cached_property
    def mask(self) -> np.ndarray:
        return self.corpus.mask(self.focus.filters, self.focus.request)

    @cached_property
    def size(self) -> int:
        return int(self.mask.sum())

    @cached_property
    def sample(self) -> Sample:
        return self.lens.sample(self.mask)

    @cached_property
    def rows(self) -> np.ndarray:
        """The sampled rows that pass the filters: all of them, in a small trace."""
        return self.sample.rows[self.mask[self.sample.rows]]

    @cached_property
    def marks(self) -> tuple[np.ndarray, np.ndarray]:
        """The value and colour strength of each of ``rows``."""
        return self.lens.marks(self.rows, *self.cell)

    @cached_property
    def pages(self) -> list[list[int]]:
        """Passages: one request's in order, or else those where the cell is strongest first."""
        if self.focus.request is not None:
            order = self.corpus.passages(self.mask)
        else:
            passages, which, sizes = np.unique(
                self.corpus.passage_of(self.rows), return_inverse=True, return_counts=True
            )
            # Without the added tokens, the shortest passages would win by luck.
            order = passages[
                np.argsort(-np.bincount(which, self.marks[1]) / (sizes + 8), kind="stable")
            ]
        pages: list[list[int]] = [[]]
        room = PAGE_ROWS
        for passage, length in zip(order.tolist(), np.diff(self.corpus.bounds)[order], strict=True):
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
            return self.corpus.find(*self.focus.token)
        if not self.size:
            return None
        rows = self.corpus.rows_of(self.pages[self.page][:1])
        rows = rows[self.mask[rows]]
        values = np.nan_to_num(self.lens.marks(rows, *self.cell)[0], nan=-np.inf)
        # A request's first token is unlike every other, and a poor first example.
        return int(rows[np.where(self.corpus.positions[rows] == 0, -np.inf, values).argmax()])

    def _spelled_out(self, changes: dict[str, Any]) -> dict[str, Any]:
        changes = dict(changes)
        if "expert" in changes:
            changes |= {"view": ExpertLens.name, "column": changes.pop("expert")}
        if "channel" in changes:
            lens = self.activations if self.focus.view else None
            others = [name for name, one in self.lenses.items() if isinstance(one, ValueLens)]
            name = lens.name if lens else next(iter(others), "resid_post")
            changes = {"view": name, "column": changes.pop("channel")} | changes
        known = [option.name for option in fields(PanelOptions)]
        for name in changes.keys() - set(known):
            hint = did_you_mean(name, known)
            if name in self.corpus.fields:
                hint = f" Did you mean filters={{{name!r}: {changes[name]!r}}}?"
            raise UsageError(
                f"The explorer has no option {name!r}.{hint} It takes {', '.join(known)}."
            )
        return changes

    def _lens_with(self, layer: Any, name: str) -> str:
        """The named lens, unless only others have this layer."""
        lenses = (self.lenses[name], *self.lenses.values())
        number = None if layer is None else whole_number("layer", layer)
        return next((one.name for one in lenses if one.has_layers and number in one.layers), name)

    def _head(self, head: Any) -> int:
        snapshot = self.corpus.snapshot
        require_site(snapshot, ("q", "k"), "head=")
        return one_of("head", head, range(snapshot.layout.sizes["head"]), "this model")

    def _by(self, by: Any) -> str:
        if not isinstance(by, str) or by not in self.comparable:
            raise UsageError(
                f"by={by!r} must be a label with 2 to {MOST_COMPARED} values, in a trace with "
                f"routing. This trace has {', '.join(self.comparable) or 'none'}."
            )
        return by

    def _request(self, request: Any) -> int:
        return one_of("request", request, self.corpus.requests.tolist())

    def _token(self, token: Any) -> tuple[int, int]:
        if not isinstance(token, Sequence) or len(token) != 2:
            raise WrongTypeError(f"token={token!r} must be a request and a position, as in (0, 5).")
        request = self._request(token[0])
        held = self.corpus.positions[self.corpus.snapshot.row_span(request)].tolist()
        return request, one_of("position", token[1], held, f"request {request}")
