"""Putting a finished request's rows together, and proving that they are its own.

One rule settles preemption, rejected drafts and overshoot: the last write of a position wins,
and the request's final token ids decide which positions exist.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.analysis.features.fit import Fit
from lensvllm.errors import EngineError
from lensvllm.plan.half_floats import widened
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import heaviest_first
from lensvllm.plan.sites import CHOSEN_EXPERTS, SITES
from lensvllm.plan.tokens import candidate_positions, kept_positions
from lensvllm.spool.fields import SPAN
from lensvllm.spool.files import StepLog
from lensvllm.spool.index import SpoolIndex, joined
from lensvllm.store.request import Request

_PIECE_BYTES = 30 << 20
_WIDENED_BYTES = 8 << 20
"""For a piece that is widened, to be added up or sent to the engine."""

Values = dict[str, np.ndarray]
ReadOut = Callable[[Values, np.ndarray], Values]
"""From some rows' fields and next token ids to the sites that are read out of them."""


class BadRowsError(EngineError):
    """A request's rows are missing from the spool, or are not of its tokens."""


@dataclass(frozen=True)
class Located:
    positions: range
    stages: list[np.ndarray]
    """For each pipeline stage, where its part of each row lies."""
    token_ids: np.ndarray
    """The request's whole prompt and output."""
    pooled_rows: int = 0
    """If the spooled rows are sums that make one mean: of how many rows."""

    @property
    def next_ids(self) -> np.ndarray:
        return np.append(self.token_ids, -1)[self.positions.start + 1 : self.positions.stop + 1]

    @property
    def steps(self) -> np.ndarray:
        steps = self.stages[0]["step"]
        return steps[len(steps) - len(self.positions) :]


