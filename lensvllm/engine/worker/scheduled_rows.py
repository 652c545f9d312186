"""Which rows of a step are to be recorded or changed, read from the scheduler's output."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from lensvllm.engine.protocol import RequestPlan, mark_of, request_plan_of
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.plan.tokens import candidate_positions


@dataclass(frozen=True)
class Marked:
    """A request of this block."""

    prompt_length: int
    candidates: range
    """The positions that may be recorded."""
    targets: RequestPlan


class Schedule:
    def __init__(self, config: Any, mark: str, tokens: str | None) -> None:
        """With ``tokens=None`` no row is recorded."""
        self.requests: dict[str, Marked] = {}
        self.prompt_lengths: dict[str, int] = {}
        """Of every request that began while the block ran, since a step's cost counts them all."""
        self.starts: dict[str, int] = {}
        """Each scheduled request's first position. Drafts can make it too high past the prompt."""
        self.wanted: dict[str, range] = {}
        """The rows that may be recorded, counted from each request's first row of the step."""
        self.edited: list[str] = []
        """The requests of which a row may be changed."""
        self.is_present = False
        """Whether the step has any of the block's requests."""
        self._mark, self._tokens = mark, tokens
        speculation = config.speculative_config
        self._speculates = speculation is not None
        # The scheduler counts as accepted the drafts of every step that is still in flight.
        in_flight = config.parallel_config.pipeline_parallel_size + 1
        self._most_rejected = speculation.num_speculative_tokens * in_flight if speculation else 0
        self.host_knows_rows = not getattr(speculation, "enable_adaptive_verification", False)

    def read(self, scheduled: Any) -> None:
        self.wanted, self.edited, self.is_present = {}, [], False
        for request_id in scheduled.finished_req_ids:
            self.requests.pop(request_id, None)
            self.prompt_lengths.pop(request_id, None)
        cached = scheduled.scheduled_cached_reqs
        self.starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in scheduled.scheduled_new_reqs:
            self.starts[new.req_id] = new.num_computed_tokens
            length = self.prompt_lengths[new.req_id] = len(new.prompt_token_ids or ())
            if mark_of(params := new.sampling_params or new.pooling_params) == self._mark:
                positions = candidate_positions(self._tokens, length) if self._tokens else range(0)
                self.requests[new.req_id] = Marked(length, positions, request_plan_of(params))
        for request_id, count in scheduled.num_scheduled_tokens.items():
            if (request := self.requests.get(request_id)) is None:
                continue
            start, candidates = self.starts[request_id], request.candidates
            if rows := range(max(candidates.start - start, 0), min(candidates.stop - start, count)):
                self.wanted[request_id] = rows
            self.is_present = True
            if runs := request.targets.runs:
                least = min(start, request.prompt_length) if self._speculates else start
                if any(run[1] < start + count and run[2] > least for run in runs):
                    self.edited.append(request_id)

    def window(self, request_id: str, count: int) -> range:
        """The positions that a request's rows in the coming step can have."""
        start = self.starts[request_id]
        return range(max(start - self._most_rejected, 0), start + count)

    def rows_of(self, request_ids: Container[str], batch: Batch) -> list[tuple[int, str, int]]:
        """Each row of these requests: its place in the batch, its request and its position."""
        ids = batch.request_ids
        if self._speculates:
            # Only the device knows the positions after a draft, so this one copy waits for it.
            index = enumerate(batch.index().tolist())
            rows = ((row, ids[own], at) for row, (own, at, _) in index if own < len(ids))
            return [row for row in rows if row[1] in request_ids]
        return [
            (row, name, self.starts[name] + row - start)
            for name, (start, end) in zip(ids, pairwise(batch.host_bounds.tolist()), strict=True)
            if name in request_ids
            for row in range(start, end)
        ]

    def spans(self, batch: Batch) -> dict[str, range]:
        """Where in the batch each request's wanted rows lie. Needs ``host_knows_rows``."""
        bounds = pairwise(batch.host_bounds.tolist())
        return {
            request_id: range(start + rows.start, min(start + rows.stop, end))
            for request_id, (start, end) in zip(batch.request_ids, bounds, strict=True)
            if (rows := self.wanted.get(request_id))
        }

    def keep(self, batch: Batch) -> np.ndarray | None:
        """The wanted rows of the batch, unless all are."""
        if not self.host_knows_rows:
            return None if self.wanted else np.empty(0, np.int64)
        spans = self.spans(batch).values()
        if sum(map(len, spans)) == batch.rows:
            return None
        return np.array([row for span in spans for row in span], np.int64)

    def prompt_runs(self, batch: Batch) -> np.ndarray:
        """The wanted rows cut into runs, as lengths: one of a request's prompt rows, else of 1.

        A generated row may yet be rejected or overshoot, so it cannot be added to others.
        """
        if not self.host_knows_rows:
            return np.ones(batch.rows, np.int64)
        lengths = []
        for request_id, span in self.spans(batch).items():
            first = self.starts[request_id] + self.wanted[request_id].start
            in_prompt = min(max(self.requests[request_id].prompt_length - first, 0), len(span))
            lengths += [in_prompt] * bool(in_prompt) + [1] * (len(span) - in_prompt)
        return np.array(lengths, np.int64)
