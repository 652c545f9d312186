"""``collect``: record a whole corpus, and go on where an earlier run stopped."""

from __future__ import annotations

import math
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lensvllm.analysis.rows.labelling import check_new_names, layout_names
from lensvllm.corpus.prompt_columns import Column
from lensvllm.corpus.prompts import Corpus, Item
from lensvllm.disk import Scratch
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.feeder import Feeder, same_params
from lensvllm.engine.client.token_ids import single_token
from lensvllm.errors import UsageError, warn
from lensvllm.interventions.plan import Interventions
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.layers import Layers
from lensvllm.plan.token_texts import LogitTokens
from lensvllm.plan.tokens import check_tokens
from lensvllm.progress import count_bar
from lensvllm.recording.capture import record
from lensvllm.recording.options import CaptureOptions
from lensvllm.recording.planning import plan_recording
from lensvllm.recording.trace_sink import TraceSink
from lensvllm.store.corpus import Collected, begin_collecting
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.request import Request
from lensvllm.trace import Trace
from lensvllm.units import format_bytes

_FEED_SECONDS = 1.0
_REPORTED_AT_ONCE = 5
_REPORTED_AT_THE_END = 50
_FAIR_SAMPLE = 8


def collect(
    llm: Any,
    prompts: Iterable[Any],
    store: StoreLike | None,
    *,
    params: Any = None,
    labels: Any = None,
    column: Column = None,
    sites: str | Iterable[str] | None = None,
    layers: Layers = None,
    moe_layers: Layers | str = None,
    tokens: str = "all",
    mode: str = "a",
    interventions: Interventions = (),
    progress: bool = True,
    pool: str | None = None,
    project: Any = None,
    candidates: int = 5,
    logit_tokens: LogitTokens = None,
    layer: Layers = NOT_GIVEN,
    moe_layer: Layers | str = NOT_GIVEN,
    order: str = "submitted",
    lora_request: Any = None,
    features: Mapping[str, Any] | None = None,
) -> Trace:
    """Record a corpus of any size, and return its ``Trace``. Called again, it resumes.

    A request's ``prompt_index`` is its prompt's place in ``prompts``. A prompt that is empty or
    too long for the engine is left out, with a warning that gives that number.

    Args:
        llm: An ordinary ``vllm.LLM`` with no unfinished requests.
        prompts: Any iterable, read as the engine has room: texts, lists of token ids, or
            conversations (lists of messages), or vLLM's dicts with images. Or a DataFrame or
            ``datasets.Dataset``, whose other columns become labels. To resume, give the same ones
            from the start.
        store: A path or fsspec URL.
        params: ``vllm.SamplingParams``, to generate as well: one, or a list with one a prompt and
            the same ``n``. Without it the prompts are only read: requests have no output, and their
            ``finish_reason`` is ``"prompt_only"``. A pooling LLM takes ``PoolingParams``.
        labels: A dict of lists, or a DataFrame, with one value a prompt.
        column: A table's column with the prompts, or a list of columns to join with blank lines.
            By default ``prompt``, ``text``, ``messages``, ``prompt_token_ids`` or
            ``conversations``.
        mode: ``"a"`` starts or resumes, ``"w"`` starts again, ``"w-"`` refuses an existing store.
        progress: Show a bar.
        lora_request: A ``LoRARequest``, or a list with one or ``None`` for each prompt.

    The other arguments are as for ``capture``.

    >>> trace = collect(llm, texts, "corpus.zarr", layers=12, labels={"domain": domains})
    """
    layers = one_spelling(layers, layer)
    moe_layers = one_spelling(moe_layers, moe_layer, "moe_layer")
    client = Client(llm)
    feeder = Feeder(client, params, lora_request)
    corpus = Corpus(prompts, labels, column, feeder.lengths, feeder.own_settings)
    options = CaptureOptions(
        sites, layers, moe_layers, tokens, pool, project, candidates, logit_tokens, features
    )
    check_rows_kept(tokens, generates=feeder.generates)
    if corpus.labels:
        # pool=, project= and modules give a trace names of their own.
        named = options.with_token_ids(partial(single_token, client))
        planned = plan_recording(discover(client), named)
        check_new_names(corpus.labels, "labels={'domain': [...]}", layout_names(planned.layout))
    stored = Collected.read(None if store is None else Location.parse(store), mode)
    settings = {"params": feeder.settings, "labels": sorted(corpus.labels)}
    require_same_settings(stored, settings)
    with ExitStack() as held:
        scratch = Scratch()
        held.callback(scratch.remove)
        spill = held.enter_context(tempfile.TemporaryFile(dir=scratch.path))
        items = corpus.remaining(stored, feeder.samples, spill)
        collection = _Collection(feeder, corpus.total, stored)
        sink = held.enter_context(
            record(
                client,
                store,
                options,
                interventions,
                mode,
                progress,
                collection.revise,
                order,
                resumes=True,
            )
        )
        # Nothing has been submitted, so the writer's own thread is idle.
        begin_collecting(sink.writer, stored, settings, corpus.labels)
        done = stored.whole_prompts(feeder.samples)
        with closing(count_bar("Collecting", corpus.total, "prompt", progress, done)) as bar:
            collection.feed(items, sink, bar)
    return Trace(sink.source)