class Assembler:
    def __init__(
        self, layout: Layout, indexes: list[SpoolIndex], read_out: ReadOut | None = None
    ) -> None:
        """``indexes`` has the pipeline stages in order."""
        self._layout = layout
        self._indexes = indexes
        self._read_out = read_out
        self.fits = [Fit(one) for one in layout.features]
        fields = [field for index in indexes for field in index.fields]
        if read_out or layout.pooled:
            widest = max(layout.bytes_per_token, sum(4 * f.slots * f.width for f in fields))
            self._piece_rows = max(_WIDENED_BYTES // widest, 1)
        else:
            self._piece_rows = max(_PIECE_BYTES // sum(f.slots * f.row_bytes for f in fields), 1)
        self._shapes = {site: layout.shape(site) for site in layout.sites}
        self.batch_rows = 0 if read_out else self._piece_rows
        """How many rows are worth taking from several requests at once.

        None are read out together, so that their rounding does not depend on their neighbours.
        """

    def update(self, live: Container[str]) -> list[StepLog]:
        """Take in new steps, and return the first stage's account of them."""
        return next(iter([index.update(live) for index in self._indexes]))

    def trim(self, live: Container[str], compact: bool = False) -> None:
        for index in self._indexes:
            index.trim(live, compact)

    def locate(self, request_id: str, request: Request, spool_is_whole: bool = True) -> Located:
        """Raises ``BadRowsError`` unless every row to be kept is there and right."""
        lengths = len(request.prompt_ids), len(request.output_ids)
        kept = kept_positions(self._layout.tokens, *lengths)
        checked = range(candidate_positions(self._layout.tokens, lengths[0]).start, kept.stop)
        stages = [index.latest(request_id, checked) for index in self._indexes]

        def fail(problem: str) -> BadRowsError:
            return BadRowsError(
                f"Prompt {request.prompt_index} cannot be stored: {problem}. The engine skipped "
                "or changed rows, as a KV connector can. Build the LLM without one; otherwise "
                "report this with the output of lensvllm doctor."
            )

        for stage, rows in enumerate(stages):
            covered = rows["position"]
            if self._layout.pooled:
                stages[stage], covered = _last_pass(self._indexes[stage], rows, checked)
            if missing := len(checked) - len(covered):
                first = np.setdiff1d(np.array(checked), covered)[0]
                raise fail(f"{missing} of its rows were never recorded, from position {first}")
        token_ids = request.token_ids
        expected = token_ids[stages[0]["position"]]
        if len(wrong := (stages[0]["token_id"] != expected).nonzero()[0]):
            row = stages[0][wrong[0]]
            raise fail(
                f"position {row['position']} was computed for token {row['token_id']}, "
                f"not {expected[wrong[0]]}"
            )
        if not spool_is_whole:
            # Where the end of the spool may be missing, a rejected draft could pass for a row.
            steps = np.array([rows["step"] for rows in stages])
            if (np.diff(steps) < 0).any() or (steps != steps[0]).any():
                raise fail("its last steps were never recorded")
        stored = self._layout.positions(*lengths)
        if kept.start > checked.start:
            stages = [rows[rows["position"] >= kept.start] for rows in stages]
        return Located(stored, stages, token_ids, len(kept) if self._layout.pooled else 0)

    def values(self, requests: Sequence[Located]) -> Iterator[Values]:
        """Their sites' values in the store's conventions, a bounded piece at a time.

        16-bit floats are not widened yet. A piece may be a view of the spool.
        """
        if self._layout.pooled:
            if means := [self._mean(located) for located in requests if located.pooled_rows]:
                yield {site: np.concatenate([one[site] for one in means]) for site in self._shapes}
        elif self._read_out:
            for located in requests:
                yield from self._pieces(located.stages, located.next_ids)
        else:
            by_stage = zip(*(located.stages for located in requests), strict=True)
            yield from self._pieces(list(map(joined, by_stage)))

    def _mean(self, located: Located) -> Values:
        sums: dict[str, Any] = dict.fromkeys(self._layout.sites, 0)
        for piece in self._pieces(located.stages, located.next_ids):
            sums = {site: sums[site] + widened(piece[site]).sum(0, np.float64) for site in sums}
        return {site: total[None] / located.pooled_rows for site, total in sums.items()}

    def _pieces(self, stages: list[np.ndarray], next_ids: Any = None) -> Iterator[Values]:
        """``next_ids`` are needed to read rows out."""
        piece = self._piece_rows
        for start in range(0, len(stages[0]), piece):
            parts: dict[str, list[np.ndarray]] = {}
            for index, rows in zip(self._indexes, stages, strict=True):
                for name, part in index.gather(rows[start : start + piece]).items():
                    parts.setdefault(name, []).append(part)
            values = {name: _all_layers(some) for name, some in parts.items()}
            self._normalize(values)
            for fit in self.fits:
                fit.add(values, stages[0]["position"][start : start + piece])
            if self._read_out:
                values = {name: widened(one) for name, one in values.items()}
                values |= self._read_out(values, next_ids[start : start + piece])
            yield {site: values[site].reshape(-1, *shape) for site, shape in self._shapes.items()}

    def _normalize(self, values: dict[str, np.ndarray]) -> None:
        if (ids := values.get("expert_ids")) is not None:
            if ids.min() < 0 or ids.max() >= self._layout.experts:
                raise EngineError(
                    f"A router chose an expert outside 0 to {self._layout.experts - 1}, as it "
                    "can once activations overflow. Try dtype='bfloat16' or 'float32'."
                )
            by_slot = [
                n for n, site in SITES.items() if site.top_k == CHOSEN_EXPERTS and n in values
            ]
            ordered = heaviest_first(*(widened(values[name]) for name in by_slot))
            values.update(zip(by_slot, ordered, strict=True))


def _all_layers(stages: list[np.ndarray]) -> np.ndarray:
    """Stages may have spooled a site in different types."""
    if len({values.dtype for values in stages}) > 1:
        stages = list(map(widened, stages))
    return stages[0] if len(stages) == 1 else np.concatenate(stages, 1)


def _last_pass(index: SpoolIndex, rows: np.ndarray, wanted: range) -> tuple[np.ndarray, np.ndarray]:
    """The sums that lead back from the last position, each to the one before, and what they cover.

    A pass before a preemption may have left other sums between them.
    """
    spans = index.gather(rows, SPAN)[SPAN.name].ravel().tolist()
    places = {position: place for place, position in enumerate(rows["position"].tolist())}
    chain, position = [], wanted.stop - 1
    while position >= wanted.start and position in places:
        chain.append(places[position])
        position -= spans[places[position]]
    return rows[chain[::-1]], np.arange(position + 1, wanted.stop)
