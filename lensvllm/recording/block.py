"""The one way in which ``capture``, ``intervene``, ``activation_ranges`` and ``collect`` run."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, Self

from lensvllm.engine.client.block_handle import BlockHandle
from lensvllm.engine.client.connect import AnyClient
from lensvllm.engine.client.doubled_bos import warn_of_doubled_bos
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.media_notes import MediaNotes
from lensvllm.engine.client.request_ledger import Entry, Ledger, Revise, Roles
from lensvllm.engine.client.server.block_handle import ServerBlockHandle
from lensvllm.engine.client.server.client import ServerClient
from lensvllm.engine.client.stage_plans import stage_plans
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.monkeypatch import patch
from lensvllm.engine.protocol import EditRun, StagePlan
from lensvllm.engine.rpc import block_failure
from lensvllm.engine.server_messages import BlockSpec
from lensvllm.errors import LensError, UsageError, warn
from lensvllm.interventions.plan import InterventionList, InterventionPlan
from lensvllm.interventions.served import factors_taken
from lensvllm.plan.recording import Recording
from lensvllm.recording.coverage import is_covered
from lensvllm.recording.request_options import Offer
from lensvllm.recording.served import recording_spec
from lensvllm.store.request import Request

SYNC_SECONDS = 1.0
"""How often a busy engine is asked to settle its spool, which stalls it for a moment."""
WAIT_SECONDS = 4.0
"""How long a finished request may be held up by an earlier one before it is stored anyway."""


class Sink:
    """Where one kind of a block's results goes. Subclasses fill in what they need."""

    recording: Recording | None = None
    """What the workers must spool for it."""
    is_open = False

    def __getstate__(self) -> object:
        if self.is_open:
            raise UsageError(
                "A result cannot be pickled or copied inside its block, where it still follows "
                "the engine. Do that after the block."
            )
        return vars(self)

    def worker_options(self) -> dict[str, Any]:
        return {}

    def open(self, block: Block, files: ExitStack) -> None:
        """The workers have started. ``files`` closes when the block has ended."""

    def failure(self) -> LensError | None:
        """What went wrong in another thread. It stops the block."""
        return None

    def admit(self, request: Request) -> None:
        """Raise to refuse a request."""

    def receive(self, finished: list[Entry], waiting: list[Entry]) -> None:
        """After each sync, with the requests whose rows the workers have all delivered.

        Those ``waiting`` have no number yet, and come again as ``finished`` in their turn.
        """

    def closing(self, error: BaseException | None) -> AbstractContextManager[Any]:
        """Held around the last sync and the engine's restoring. ``error`` ended the block."""
        return nullcontext()

    def explain(self, failure: LensError) -> LensError:
        """The block's failure, with what became of these results."""
        return failure

    def warnings(self) -> list[str]:
        return []


