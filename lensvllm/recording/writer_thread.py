"""The thread that turns finished requests into committed rows while the engine runs on."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from lensvllm.engine.client.request_ledger import Entry
from lensvllm.engine.rpc import block_failure
from lensvllm.errors import EngineError, LensError, StoreError
from lensvllm.recording.assembly import Assembler, BadRowsError, Located, Values
from lensvllm.recording.step_tables import Measure, StepTables
from lensvllm.store.header import Header
from lensvllm.store.request import Request
from lensvllm.store.request_writer import PlacedRequest, RequestWriter
from lensvllm.store.sent_labels import SentLabels
from lensvllm.store.writer import Writer

COMMIT_SECONDS = 5.0
_TRIM_SECONDS = 0.5
_BATCH_REQUESTS = 256
"""Short requests are stored together, since an append costs more than their rows do."""

Batch = list[tuple[Entry, Located]]


class WriterThread:
    """Owns the writer. After a failure it stores no more requests, and keeps those it has."""

    def __init__(
        self, writer: Writer, header: Header, rows: Assembler, steps: StepTables, live: set[str]
    ) -> None:
        self._steps = steps
        self.failure: LensError | None = None
        self.stored_requests = self.stored_rows = self.dropped_requests = 0
        self.queued_bytes = self.written_bytes = 0
        self.drops_waiting = False
        """Set to drop the requests that are still waiting."""
        self.requests = RequestWriter(writer, header)
        self.labels = SentLabels()
        self._writer, self._layout, self._assembler, self._live = writer, header.layout, rows, live
        self._row_bytes = header.layout.bytes_per_token
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._commit_due: float | None = None
        self._trimmed = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="lensvllm-writer", daemon=True)
        self._thread.start()

    @property
    def backlog_bytes(self) -> int:
        return self.queued_bytes - self.written_bytes

    def store(
        self, finished: list[Entry], waiting: list[Entry], measures: list[Measure], is_whole: bool
    ) -> None:
        """``waiting`` have finished before their turn, and come again among ``finished``."""
        self.queued_bytes += sum(self._size(entry.request) for entry in (*finished, *waiting))
        self.call(partial(self._attempt, self._store, finished, waiting, measures, is_whole))

    def commit(self, complete: bool = False) -> Future[Any]:
        return self.call(partial(self._attempt, self._commit, complete))

    def call(self, function: Callable[[], Any]) -> Future[Any]:
        """Run a function in the thread, after all that was asked before."""
        future: Future[Any] = Future()
        self._jobs.put((function, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        # The next writer removes what this leaves.
        with suppress(StoreError):
            self.requests.close()

    def _run(self) -> None:
        while True:
            due = self._commit_due
            try:
                job = self._jobs.get(
                    timeout=None if due is None else max(due - time.monotonic(), 0)
                )
            except queue.Empty:
                self._attempt(self._commit)
                continue
            if job is None:
                return
            try:
                job[1].set_result(job[0]())
            except Exception as error:
                job[1].set_exception(error)

    def _attempt(self, function: Callable[..., None], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            failure = (
                error if isinstance(error, LensError) else block_failure(error, "Storing rows")
            )
            self.failure = self.failure or failure

    def _store(
        self, finished: list[Entry], waiting: list[Entry], measures: list[Measure], is_whole: bool
    ) -> None:
        """``is_whole`` says whether the spool has every step so far."""
        is_waiting = self.requests.is_waiting
        waiting = [entry for entry in waiting if not self._was_stored(entry)]
        self.dropped_requests += len(waiting) + sum(not is_waiting(e.request) for e in finished)
        if self.failure:
            return
        self.labels.note(entry.request for entry in finished)
        logged, first_step = self._assembler.update(self._live), self._writer.next_step
        if columns := self._steps.add(logged, measures, first_step, not is_whole):
            self._writer.append(columns)
            self._writer.seal()
        for entries in self._each_stored(finished, waiting, is_whole):
            self._live.difference_update([entry.id for entry in entries])
            now = time.monotonic()
            self._commit_due = self._commit_due or now + COMMIT_SECONDS
            if now - self._trimmed > _TRIM_SECONDS:
                self._trim()
            if now >= self._commit_due:
                self._commit()
            if self.drops_waiting:
                break
        if waiting:
            self._commit()
        self._trim(compact=is_whole)

    def _was_stored(self, entry: Entry) -> bool:
        """Whether an earlier run left it waiting, so that the new rows are not needed."""
        if was_stored := self.requests.is_waiting(entry.request):
            self._live.discard(entry.id)
            self.written_bytes += self._size(entry.request)
        return was_stored

    def _each_stored(
        self, finished: list[Entry], waiting: list[Entry], is_whole: bool
    ) -> Iterator[list[Entry]]:
        """Store them in order, and give those that each step of the iterator is done with."""
        if self.drops_waiting:
            return
        moves = self.requests.move(
            [e.request for e in finished if self.requests.is_waiting(e.request)]
        )
        for has_waited, run in groupby(finished, lambda e: self.requests.is_waiting(e.request)):
            if not has_waited:
                yield from self._each_batch(list(run), is_whole, is_their_turn=True)
                continue
            for entry in run:
                next(moves)
                self.written_bytes += self._size(entry.request)
                yield [entry]
        yield from self._each_batch(waiting, is_whole, is_their_turn=False)

    def _each_batch(
        self, entries: list[Entry], spool_is_whole: bool, is_their_turn: bool
    ) -> Iterator[list[Entry]]:
        for batch in self._batches(entries, spool_is_whole):
            self._store_batch(batch, is_their_turn)
            yield [entry for entry, _ in batch]

    def _batches(self, entries: list[Entry], spool_is_whole: bool) -> Iterator[Batch]:
        """Each is one request, or several whose rows make one piece."""
        batch: Batch = []
        rows = 0
        for entry in entries:
            try:
                located = self._assembler.locate(entry.id, entry.request, spool_is_whole)
            except BadRowsError:
                if not spool_is_whole:
                    self._live.discard(entry.id)
                    continue
                if batch:
                    yield batch
                raise
            rows += len(located.positions)
            if batch and (rows > self._assembler.batch_rows or len(batch) == _BATCH_REQUESTS):
                yield batch
                batch, rows = [], len(located.positions)
            batch.append((entry, located))
        if batch:
            yield batch

    def _store_batch(self, batch: Batch, is_their_turn: bool) -> None:
        pieces: Iterable[Values] = self._assembler.values([located for _, located in batch])
        if len(batch) > 1:
            try:
                pieces = list(pieces)
            except EngineError:
                # The requests before the one at fault are kept.
                for one in batch:
                    self._store_batch([one], is_their_turn)
                return
        first_step = self._writer.next_step
        whole = [
            PlacedRequest(e.request, at.positions, at.steps + first_step, e.saved)
            for e, at in batch
        ]
        self.requests.append(whole, self._counted(pieces), is_their_turn)
        for entry, located in batch:
            # The ledger holds a waiting request until its turn.
            entry.saved = {}
            self.stored_rows += len(located.positions)
        self.stored_requests += len(batch)
        self.dropped_requests -= len(batch)

    def _counted(self, pieces: Iterable[Values]) -> Iterator[Values]:
        for values in pieces:
            yield values
            self.written_bytes += len(next(iter(values.values()))) * self._row_bytes

    def _commit(self, complete: bool = False) -> None:
        self._commit_due = None
        if complete and not self.failure and not self.dropped_requests:
            self._attempt(self.requests.move_all)
        self.requests.commit(complete and not self.failure and not self.dropped_requests)
        self.labels.commit(self._writer)

    def _trim(self, compact: bool = False) -> None:
        self._assembler.trim(self._live, compact)
        self._trimmed = time.monotonic()

    def _size(self, request: Request) -> int:
        layout, lengths = self._layout, (len(request.prompt_ids), len(request.output_ids))
        return len(layout.positions(*lengths)) * self._row_bytes


class EngineCalls:
    """Calls that the writer's thread needs from the engine, which only one thread may use."""

    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._waiting = queue.SimpleQueue()
        self.refusing = False
        """Set to fail every call from now on."""

    def ask(self, function: Callable[[], Any]) -> Any:
        """Wait until the engine's thread has run the function."""
        answer: Future[Any] = Future()
        self._waiting.put((function, answer))
        return answer.result()

    def wake(self, _: Any = None) -> None:
        self._waiting.put(None)

    def serve(self, timeout: float) -> None:
        """In the engine's thread: run one call, if one comes in time."""
        with suppress(queue.Empty):
            if (call := self._waiting.get(timeout=timeout)) is not None:
                self._run(*call)

    def _run(self, function: Callable[[], Any], answer: Future[Any]) -> None:
        try:
            if not self.refusing:
                answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)
        finally:
            if not answer.done():
                answer.set_exception(EngineError("Reading rows as tokens was interrupted."))
