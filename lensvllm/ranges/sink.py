"""The sink that fetches the workers' ranges when they are read, and checks their row counts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lensvllm.engine.client.provenance import model_provenance, run_provenance
from lensvllm.engine.client.ranges import WorkerRanges, check_request
from lensvllm.engine.client.request_ledger import Entry
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import EngineError, LensError, UsageError
from lensvllm.plan.tokens import kept_positions
from lensvllm.recording.block import Block, Sink
from lensvllm.store.range_table import RangeTable
from lensvllm.store.request import Request


class RangesSink(Sink):
    def __init__(self, tokens: str, layers: list[int] | None, routers: list[list[Any]]) -> None:
        """``routers`` has the layers whose experts are wanted, each with its router's problem."""
        self._tokens, self._wanted = tokens, {"layers": layers, "routers": routers}
        self._open: tuple[Block, WorkerRanges] | None = None
        self._finished = self._finished_rows = 0
        self._table: RangeTable | None = None
        self._failure = ""

    def worker_options(self) -> dict[str, Any]:
        return {"tokens": self._tokens, "ranges": self._wanted}

    def open(self, block: Block, files: ExitStack) -> None:
        self._open = block, WorkerRanges(partial(block.client.ask, mark=block.mark))
        self._attributes = {
            **model_provenance(block.facts),
            **run_provenance(block.facts),
            "tokens": self._tokens,
            "interventions": block.interventions.accounts(),
        }

    def admit(self, request: Request) -> None:
        check_request(request, self._tokens)
        self._table = None

    def receive(self, finished: list[Entry], waiting: list[Entry]) -> None:
        for entry in finished:
            lengths = len(entry.request.prompt_ids), len(entry.request.output_ids)
            self._finished += 1
            self._finished_rows += len(kept_positions(self._tokens, *lengths))

    @contextmanager
    def closing(self, error: BaseException | None) -> Iterator[None]:
        try:
            yield
            # An interrupted calibration is still worth having.
            self.table()
        except LensError as failure:
            self._failure = str(failure)
            if error is None:
                raise
        finally:
            # Ranges must not keep the engine alive.
            self._open = None

    def warnings(self) -> list[str]:
        attributes = self.table().attributes
        if not attributes["rows"]:
            why = "Call llm.generate inside the block"
            why += ", with max_tokens of 2 or more" * (attributes["tokens"] == "generated")
            return [f"No row was counted, so every range is NaN. {why}."]
        if aborted := attributes["aborted_rows"]:
            return [
                f"{aborted:,} of the {attributes['rows']:,} rows counted are of requests that were "
                "aborted: a maximum cannot be undone."
            ]
        return []

    def note_missing(self, facts: ModelFacts, with_experts: bool) -> list[str]:
        """Keep what has no ranges, and return a warning for each reason in the decoder layers."""
        assert self._open is not None
        found = self._open[1].missing
        missing = {name: why for name, (_, why) in found.items()}
        inside = [name for name, (layer, _) in found.items() if layer is not None]
        if with_experts and facts.is_moe and not facts.rules:
            missing["experts"] = str(facts.problem("expert_ids"))
            inside.append("experts")
        self._attributes["missing"] = missing
        notes = []
        for why in dict.fromkeys(missing[name] for name in inside):
            first, *others = (name for name in inside if missing[name] == why)
            more = f" and {len(others):,} more" * bool(others)
            notes.append(f"There will be no ranges for {first}{more}: {why}. See ranges.missing.")
        return notes

    def table(self) -> RangeTable:
        if self._table is None and self._open is not None:
            self._table = self._fetch(*self._open)
        if self._table is None:
            raise EngineError(f"These ranges were lost when their block failed: {self._failure}")
        return self._table

    def _fetch(self, block: Block, workers: WorkerRanges) -> RangeTable:
        if unfinished := len(block.ledger.running):
            raise UsageError(
                f"The ranges cannot be read while {unfinished} requests are unfinished. "
                "Call llm.wait_for_completion() first."
            )
        block.sync()
        block.raise_failure()
        rows, inputs = workers.fetch()
        surplus = rows - self._finished_rows
        if surplus < 0 or (surplus and block.ledger.submitted == self._finished):
            raise EngineError(
                f"The workers counted {rows:,} rows, and the requests have "
                f"{self._finished_rows:,}: the engine skipped or added some. Use tokens='prompt', "
                "and an LLM without a KV connector."
            )
        return RangeTable(inputs, self._attributes | {"rows": rows, "aborted_rows": surplus})
