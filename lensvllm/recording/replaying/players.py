"""What runs a replay's requests, and the player that does so on a vLLM engine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from lensvllm.engine.client import Client
from lensvllm.engine.prompts import read_prompts, require_generation
from lensvllm.errors import EngineError
from lensvllm.recording.capture import open_session
from lensvllm.recording.replaying.script import Line, Script
from lensvllm.store import schema
from lensvllm.store.header import Header
from lensvllm.store.request import Request
from lensvllm.store.snapshot import Snapshot

ROUND_BYTES = 1 << 30
"""How much an engine records at a time, of which the wanted rows are then copied."""

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Played:
    line: Line
    pieces: Iterator[Values]
    """The sites at the line's positions, some rows at a time."""
    steps: np.ndarray
    tables: Values = field(default_factory=dict)
    """Further lines of the tables of steps and workers."""


class Player(Protocol):
    header: Header
    """Of plain sites, with a row for every token."""

    def play(self) -> Iterator[Played]: ...


class EnginePlayer:
    """Reads each request's prompt and output as one long prompt.

    Workers choose rows by the prompt's length, so they record all, into a temporary store.
    """

    def __init__(self, llm: Any, script: Script) -> None:
        self._client, self._script = Client(llm), script
        require_generation(self._client)
        self._first_step = 0
        self.header = Header.read(self._record([]).stored)
        model = self._client.config.model_config
        limits = model.get_vocab_size(), self.header.vocabulary, model.max_model_len - 1
        script.require_fit(self._client.model, *limits)

    def play(self) -> Iterator[Played]:
        most, rows = ROUND_BYTES // self.header.layout.bytes_per_token, 0
        lines: list[Line] = []
        for line in self._script.lines():
            if lines and (rows + line.fed > most or len(lines) == 4096):
                yield from self._round(lines)
                lines, rows = [], 0
            lines.append(line)
            rows += line.fed
        yield from self._round(lines)

    def _round(self, lines: list[Line]) -> Iterator[Played]:
        recorded = self._record(lines)
        if len(recorded.requests) != len(lines):
            raise EngineError(
                f"vLLM finished only {len(recorded.requests):,} of {len(lines):,} requests of the "
                "replay. Its log says why."
            )
        tables = {
            f"{group}/{name}": table[name].to_numpy()
            for group, table, names in (
                ("steps", recorded.steps.reset_index(), schema.STEP_COLUMNS),
                ("workers", recorded.workers, schema.WORKER_COLUMNS),
            )
            for name in names
        }
        tables |= {p: tables[p] + self._first_step for p in ("steps/step", "workers/step")}
        steps = recorded.rows["step"].to_numpy() + self._first_step
        self._first_step += int(recorded.steps.index.to_numpy().max(initial=-1)) + 1
        for number, line in enumerate(lines):
            rows = recorded.row_span(number).start + line.positions
            yield Played(line, _pieces(recorded, rows), steps[rows], {} if number else tables)

    def _record(self, lines: list[Line]) -> Snapshot:
        def with_its_own_next_token(request: Request) -> Request:
            line = lines[request.prompt_index]
            return replace(request, output_ids=line.request.token_ids[line.fed : line.fed + 1])

        with open_session(self._client, None, self._script.wishes, (), "w-", False) as session:
            session.watch.revise = with_its_own_next_token
            read_prompts(self._client, [line.request.token_ids[: line.fed] for line in lines])
        return session.source.snapshot()


def _pieces(recorded: Snapshot, rows: np.ndarray) -> Iterator[Values]:
    step = schema.rows_within(schema.SHARD_BYTES, recorded.layout.bytes_per_token)
    for start in range(0, len(rows), step):
        some = rows[start : start + step]
        yield {site: recorded.rows[site].variable[some].values for site in recorded.layout.sites}
