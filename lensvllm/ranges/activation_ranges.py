"""``activation_ranges``: what every linear layer's input reaches, reduced in the workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.provenance import model_provenance, run_provenance
from lensvllm.engine.client.ranges import WorkerRanges, check_engine, watch_requests
from lensvllm.engine.discovery.facts import ModelFacts
from lensvllm.errors import EngineError, LensError, UsageError, WrongTypeError, warn
from lensvllm.interventions.plan import Interventions, as_list
from lensvllm.plan.layers import Layers, resolve_layers
from lensvllm.plan.tokens import kept_positions
from lensvllm.ranges.result import Ranges
from lensvllm.recording.block import Run
from lensvllm.recording.intervene import open_run
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.range_files import read_ranges
from lensvllm.store.ranges import RangeTable
from lensvllm.store.request import Request

_TOKENS = ("prompt", "generated", "all")


@contextmanager
def activation_ranges(
    llm: Any,
    *,
    tokens: str = "prompt",
    layers: Layers = None,
    experts: bool = True,
    interventions: Interventions = (),
) -> Iterator[Ranges]:
    """Collect the range of each input channel of every linear layer, over the block's requests.

    Args:
        llm: An ordinary ``vllm.LLM`` with no unfinished requests.
        tokens: Which rows to count: ``"prompt"``, ``"generated"`` or ``"all"``. The last two
            refuse speculative decoding, async scheduling and stop strings.
        layers: An int, a slice or a sequence. Default: all, and what lies outside them (the head).
        experts: Also collect each expert's ranges, over the rows routed to it.
        interventions: Changes to make, in this order. The ranges are those after them.

    >>> with activation_ranges(llm) as ranges:         # doctest: +SKIP
    ...     llm.generate(calibration_prompts, SamplingParams(max_tokens=1))
    >>> ranges.absmax("model.layers.3.mlp.down_proj")  # doctest: +SKIP
    """
    client, given = Client(llm), as_list(interventions)
    if not isinstance(tokens, str) or tokens not in _TOKENS:
        raise UsageError(
            f"tokens={tokens!r} is not a selection of rows for ranges. Choose one of "
            f"{', '.join(map(repr, _TOKENS))}."
        )
    if not isinstance(experts, bool):
        raise WrongTypeError(f"experts={experts!r} must be True or False.")
    check_engine(client.config, tokens)
    facts = discover(client)
    numbers = list(resolve_layers(layers, facts.layer_count, facts.model, "layers"))
    routers = [[n, facts.problem("expert_ids", (n,))] for n in numbers if n in facts.rules]
    options = {"layers": None if layers is None else numbers, "routers": routers * experts}
    with open_run(client, facts, given, tokens=tokens, ranges=options) as run, ExitStack() as undo:
        collector = _Collector(run, tokens, undo)
        _warn(collector.note_missing(facts, experts))
        try:
            yield Ranges(collector.table)
        except BaseException:
            # An interrupted calibration is still worth having.
            with suppress(LensError):
                collector.close()
            raise
        collector.close()
    _warn(_notes(collector.table()))


def open_ranges(store: StoreLike) -> Ranges:
    """Read what ``ranges.save`` wrote, from a path or fsspec URL. It needs no vLLM or torch.

    >>> open_ranges("ranges.zarr").table  # doctest: +SKIP
    """
    table = read_ranges(Location.parse(store))
    return Ranges(lambda: table)


class _Collector:
    """Fetches the workers' ranges when they are read, and holds them against the requests."""

    def __init__(self, run: Run, tokens: str, undo: ExitStack) -> None:
        self._run: Run | None = run
        self._workers: WorkerRanges | None = WorkerRanges(run.client)
        self._tokens = tokens
        self._submitted = self._finished = self._finished_rows = 0
        self._table: RangeTable | None = None
        self._failure: LensError | None = None
        self._attributes = {
            **model_provenance(run.client),
            **run_provenance(run.client, run.facts),
            "tokens": tokens,
            "interventions": run.treatment.accounts(),
        }
        run.watch.revise = self._note_finished
        watch_requests(undo, run.client, tokens, self._note_submitted)

    def note_missing(self, facts: ModelFacts, with_experts: bool) -> list[str]:
        """Keep what has no ranges, and return a warning for each reason in the decoder layers."""
        assert self._workers is not None
        found = self._workers.missing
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
        if self._table is None and self._run is not None:
            self._table = self._fetch(self._run)
        if self._table is None:
            raise EngineError(f"These ranges were lost when their block failed: {self._failure}")
        return self._table

    def close(self) -> None:
        assert self._run is not None
        try:
            with deferred_interrupt():
                self._run.watch.abandon()
                self.table()
        except LensError as error:
            self._failure = type(error)(str(error))
            raise
        finally:
            # Ranges must not keep the engine alive.
            self._run = self._workers = None

    def _fetch(self, run: Run) -> RangeTable:
        assert self._workers is not None
        if run.watch.unfinished:
            raise UsageError(
                f"The ranges cannot be read while {run.watch.unfinished} requests are unfinished. "
                "Call llm.wait_for_completion() first."
            )
        if not run.failure:
            run.settle()
        if run.failure:
            raise run.failure
        rows, inputs = self._workers.fetch()
        surplus = rows - self._finished_rows
        if surplus < 0 or (surplus and self._submitted == self._finished):
            raise EngineError(
                f"The workers counted {rows:,} rows, and the requests have "
                f"{self._finished_rows:,}: the engine skipped or added some. Use tokens='prompt', "
                "and an LLM without a KV connector."
            )
        return RangeTable(inputs, self._attributes | {"rows": rows, "aborted_rows": surplus})

    def _note_submitted(self) -> None:
        self._submitted += 1
        self._table = None

    def _note_finished(self, request: Request) -> Request:
        lengths = len(request.prompt_ids), len(request.output_ids)
        self._finished += 1
        self._finished_rows += len(kept_positions(self._tokens, *lengths))
        return request


def _notes(table: RangeTable) -> list[str]:
    attributes = table.attributes
    if not attributes["rows"]:
        why = "Call llm.generate inside the block"
        why += ", with max_tokens of 2 or more" * (attributes["tokens"] == "generated")
        return [f"No row was counted, so every range is NaN. {why}."]
    if aborted := attributes["aborted_rows"]:
        return [
            f"{aborted:,} of the {attributes['rows']:,} rows counted are of requests that were "
            "aborted: a running maximum cannot take them back."
        ]
    return []


def _warn(notes: list[str]) -> None:
    for note in notes:
        warn(note)