def check_rows_kept(tokens: str, generates: bool) -> None:
    check_tokens(tokens)
    if not generates and tokens in ("generated", "sampling"):
        raise UsageError(
            f"tokens={tokens!r} keeps no row, because without params nothing is generated. Pass "
            "params (--max-tokens on the command line), or use tokens='last_prompt'."
        )


def require_same_settings(stored: Collected, new: dict[str, Any]) -> None:
    old = stored.settings if len(stored) else new
    if not same_params(old["params"], new["params"]):
        was, now = (
            "no params" if p is None else f"params {p}" for p in (old["params"], new["params"])
        )
        raise UsageError(
            f"Cannot resume: the store was collected with {was}, and this call has {now}. "
            "Pass the same, or mode='w' to start again."
        )
    if missing := sorted(set(old["labels"]) - set(new["labels"])):
        raise UsageError(
            f"Cannot resume: the store was collected with the labels {missing}, which the "
            "remaining prompts would lack. Pass them again."
        )


class _Collection:
    def __init__(self, feeder: Feeder, total: int | None, stored: Collected) -> None:
        self._feeder = feeder
        self._to_come = None if total is None else total * feeder.samples - len(stored)
        self._waiting = deque(stored.waiting)
        self._awaited: dict[tuple[int, int], int | None] = {}
        """By prompt index and sample: the fingerprint, or ``None`` if it has had its turn."""
        self._finished = self._rows = 0
        self._next_look = 0
        self._skipped: list[int] = []
        self._has_warned_of_space = False

    def feed(self, items: Iterator[Item], sink: TraceSink, bar: Any) -> None:
        self._sink, self._bar = sink, bar
        self._layout = sink.recording.layout
        # 16-bit values are stored as float32, and compress to half of that.
        self._packing = (
            1.0 if sink.writer.committed().manifest.attributes["dtype"] == "float32" else 0.5
        )
        feeder, is_spent = self._feeder, False
        try:
            while not is_spent or feeder.is_busy:
                # A slow source must not keep finished requests from being stored.
                deadline = time.monotonic() + _FEED_SECONDS
                while not is_spent and feeder.has_room and time.monotonic() < deadline:
                    is_spent = self._submit_next(items)
                if feeder.is_busy:
                    self._watch_space()
                    feeder.step()
        finally:
            if len(self._skipped) > _REPORTED_AT_ONCE:
                self._report_skipped()

    def _submit_next(self, items: Iterator[Item]) -> bool:
        """Returns whether the prompts are spent."""
        try:
            if (item := next(items, None)) is None:
                self._queue_waiting(before=math.inf)
                return True
            self._submit(item)
        except Exception:
            # One bad prompt should cost none of those before it.
            while self._feeder.is_busy:
                self._feeder.step()
            raise
        return False

    def _submit(self, item: Item) -> None:
        self._queue_waiting(before=item.index)
        self._sink.block.ledger.number_next_prompt(item.index)
        if self._feeder.submit(item.index, item.prompt):
            # Samples that wait are run again with their siblings, and then take their turn.
            placed, fingerprint = set(item.stored_samples), item.fingerprint
            while self._waiting and self._waiting[0][0] == item.index:
                placed.remove(self._waiting.popleft()[1])
            for sample in range(self._feeder.samples):
                self._awaited[item.index, sample] = None if sample in placed else fingerprint
            return
        self._skipped.append(item.index)
        self._bar.update()
        if len(self._skipped) <= _REPORTED_AT_ONCE:
            is_empty = self._feeder.was_empty
            warn(f"Prompt {item.index} is left out: it {self._fault(is_empty)}")

    def _queue_waiting(self, before: float) -> None:
        """Give their turns to the requests that an earlier run left waiting."""
        none = np.empty(0, np.int32)
        while self._waiting and self._waiting[0][0] < before:
            self._sink.block.ledger.submit_stored(Request(none, none, *self._waiting.popleft()))

    def revise(self, request: Request) -> Request | None:
        """What is stored of a finished request."""
        fingerprint = self._awaited.pop((request.prompt_index, request.sample), None)
        self._bar.update(request.sample == self._feeder.samples - 1)
        if fingerprint is None:
            return None
        request = replace(request, fingerprint=fingerprint)
        if self._feeder.only_reads:
            # vLLM samples one token for every request. It was never asked for, nor fed back.
            request = replace(
                request,
                output_ids=request.output_ids[:0],
                output="",
                finish_reason="prompt_only",
                settings={},
            )
        lengths = len(request.prompt_ids), len(request.output_ids)
        self._finished += 1
        self._rows += len(self._layout.positions(*lengths))
        return request

    def _watch_space(self) -> None:
        """Judge the whole before the first step, and whenever the requests so far have doubled."""
        folder = self._sink.writer.target.folder
        if folder is None or self._has_warned_of_space or self._finished < self._next_look:
            return
        self._next_look = self._finished + min(max(self._finished, 1), 4096)
        rows, count = self._rows, self._finished
        if not count:
            queued = self._feeder.queued_lengths()
            rows = sum(len(self._layout.positions(*lengths)) for lengths in queued)
            count = len(queued)
        each = rows / count * self._layout.bytes_per_token * self._packing
        free = shutil.disk_usage(folder).free
        room = int(free / max(each, 1) / self._feeder.samples)
        if self._to_come is None:
            self._bar.set_postfix_str(f"the disk has room for {room:,} more", refresh=False)
            return
        needed = each * (self._to_come - self._finished - len(self._skipped) * self._feeder.samples)
        if needed > free * (1 if count >= min(_FAIR_SAMPLE, self._to_come) else 4):
            self._has_warned_of_space = True
            warn(
                f"The rest of this corpus will take about {format_bytes(needed)}, and the disk "
                f"that holds {folder} has {format_bytes(free)} free: enough for about {room:,} "
                "more prompts. The run stops cleanly before the disk is full, and resumes once "
                "there is room. To need less, narrow layers=, sites= or tokens=."
            )

    def _report_skipped(self) -> None:
        numbers = ", ".join(map(str, self._skipped[:_REPORTED_AT_THE_END]))
        more = len(self._skipped) > _REPORTED_AT_THE_END
        warn(
            f"{len(self._skipped):,} prompts are left out: {numbers}"
            f"{' and the other gaps in trace.requests.prompt_index' * more}. "
            f"Each is empty or {self._fault(is_empty=False)}"
        )

    def _fault(self, is_empty: bool) -> str:
        if is_empty:
            return "is empty: it has no tokens."
        return (
            f"is too long: this engine takes at most {self._feeder.longest:,} tokens. Build the "
            "LLM with a larger max_model_len and collect again to add it."
        )
