"""The sink that turns a block's spools into a trace."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from dataclasses import asdict
from functools import partial
from typing import Any

from lensvllm.analysis.first_tokens import warn_of_first_tokens
from lensvllm.disk import SCRATCH_VARIABLE
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.provenance import model_provenance, run_provenance
from lensvllm.engine.client.request_ledger import Entry
from lensvllm.engine.client.unembed import read_out
from lensvllm.engine.rpc import EngineLostError
from lensvllm.errors import DiskFullError, LensError, UsageError
from lensvllm.plan.recording import Recording
from lensvllm.plan.tokens import BUT_FIRST
from lensvllm.progress import bytes_bar
from lensvllm.recording.appending import prepare_append
from lensvllm.recording.assembly import Assembler
from lensvllm.recording.block import Block, Sink
from lensvllm.recording.feature_warnings import FeatureWarnings
from lensvllm.recording.step_tables import StepTables
from lensvllm.recording.unembed import read_out_sites
from lensvllm.recording.writer_thread import EngineCalls, WriterThread
from lensvllm.spool.index import SpoolIndex
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.request import Request, require_storable
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.source import LabelEdits, Source, apply_edits
from lensvllm.store.waiting import with_waiting
from lensvllm.store.writer import Writer
from lensvllm.units import format_bytes

BACKLOG_BYTES = 1 << 30
"""When finished requests of this size wait for the writer, the engine waits too."""

_WHY_NO_ROWS = {
    "generated": "a request has such rows only if it generates two tokens or more, since the "
    "last one is never fed back. Raise max_tokens, or use tokens='sampling'",
    "sampling": "no token was sampled. Use tokens='last'",
    "all_but_first": "every request has one row. Give longer prompts",
    "prompt_but_first": "every prompt has one token. Give longer prompts",
}


class LiveSource(Source):
    """A trace's source that follows a running capture, and outlives it without the engine."""

    def __init__(self, sink: TraceSink) -> None:
        super().__init__(sink.writer.committed())
        self.sink: TraceSink | None = sink

    def snapshot(self) -> Snapshot:
        with self._open_sink() as sink:
            if sink and sink.has_news():
                self.show(sink.flush())
        return self._snapshot

    def write_labels(self, edits: LabelEdits) -> None:
        with self._open_sink() as sink:
            if sink is None:
                super().write_labels(edits)
            else:
                sink.write_labels(edits)
                self.show(sink.flush())

    @contextmanager
    def _open_sink(self) -> Iterator[TraceSink | None]:
        """An async block ends in another thread, which must wait for its reader."""
        sink = self.sink
        with sink.reading() if sink else nullcontext():
            yield self.sink


