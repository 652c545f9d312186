"""One capture from entry to exit: it joins the engine's watch, the spools and the store."""

from __future__ import annotations

import time
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from lensvllm.disk import SCRATCH_VARIABLE, format_bytes
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.offline_llm.client import Client, EngineLostError
from lensvllm.engine.client.provenance import model_provenance, run_provenance
from lensvllm.engine.client.unembed import read_out
from lensvllm.engine.client.vocabulary import engine_vocabulary
from lensvllm.engine.discovery.facts import ModelFacts
from lensvllm.errors import DiskFullError, LensError, warn
from lensvllm.interventions.plan import InterventionPlan
from lensvllm.plan.recording import Recording
from lensvllm.progress import progress_bar
from lensvllm.recording.assembly import Assembler
from lensvllm.recording.block import Run
from lensvllm.recording.errands import Errands
from lensvllm.recording.step_tables import StepTables
from lensvllm.recording.unembed import read_out_sites
from lensvllm.recording.writer_thread import WriterThread
from lensvllm.spool.index import SpoolIndex
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.source import LabelEdits, Source, apply_edits
from lensvllm.store.writer import Writer

BACKLOG_BYTES = 1 << 30
"""When finished requests of this size wait for the writer, the engine waits too."""

_WHY_NO_ROWS = {
    "generated": "a request has such rows only if it generates two tokens or more, since the "
    "last one is never fed back. Raise max_tokens, or use tokens='sampling'",
    "sampling": "no token was sampled. Use tokens='last'",
}
_DROPPED = (
    "A capture has ended because its context manager was dropped. To record across cells, keep "
    "it in a contextlib.ExitStack, and close that when you are done."
)


