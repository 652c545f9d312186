"""Putting a finished request's rows together, and proving that they are its own.

One rule settles preemption, rejected drafts and overshoot: the last write of a position wins,
and the request's final token ids decide which positions exist.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from lensvllm.errors import EngineError
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import heaviest_first
from lensvllm.plan.tokens import candidate_positions, kept_positions
from lensvllm.recording.index import SpoolIndex
from lensvllm.staging.spool import Entry
from lensvllm.store.request import Request

_PIECE_BYTES = 8 << 20


class BadRowsError(EngineError):
    """A request's rows are missing from the spool, or are not of its tokens."""


@dataclass(frozen=True)
class Located:
    positions: range
    stages: list[np.ndarray]
    """For each pipeline stage, where its part of each row lies."""

    @property
    def steps(self) -> np.ndarray:
        return self.stages[0]["step"]


class Assembler:
    def __init__(self, layout: Layout, indexes: list[SpoolIndex], stream_scale: float = 1) -> None:
        """``indexes`` has the pipeline stages in order."""
        self._layout = layout
        self._indexes = indexes
        self._stream_scale = np.float32(stream_scale)

    def update(self, live: Container[str]) -> list[Entry]:
        """Take in new steps, and return the first stage's account of them."""
        return next(iter([index.update(live) for index in self._indexes]))

    def trim(self, live: Container[str]) -> None:
        for index in self._indexes:
            index.trim(live)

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

        for rows in stages:
            if missing := len(checked) - len(rows):
                first = np.setdiff1d(np.array(checked), rows["position"])[0]
                raise fail(f"{missing} of its rows were never recorded, from position {first}")
        expected = request.token_ids[checked.start : checked.stop]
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
        return Located(kept, [rows[len(rows) - len(kept) :] for rows in stages])

    def values(self, located: Located) -> Iterator[dict[str, np.ndarray]]:
        """The sites' values in the store's conventions, a bounded piece at a time."""
        piece = max(_PIECE_BYTES // self._layout.bytes_per_token, 1)
        for start in range(0, len(located.positions), piece):
            parts: dict[str, list[np.ndarray]] = {}
            for index, rows in zip(self._indexes, located.stages, strict=True):
                for name, part in index.gather(rows[start : start + piece]).items():
                    parts.setdefault(name, []).append(part)
            values = {n: p[0] if len(p) == 1 else np.concatenate(p, 1) for n, p in parts.items()}
            self._normalize(values)
            yield {
                site: values[site].reshape(-1, *self._layout.shape(site))
                for site in self._layout.sites
            }

    def _normalize(self, values: dict[str, np.ndarray]) -> None:
        if "resid_post" in values and self._stream_scale != 1:
            values["resid_post"] *= self._stream_scale
        if (ids := values.get("expert_ids")) is not None:
            if ids.min() < 0 or ids.max() >= self._layout.experts:
                raise EngineError(
                    f"A router chose an expert outside 0 to {self._layout.experts - 1}, as it "
                    "can once activations overflow. Try dtype='bfloat16' or 'float32'."
                )
            chosen = heaviest_first(ids, values["expert_weights"])
            values["expert_ids"], values["expert_weights"] = chosen
