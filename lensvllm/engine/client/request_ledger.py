"""A block's requests: submitted, finished or aborted, and in which order.

The ledger is plain data, keyed by vLLM's internal ids. An adapter feeds it from one kind of engine.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from lensvllm.engine.client.media_notes import MediaNotes
from lensvllm.engine.protocol import EditRun
from lensvllm.errors import LensError
from lensvllm.plan.chat_roles import chat_labels
from lensvllm.plan.conversation import Chat
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.request import Request
from lensvllm.store.saved import Saved

LOST = ("abort", "error")
"""The finish reasons of requests that get no number."""
ORDERS = ("submitted", "finished")
"""The orders in which requests can be numbered."""

Revise = Callable[[Request], Request | None]
"""What to keep in place of a finished request; ``None`` drops it."""
Roles = Callable[[Request], Request]
"""Gives a chat's request its ``roles``, ``turns`` and ``parts``."""


def chat_roles(vocabulary: Vocabulary, chat: Chat | None) -> Roles | None:
    def labelled(request: Request) -> Request:
        assert chat is not None
        # Before a request has run, one token stands for all that it will generate.
        output_ids = request.output_ids if len(request.output_ids) else np.array([-1])
        labels = chat_labels(vocabulary, chat, request.prompt_ids, output_ids, request.media)
        return replace(request, **labels)

    return labelled if chat else None


@dataclass
class Entry:
    id: str
    number: int
    request: Request
    runs: list[EditRun]
    """The rows that interventions change."""
    is_finished: bool = False
    is_kept: bool | None = None
    """Decided once, when the finished request is first handed out."""
    saved: Saved = field(default_factory=dict)
    """What hooks saved of it."""
    roles: Roles | None = None