class LiveSource(Source):
    """A trace's source that follows a running capture, and outlives it without the engine."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.writer.committed())
        self.session: Session | None = session

    def snapshot(self) -> Snapshot:
        if self.session is not None and self.session.has_news():
            self.show(self.session.flush())
        return self._snapshot

    def write_labels(self, edits: LabelEdits) -> None:
        if self.session is None:
            super().write_labels(edits)
        else:
            self.session.write_labels(edits)
            self.show(self.session.flush())


class Session:
    def __init__(
        self,
        client: Client,
        facts: ModelFacts,
        recording: Recording,
        treatment: InterventionPlan,
        location: Location,
        mode: str,
        progress: bool,
    ) -> None:
        about_run = run_provenance(client, facts)
        self._header = header = _header(client, facts, recording, treatment, about_run)
        self._client, self._progress = client, progress
        self._reported: LensError | None = None
        self._unread = False
        self._errands = Errands()
        self._reads_out = recording.has_lens or recording.has_prediction

        def read(*arguments: Any) -> Any:
            return self._errands.ask(partial(read_out, client, facts, *arguments))

        with ExitStack() as files, ExitStack() as changes:
            # An interrupt that was held back must still find the two stacks able to unwind.
            with deferred_interrupt():
                self._run = run = Run(client, facts, treatment, recording, changes, files)
                self.watch = run.watch
                writer = Writer(location, header, mode, about_run)
                self.writer = files.enter_context(closing(writer))
                assembler = Assembler(
                    recording.layout,
                    list(map(SpoolIndex, run.spools.readers, run.spools.fields)),
                    partial(read_out_sites, recording, read) if self._reads_out else None,
                )
                steps = StepTables([[w["rank"] for w in ranks] for ranks in facts.stages])
                self.source = LiveSource(self)
                self.source.saved = treatment.saved.results
                self._scribe = WriterThread(writer, header, assembler, steps, self.watch.live)
                files.callback(self._scribe.close)
                self.watch.next_prompt = writer.next_prompt
                self.watch.next_request = writer.next_request
                self.watch.install(changes, self._raise_failure, self._after_step)
            self._changes, self._files = changes.pop_all(), files.pop_all()

    def has_news(self) -> bool:
        if self.watch.has_finished and not self._run.failure:
            with deferred_interrupt():
                self._hand_over()
        return self._unread

    def flush(self) -> Any:
        """Commit all that has finished, and return the store as it then is."""
        self._wait(self._scribe.commit())
        self._unread = False
        if not self._reported:
            self._raise_failure()
        return self._scribe.call(self.writer.committed).result()

    def write_labels(self, edits: LabelEdits) -> None:
        writer = self.writer
        done = self._scribe.call(
            lambda: writer.commit_labels(apply_edits(writer.committed(), edits))
        )
        self._wait(done)
        done.result()

    def close(self, error: BaseException | None) -> None:
        """Restore the engine, then finish the store. ``error`` is what ended the block."""
        scribe, unfinished = self._scribe, self.watch.unfinished
        # One interrupt waits for the finished requests to be stored; a second one does not.
        with deferred_interrupt():
            try:
                with self._changes:
                    self.watch.abandon()
                    if not self._run.failure:
                        self._hand_over()
                self._wait(scribe.commit(complete=error is None and not self._run.failure))
            except BaseException as interrupt:
                scribe.hurry = self._errands.refusing = True
                self._wait(scribe.commit(), quietly=True)
                interrupt.add_note(f"{scribe.dropped_requests} finished requests were not stored.")
                raise
            finally:
                self._release()
        if error is None:
            self._raise_failure()
            self._warn(unfinished)
        elif isinstance(error, GeneratorExit):
            warn(_DROPPED)
        elif (self._run.failure or scribe.failure) and error is not self._reported:
            error.add_note(f"The capture had failed too: {self._report()}")

    def _release(self) -> None:
        if self._reads_out:
            self._errands.refusing = True
            self._wait(self._scribe.call(lambda: None), quietly=True)
        stored = self.writer.committed()
        self.source.session = None
        self._files.close()
        if stored.location != self.writer.target:
            # The old trace was not replaced, so this empty one needs a place of its own.
            with closing(Writer(Location.temporary(), self._header, "w-")) as empty:
                stored = empty.committed()
        self.source.show(stored)

    def _after_step(self, failure: LensError | None) -> None:
        if (failure or self._run.is_due) and not self._run.failure:
            self._hand_over(failure)
            if not self._run.failure and self._scribe.backlog_bytes > BACKLOG_BYTES:
                self._catch_up()
        self._raise_failure()

    def _catch_up(self) -> None:
        try:
            with self._client.paused():
                self._wait(self._scribe.call(lambda: None))
        except LensError as failure:
            self._hand_over(failure)

    def _hand_over(self, failure: LensError | None = None) -> None:
        """Give the scribe the requests that have finished, once their rows are in the spool."""
        run = self._run
        finished = run.settle(failure)
        self._scribe.store(finished, run.spools.take("steps"), run.failure is None)
        self._unread |= bool(finished)
        if finished and self._reads_out:
            self._serve_the_scribe()

    def _serve_the_scribe(self) -> None:
        """It needs the engine to read rows out, and this thread may not come by again soon."""
        with suppress(EngineLostError), ExitStack() as pause:
            # A busy engine answers one call a step, and would fill the spool faster than that.
            if self.watch.unfinished and not self._run.failure:
                pause.enter_context(self._client.paused())
            self._wait(self._scribe.call(lambda: None), quietly=True)

    def _raise_failure(self) -> None:
        if self._run.failure or self._scribe.failure:
            self.watch.abandon()
            if self.source.session is not None:
                self._wait(self._scribe.commit())
            raise self._report()

    def _report(self) -> LensError:
        """The first failure, with what became of the trace."""
        if self._reported is None:
            failure = self._run.failure = self._run.failure or self._scribe.failure
            assert failure is not None
            message = str(failure)
            if isinstance(failure, DiskFullError):
                message += (
                    f" This capture takes {format_bytes(self._header.layout.bytes_per_token)} a "
                    "token before compression. Narrow it with layers=, sites= or tokens=, or put "
                    f"the store and {SCRATCH_VARIABLE} on a larger disk. Requests wait in the "
                    "spool for all that were submitted before them, so smaller calls need less."
                )
            count = self.writer.committed().manifest.nodes["requests/request"]["shape"][0]
            self._reported = type(failure)(
                f"{message}\nThe capture has stopped. The trace keeps {count:,} whole requests."
            )
            self._reported.__cause__ = failure.__cause__
        return self._reported

    def _wait(self, future: Future[Any], quietly: bool = False) -> None:
        scribe, patience = self._scribe, time.monotonic() + 0.1
        future.add_done_callback(self._errands.wake)
        while not future.done() and (quietly or time.monotonic() < patience):
            self._errands.serve(0.1)
        if future.done():
            return
        start = scribe.written_bytes
        with progress_bar(scribe.queued_bytes - start, "Writing the trace", self._progress) as bar:
            while not future.done():
                self._errands.serve(0.1)
                bar.update(scribe.written_bytes - start - bar.n)

    def _warn(self, unfinished: int) -> None:
        scribe, tokens, notes = self._scribe, self._header.layout.tokens, []
        if scribe.stored_requests and not scribe.stored_rows:
            notes.append(f"tokens={tokens!r} kept no row: {_WHY_NO_ROWS[tokens]}.")
        for note in notes + self._run.warnings(unfinished):
            warn(note)


def _header(
    client: Client, facts: ModelFacts, recording: Recording, treatment: InterventionPlan, run: Any
) -> Header:
    provenance = model_provenance(client) | {key: run[key] for key in ("versions", "parallel")}
    provenance["interventions"] = treatment.accounts()
    if recording.attention:
        provenance["attention"] = {str(n): asdict(rule) for n, rule in recording.attention.items()}
    layout, vocabulary = recording.layout, engine_vocabulary(client.engine)
    rules = {layer: facts.rules[layer] for layer in layout.moe_layers}
    return Header(layout, provenance, vocabulary, rules, recording.directions, treatment.vectors)
