"""Putting a finished request's rows together, and proving that they are its own.

One rule settles preemption, rejected drafts and overshoot: the last write of a position wins,
and the request's final token ids decide which positions exist.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.errors import EngineError
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import heaviest_first
from lensvllm.plan.sites import CHOSEN_EXPERTS, SITES
from lensvllm.plan.tokens import candidate_positions, kept_positions
from lensvllm.spool.fields import SPAN
from lensvllm.spool.files import StepLog
from lensvllm.spool.index import SpoolIndex
from lensvllm.store.request import Request

_PIECE_BYTES = 8 << 20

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
    next_ids: np.ndarray
    pooled_rows: int = 0
    """If the spooled rows are sums that make one mean: of how many rows."""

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
        spooled = sum(4 * f.slots * f.width for index in indexes for f in index.fields)
        self._row_bytes = max(layout.bytes_per_token, spooled)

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
        if len(wrong := np.flatnonzero(stages[0]["token_id"] != expected)):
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
        next_ids = np.append(token_ids, -1)[stored.start + 1 : stored.stop + 1]
        stages = [rows[rows["position"] >= kept.start] for rows in stages]
        return Located(stored, stages, next_ids, len(kept) if self._layout.pooled else 0)

    def values(self, located: Located) -> Iterator[Values]:
        """The sites' values in the store's conventions, a bounded piece at a time."""
        if not located.pooled_rows:
            yield from self._pieces(located)
            return
        sums: dict[str, Any] = dict.fromkeys(self._layout.sites, 0)
        for piece in self._pieces(located):
            sums = {site: sums[site] + piece[site].sum(0, np.float64) for site in sums}
        yield {site: total[None] / located.pooled_rows for site, total in sums.items()}

    def _pieces(self, located: Located) -> Iterator[Values]:
        piece = max(_PIECE_BYTES // self._row_bytes, 1)
        for start in range(0, len(located.stages[0]), piece):
            parts: dict[str, list[np.ndarray]] = {}
            for index, rows in zip(self._indexes, located.stages, strict=True):
                for name, part in index.gather(rows[start : start + piece]).items():
                    parts.setdefault(name, []).append(part)
            values = {n: p[0] if len(p) == 1 else np.concatenate(p, 1) for n, p in parts.items()}
            self._normalize(values)
            if self._read_out:
                values |= self._read_out(values, located.next_ids[start : start + piece])
            yield {
                site: values[site].reshape(-1, *self._layout.shape(site))
                for site in self._layout.sites
            }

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
            values.update(zip(by_slot, heaviest_first(*(values[n] for n in by_slot)), strict=True))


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
