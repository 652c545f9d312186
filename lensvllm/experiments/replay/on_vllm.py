"""What runs a replay's requests, and the backend that does so on a vLLM engine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import read_prompts, require_generation
from lensvllm.errors import EngineError, UsageError
from lensvllm.experiments.replay.plan import Original, ReplayPlan
from lensvllm.plan.media import unexpanded
from lensvllm.recording.capture import record
from lensvllm.store import schema
from lensvllm.store.header import Header
from lensvllm.store.request import Request
from lensvllm.store.snapshot import Snapshot

ROUND_BYTES = 1 << 30
"""How much an engine records at a time, of which the wanted rows are then copied."""

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Replayed:
    original: Original
    pieces: Iterator[Values]
    """The sites at the original's positions, some rows at a time."""
    steps: np.ndarray
    tables: Values = field(default_factory=dict)
    """Further lines of the tables of steps and workers."""


class Backend(Protocol):
    header: Header
    """Of plain sites, with a row for every token."""

    def run(self) -> Iterator[Replayed]: ...


class VllmBackend:
    """Reads each request's prompt and output as one long prompt.

    Workers choose rows by the prompt's length, so they record all, into a temporary store.
    """

    def __init__(self, llm: Any, plan: ReplayPlan) -> None:
        self._client, self._plan = Client(llm), plan
        require_generation(self._client)
        self._first_step = 0
        self.header = Header.read(self._record([]).stored)
        model = self._client.config.model_config
        limits = model.get_vocab_size(), self.header.vocabulary, model.max_model_len - 1
        plan.require_fit(self._client.model, *limits)

    def run(self) -> Iterator[Replayed]:
        most, rows = ROUND_BYTES // self.header.layout.bytes_per_token, 0
        originals: list[Original] = []
        for original in self._plan.originals():
            if originals and (rows + original.fed > most or len(originals) == 4096):
                yield from self._round(originals)
                originals, rows = [], 0
            originals.append(original)
            rows += original.fed
        yield from self._round(originals)

    def _round(self, originals: list[Original]) -> Iterator[Replayed]:
        recorded = self._record(originals)
        if len(recorded.requests) != len(originals):
            raise EngineError(
                f"vLLM finished only {len(recorded.requests):,} of {len(originals):,} requests "
                "of the replay. Its log says why."
            )
        paths = [p for p in recorded.stored.columns if p.startswith(("steps/", "workers/"))]
        tables = {path: recorded.stored.load(path) for path in paths}
        tables |= {p: tables[p] + self._first_step for p in ("steps/step", "workers/step")}
        steps = recorded.rows["step"].to_numpy() + self._first_step
        self._first_step = int(tables["steps/step"].max(initial=self._first_step - 1)) + 1
        for number, original in enumerate(originals):
            rows = recorded.row_span(number).start + original.positions
            yield Replayed(original, _pieces(recorded, rows), steps[rows], {} if number else tables)

    def _record(self, originals: list[Original]) -> Snapshot:
        misfits: list[int] = []

        def with_its_own_next_token(request: Request) -> Request:
            original = originals[request.prompt_index]
            if not np.array_equal(request.prompt_ids, original.request.token_ids[: original.fed]):
                misfits.append(original.number)
            return replace(
                request, output_ids=original.request.token_ids[original.fed : original.fed + 1]
            )

        options, revise = self._plan.options, with_its_own_next_token
        with record(self._client, None, options, (), "w-", False, revise) as sink:
            read_prompts(self._client, list(map(self._prompt, originals)))
        if misfits:
            raise UsageError(
                f"{self._client.model} makes other tokens of the images of request {misfits[0]} "
                "than the trace has. Replay through a model with the same image processor."
            )
        return sink.source.snapshot()

    def _prompt(self, original: Original) -> Any:
        ids, media = original.request.token_ids[: original.fed], original.request.media
        if not media:
            return ids
        if not self._client.config.model_config.is_multimodal_model:
            raise UsageError(
                f"Request {original.number} has an image, and {self._client.model} reads none. "
                "Select the requests of plain text."
            )
        return {
            "prompt_token_ids": unexpanded(ids, media)[0].tolist(),
            "multi_modal_data": {
                "image": self._plan.images.pictures(original.number, original.request)
            },
            "mm_processor_kwargs": media[0].get("options", {}),
        }


def _pieces(recorded: Snapshot, rows: np.ndarray) -> Iterator[Values]:
    step = schema.rows_within(schema.SHARD_BYTES, recorded.layout.bytes_per_token)
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        yield {site: recorded.rows[site].variable[some].values for site in recorded.layout.sites}