class TraceSink(Sink):
    recording: Recording

    def __init__(
        self, recording: Recording, location: Location | None, mode: str, progress: bool
    ) -> None:
        self.recording, self._location, self._mode = recording, location, mode
        self._progress = progress
        self._reads_out = recording.is_read_out
        self._engine_calls = EngineCalls()
        self._unread = False
        self._pools_first_tokens = recording.layout.pooled and recording.layout.tokens in BUT_FIRST

    def worker_options(self) -> dict[str, Any]:
        return {"tokens": self.recording.layout.tokens}

    def open(self, block: Block, files: ExitStack) -> None:
        self.block, client, facts = block, block.client, block.facts
        about_run = run_provenance(facts) | {"order": block.ledger.order}
        about_run["hooks"] = block.interventions.hook_digests
        self._header = _header(block, self.recording, about_run)
        if self._location and self._mode == "a":
            prepare_append(self._location, self._header, about_run, block.ledger.keeps_places)
        writer = Writer(self._location or Location.temporary(), self._header, self._mode, about_run)
        self.writer = files.enter_context(closing(writer))
        block.ledger.resume(writer.next_request, writer.next_prompt)
        calls = self._engine_calls

        def read(*arguments: Any) -> Any:
            return calls.ask(partial(read_out, client, facts, *arguments))

        assembler = Assembler(
            self.recording.layout,
            list(map(SpoolIndex, block.workers.readers, block.workers.fields)),
            partial(read_out_sites, self.recording, read) if self._reads_out else None,
        )
        self._features = FeatureWarnings(self.recording, assembler.fits, client.bos_token_id)
        steps = StepTables([[worker["rank"] for worker in ranks] for ranks in facts.stages])
        self.source, self._reading = LiveSource(self), threading.RLock()
        self._thread = WriterThread(writer, self._header, assembler, steps, block.ledger.live)
        files.callback(self._thread.close)

    def admit(self, request: Request) -> None:
        require_storable(request.settings, request.sample)
        self._features.check_prompt(request)
        if self._pools_first_tokens and (others := len(request.prompt_ids) - 1):
            self._pools_first_tokens = not self._warn_of_first_tokens(others)

    def _warn_of_first_tokens(self, others: int) -> bool:
        """Workers add the rows up, so the first cannot be taken out later."""
        layout, ratios = self.recording.layout, dict[int | None, float]()
        for site in layout.each_site():
            ratios |= self.block.facts.first_token_ratios(site.source, layout.layers_of(site))
        fix = f"Leave them out with tokens={BUT_FIRST[layout.tokens]!r}."
        return warn_of_first_tokens("the means of pool='mean'", ratios, fix, others)

    def failure(self) -> LensError | None:
        return self._thread.failure

    def receive(self, finished: list[Entry], waiting: list[Entry]) -> None:
        block = self.block
        self._thread.store(finished, waiting, block.workers.take("steps"), block.failure is None)
        self._unread |= bool(finished)
        if block.is_running:
            self._features.check_rows()
        if (finished or waiting) and self._reads_out:
            # The writer needs the engine to read rows out, and this thread may not return soon.
            with suppress(EngineLostError), ExitStack() as pause:
                # A busy engine answers one call a step, and would fill the spool faster than that.
                if block.ledger.running and not block.failure:
                    pause.enter_context(block.client.paused())
                self._wait_until_idle(quietly=True)
        if block.is_running and not block.failure and self._thread.backlog_bytes > BACKLOG_BYTES:
            try:
                with block.client.paused():
                    self._wait_until_idle()
            except LensError as failure:
                block.sync(failure)

    @contextmanager
    def closing(self, error: BaseException | None) -> Iterator[None]:
        thread = self._thread
        with ExitStack() as last:
            try:
                try:
                    yield
                finally:
                    last.enter_context(self._reading)
                    last.callback(self._release)
                self._wait(thread.commit(complete=error is None and not self.block.failure))
            except BaseException as interrupt:
                thread.drops_waiting = self._engine_calls.refusing = True
                self._wait(thread.commit(), quietly=True)
                interrupt.add_note(f"{thread.dropped_requests} finished requests were not stored.")
                raise

    def explain(self, failure: LensError) -> LensError:
        if self.source.sink is not None:
            self._wait(self._thread.commit())
        message = str(failure)
        if isinstance(failure, DiskFullError):
            message += (
                f" This capture takes {format_bytes(self._header.layout.bytes_per_token)} a "
                "token before compression. Narrow it with layers=, sites= or tokens=, or put "
                f"the store and {SCRATCH_VARIABLE} on a larger disk."
            )
        count = self.writer.committed().manifest.length("requests/request")
        count += self._thread.requests.waiting
        explained = type(failure)(
            f"{message}\nThe capture has stopped. The trace keeps {count:,} whole requests."
        )
        explained.__cause__ = failure.__cause__
        return explained

    def warnings(self) -> list[str]:
        thread, tokens = self._thread, self.recording.layout.tokens
        notes = [
            f"Some requests' label {name!r} is only in trace.requests.settings, since the store "
            f"has another of that name. {problem}"
            for name, problem in thread.labels.problems.items()
        ]
        if thread.stored_requests and not thread.stored_rows:
            notes.append(f"tokens={tokens!r} kept no row: {_WHY_NO_ROWS[tokens]}.")
        return notes + self._features.remaining()

    def reading(self) -> AbstractContextManager[Any]:
        """Hold this to read or label the trace."""
        if self._reads_out and not self.block.client.can_wait_here:
            raise UsageError(
                "The lens and logprobs are computed by the engine, which cannot answer while its "
                "event loop waits for this trace. Use the trace after the block, or in a thread: "
                "await asyncio.to_thread(lambda: trace[0].load())."
            )
        return self._reading

    def has_news(self) -> bool:
        with deferred_interrupt():
            self.block.client.catch_up(self.block)
        return self._unread

    def flush(self) -> StoredArrays:
        """Commit all that has finished, and return the store as it then is."""
        self._unread = False
        self._wait(self._thread.commit())
        if not self.block.reported and not self.block.client.is_async:
            self.block.raise_failure()
        elif not self.block.reported and self._thread.failure:
            raise self._thread.failure
        return self._thread.call(self.writer.committed).result()  # type: ignore[no-any-return]

    def write_labels(self, edits: LabelEdits) -> None:
        writer = self.writer
        done = self._thread.call(
            lambda: writer.commit_labels(apply_edits(writer.committed(), edits))
        )
        self._wait(done)
        done.result()

    def _release(self) -> None:
        if self._reads_out:
            self._engine_calls.refusing = True
            self._wait_until_idle(quietly=True)
        stored, self.source.sink = self.writer.committed(), None
        if stored.location != self.writer.target:
            # The old trace was not replaced, so this empty one needs a place of its own.
            with closing(Writer(Location.temporary(), self._header, "w-")) as empty:
                stored = empty.committed()
        self.source.show(with_waiting(stored))

    def _wait_until_idle(self, quietly: bool = False) -> None:
        self._wait(self._thread.call(lambda: None), quietly)

    def _wait(self, future: Future[Any], quietly: bool = False) -> None:
        thread, patience = self._thread, time.monotonic() + 0.1
        future.add_done_callback(self._engine_calls.wake)
        while not future.done() and (quietly or time.monotonic() < patience):
            self._engine_calls.serve(0.1)
        if future.done():
            return
        start = thread.written_bytes
        with bytes_bar(thread.queued_bytes - start, "Writing the trace", self._progress) as bar:
            while not future.done():
                self._engine_calls.serve(0.1)
                bar.update(thread.written_bytes - start - bar.n)


def _header(block: Block, recording: Recording, run: dict[str, Any]) -> Header:
    interventions = block.interventions
    provenance = model_provenance(block.facts) | {key: run[key] for key in ("versions", "parallel")}
    provenance["interventions"] = interventions.accounts()
    if recording.attention:
        provenance["attention"] = {str(n): asdict(rule) for n, rule in recording.attention.items()}
    layout, vocabulary = recording.layout, block.client.vocabulary
    rules = {layer: block.facts.rules[layer] for layer in layout.moe_layers}
    return Header(
        layout, provenance, vocabulary, rules, recording.directions, interventions.vectors
    )