class Block:
    """Entering starts the workers. The first failure is raised in the call that meets it."""

    def __init__(
        self,
        client: AnyClient,
        facts: ModelFacts,
        interventions: InterventionList,
        sinks: Sequence[Sink],
        revise: Revise | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        self.client, self.facts = client, facts
        self.interventions = InterventionPlan(client, facts, interventions)
        self.mark, self.ledger = secrets.token_hex(8), ledger or Ledger()
        self.is_running = self._weights_changed = False
        self.failure: LensError | None = None
        self.reported: LensError | None = None
        """The failure as the user was told of it."""
        self.lock = threading.RLock()
        """A block on a server is synced by a thread of its own, and by whoever reads it."""
        self.base_url: Callable[[dict[str, Any]], str] | None = None
        """On a server: from a request's options to the URL that has them."""
        self.as_asked: Callable[[int, Request], Request] = lambda number, request: request
        """For a job that sends more than the user's prompt: what interventions are to see."""
        self._given, self._sinks, self._revise = interventions, sinks, revise
        self._recording = next((sink.recording for sink in sinks if sink.recording), None)
        self.media = MediaNotes(describes=self._recording is not None)
        self._saw_doubled_bos = False

    def __enter__(self) -> Self:
        plans = stage_plans(self.facts, self._recording, self.interventions.edits)
        options: dict[str, Any] = {"tokens": None, "hooks": self.interventions.hooks}
        for sink in self._sinks:
            options |= sink.worker_options()
        options["compiled"] = is_covered(self.facts, plans, self._given, "ranges" in options)
        with ExitStack() as files, ExitStack() as changes:
            files.enter_context(self.client.exclusive())
            # An interrupt that was held back must still find the two stacks able to unwind.
            with deferred_interrupt():
                self.workers = self._start(plans, options, changes, files)
            self._send_saes()
            with deferred_interrupt():
                for sink in self._sinks:
                    patch(files, sink, "is_open", True)
                    sink.open(self, files)
                self.is_running, self._synced = True, time.monotonic()
                self._abort = self.client.follow(self, changes)
            self._changes, self._files = changes.pop_all(), files.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._end(error)
        finally:
            # These point back at the block, and a cycle would keep a deleted LLM in memory.
            self._abort, self._sinks, self._revise = lambda: 0, (), None

    def admit(self, request: Request, roles: Roles | None = None) -> list[EditRun]:
        self._check(request)
        number = self.ledger.next_number
        return self.interventions.runs(number, self.as_asked(number, request), roles)

    def note_served(self, request: Request, runs: list[EditRun]) -> None:
        self._check(request)
        chosen = dict.fromkeys(run[0] for run in runs)
        self.interventions.warn_of_misfits(self.ledger.next_number, request, chosen)

    def after_step(self, failure: LensError | None) -> None:
        if failure or not self.ledger.running or time.monotonic() - self._synced > SYNC_SECONDS:
            self.sync(failure)
        self.raise_failure()

    def sync(self, failure: LensError | None = None) -> None:
        """Hear from the workers, unless there is a ``failure``, and pass on finished requests."""
        with self.lock:
            if not self.failure:
                self._sync(failure)

    def sync_or_fail(self) -> None:
        try:
            self.sync()
        except Exception as error:
            self.sync(block_failure(error))
        self.raise_failure()

    def raise_failure(self) -> None:
        with self.lock:
            if report := self._report():
                raise report

    def _check(self, request: Request) -> None:
        for sink in self._sinks:
            sink.admit(request)
        if not self._saw_doubled_bos:
            self._saw_doubled_bos = warn_of_doubled_bos(
                request.prompt_ids, self.client.bos_token_id
            )

    def _start(
        self, plans: list[StagePlan], options: dict[str, Any], changes: ExitStack, files: ExitStack
    ) -> BlockHandle | ServerBlockHandle:
        client, recording = self.client, self._recording
        if isinstance(client, ServerClient):
            specs = self.interventions.specs()
            recorded = recording_spec(recording) if recording else None
            spec = BlockSpec(client.reply.id, recorded, specs, options["compiled"])
            served = client.start(spec, plans, self, files)
            offer = Offer(factors_taken(specs), recording.layout if recording else None)
            self.base_url = partial(offer.url, served.url)
            return served
        if self.interventions.edits:
            client.ask_core("zero_reused_cache")
        workers = BlockHandle(client, self.mark, plans, changes, files, **options)
        if not options["compiled"]:
            client.limit_steps(self.mark)
        return workers

    def _send_saes(self) -> None:
        recorded = self._recording.saes if self._recording else {}
        saes = {name: sae.weights for name, sae in recorded.items()} | self.interventions.saes
        for key, weights in saes.items():
            for name, offset, values in weights.pieces():
                self.workers.load_weights(key, name, offset, values.tobytes())

    def _sync(self, failure: LensError | None) -> None:
        self.failure = failure or self.workers.sync()
        self._synced = time.monotonic()
        if self.failure:
            self._abort()
        patience = WAIT_SECONDS if self.is_running and not self.failure else 0
        with self.ledger.lock:
            finished = self.ledger.take_finished(self._revise)
            waiting = self.ledger.take_waiting(self._revise, patience) if self._recording else []
        if not self._recording:
            self.ledger.live.difference_update(entry.id for entry in finished)
        if self.failure and self.interventions and not self.client.proves_requests:
            # Their rows may all be there, and their later tokens still have gone unchanged.
            finished, waiting = [], []
        for entry in finished if self.interventions else ():
            self.interventions.note_finished(entry.number, entry.request)
        for sink in self._sinks:
            sink.receive(finished, waiting)

    def _end(self, error: BaseException | None) -> None:
        self.is_running = False
        # One interrupt waits for the sinks to finish; a second one does not.
        with deferred_interrupt(), self._files as files:
            for sink in self._sinks:
                files.enter_context(sink.closing(error))
            with self._changes:
                unfinished = self._abort()
                self.sync()
                if error is None and not self.failure:
                    self._weights_changed = self.client.weights_changed()
        name = "capture" if self._recording else "block"
        if error is None:
            self.raise_failure()
            for note in self._warnings(unfinished):
                warn(note)
        elif isinstance(error, GeneratorExit):
            warn(
                f"A {name} has ended because its context manager was dropped. To go on across "
                "cells, keep it in a contextlib.ExitStack, and close that when you are done."
            )
        elif (report := self._report()) and str(error) != str(report):
            error.add_note(f"The {name} had failed too: {report}")

    def _report(self) -> LensError | None:
        """At the first failure, abort the block's requests and ask the sinks what is left."""
        if self.reported is None:
            for sink in self._sinks:
                self.failure = self.failure or sink.failure()
            if report := self.failure:
                self._abort()
                for sink in self._sinks:
                    report = sink.explain(report)
                self.reported = report
        return self.reported

    def _warnings(self, unfinished: int) -> list[str]:
        ledger, notes = self.ledger, [note for sink in self._sinks for note in sink.warnings()]
        notes += self.interventions.warnings()
        if ledger.renumbered and self.interventions.tells_requests_apart:
            moved = "to a smaller number after they were submitted, as earlier ones were aborted"
            if ledger.order == "finished":
                moved = "from their number in the order submitted, as order='finished'"
            notes.append(
                f"{ledger.renumbered} requests moved {moved}. Interventions went by the old "
                "numbers; trace.requests.interventions says what each request got."
            )
        if self._weights_changed:
            notes.append(
                "The model's weights changed inside the block, so its results may be of two "
                "models under the first one's name. Change weights between blocks."
            )
        if ledger.errored:
            notes.append(f"vLLM ended {ledger.errored} requests in error; none is stored.")
        if unfinished:
            fix = "Await them" if self.client.is_async else "Call llm.wait_for_completion()"
            notes.append(
                f"The block ended with {unfinished} unfinished requests, which were aborted. {fix} "
                "inside it to keep them."
            )
        return notes