class Ledger:
    def __init__(self, order: str = "submitted", keeps_places: bool = False) -> None:
        self.order = order
        self.lock = threading.RLock()
        """An async engine's requests are submitted in one thread, and taken in another."""
        self.keeps_places = keeps_places
        """Whether an aborted request still holds up the later ones, to be run again some day."""
        self.live: set[str] = set()
        """Ids whose rows are wanted. Whoever stores a finished request discards its id."""
        self.running: dict[str, Entry] = {}
        self.submitted = 0
        self.renumbered = 0
        """How many requests did not get the number that they were submitted under."""
        self.errored = 0
        """How many requests vLLM ended with an error."""
        self._queue: deque[Entry] = deque()
        self._held_up: dict[str, tuple[float, Entry]] = {}
        """Finished requests that have not been handed out, oldest first, with the time."""
        self._numbered = self._awaited = 0
        """The number of the next request to be taken, and how many are still to get one."""
        self._prompt_index = self._after_finished_prompts = 0
        self._given_index: int | None = None

    def resume(self, next_request: int, next_prompt: int) -> None:
        """Go on from a store's numbers, before anything is submitted."""
        self._numbered, self._after_finished_prompts = next_request, next_prompt

    def number_next_prompt(self, index: int) -> None:
        """For a caller that numbers its prompts itself."""
        self._given_index = index

    @property
    def next_number(self) -> int:
        """What a request submitted now will get, unless one is lost or the order differs."""
        return self._numbered + self._awaited

    @property
    def has_finished(self) -> bool:
        if not self._queue or not self._queue[0].is_finished:
            return False
        return not self.keeps_places or self._queue[0].request.finish_reason != "abort"

    def submit(
        self, request_id: str, request: Request, runs: list[EditRun], roles: Roles | None = None
    ) -> None:
        """The ledger sets the request's ``prompt_index``. A prompt's samples come in a row."""
        if self._given_index is not None:
            self._prompt_index = self._given_index
        elif request.sample == 0:
            # Prompts that were all aborted, as in a rejected call, leave no gap behind them.
            after = self._prompt_index + 1 if self.running else self._after_finished_prompts
            self._prompt_index = after
        request = replace(request, prompt_index=self._prompt_index)
        entry = Entry(request_id, self.next_number, request, runs, roles=roles)
        self.running[request_id] = entry
        if self.order == "submitted":
            self._queue.append(entry)
        self.live.add(request_id)
        self._awaited += 1
        self.submitted += 1

    def submit_stored(self, request: Request) -> None:
        """Give its turn to a request that an earlier run left waiting in the store."""
        self._queue.append(Entry("", self.next_number, request, [], True, is_kept=True))
        self._awaited += 1

    def finish(self, request_id: str, reason: str, **output: Any) -> None:
        """``output`` has the fields of ``Request`` that are known only now."""
        with self.lock:
            entry = self.running.pop(request_id)
            entry.request = replace(entry.request, finish_reason=reason, **output)
            if entry.roles and reason not in LOST:
                entry.request = entry.roles(entry.request)
            entry.is_finished = True
            if reason in LOST:
                self._awaited -= 1
                self.errored += reason == "error"
                entry.is_kept = False
                self.live.discard(request_id)
                return
            if self.order == "finished":
                self._queue.append(entry)
            self._held_up[request_id] = time.monotonic(), entry
            after = entry.request.prompt_index + 1
            self._after_finished_prompts = max(self._after_finished_prompts, after)

    def take_finished(self, revise: Revise | None = None) -> list[Entry]:
        """The finished requests that no earlier request is holding up, numbered in order."""
        taken = []
        while self.has_finished:
            entry = self._queue.popleft()
            self._held_up.pop(entry.id, None)
            self._awaited -= entry.request.finish_reason not in LOST
            if self._keeps(entry, revise):
                self.renumbered += entry.number != self._numbered
                entry.number = self._numbered
                self._numbered += 1
                taken.append(entry)
        return taken

    def take_waiting(self, revise: Revise | None, seconds: float) -> list[Entry]:
        """Once one has been held up for so long: all that are. Their turn still comes later."""
        oldest = next(iter(self._held_up.values()), None)
        if oldest is None or time.monotonic() - oldest[0] < seconds:
            return []
        waiting, self._held_up = [entry for _, entry in self._held_up.values()], {}
        waiting.sort(key=lambda entry: (entry.request.prompt_index, entry.request.sample))
        return [entry for entry in waiting if self._keeps(entry, revise)]

    def _keeps(self, entry: Entry, revise: Revise | None) -> bool:
        if entry.is_kept is None:
            request = _with_interventions(entry) if entry.runs else entry.request
            kept = revise(request) if revise else request
            entry.request, entry.is_kept = kept or request, kept is not None
            if kept is None:
                self.live.discard(entry.id)
        return entry.is_kept


class LedgerOwner(Protocol):
    """The block, as an adapter sees it. Each of these calls may raise."""

    mark: str
    ledger: Ledger
    media: MediaNotes
    failure: LensError | None
    lock: threading.RLock
    """Held during a sync."""

    def sync(self, failure: LensError | None = None) -> None:
        """Hear from the workers, and pass on the requests that have finished by now."""

    def sync_or_fail(self) -> None:
        """Sync in a thread of its own. Whatever goes wrong fails the block, and is raised."""

    def raise_failure(self) -> None:
        """Before the engine is handed a prompt."""

    def admit(self, request: Request, roles: Roles | None = None) -> list[EditRun]:
        """Before a request is submitted. Returns the rows that its interventions change."""

    def note_served(self, request: Request, runs: list[EditRun]) -> None:
        """In the place of ``admit``, where a server has chosen the rows."""

    def after_step(self, failure: LensError | None) -> None:
        """After the ledger has heard of a step's outputs, or the step has failed."""


def _with_interventions(entry: Entry) -> Request:
    rows = entry.request.rows
    applied = {n for n, start, stop, *_ in entry.runs if 0 <= start < min(stop, rows)}
    missed = {run[0] for run in entry.runs} - applied
    return replace(entry.request, interventions=tuple(sorted(applied)), missed=tuple(missed))
