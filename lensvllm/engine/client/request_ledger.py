"""A block's requests: submitted, finished or aborted, and in which order.

The ledger is plain data, keyed by vLLM's internal ids. An adapter feeds it from one kind of engine.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from lensvllm.engine.protocol import EditRun
from lensvllm.errors import LensError
from lensvllm.store.request import Request

LOST = ("abort", "error")
"""The finish reasons of requests that get no number."""

Revise = Callable[[Request], Request | None]
"""What to keep in place of a finished request; ``None`` drops it."""


@dataclass
class Entry:
    id: str
    number: int
    request: Request
    runs: list[EditRun]
    """The rows that interventions change."""
    is_finished: bool = False


class Ledger:
    def __init__(self) -> None:
        self.live: set[str] = set()
        """Ids whose rows are wanted. Whoever stores a finished request discards its id."""
        self.running: dict[str, Entry] = {}
        self.submitted = 0
        self.renumbered = 0
        """How many requests moved up after they were submitted, since earlier ones were lost."""
        self.errored = 0
        """How many requests vLLM ended with an error."""
        self._queue: deque[Entry] = deque()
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
        """What a request submitted now will get, unless an earlier one is lost."""
        return self._numbered + self._awaited

    @property
    def has_finished(self) -> bool:
        return bool(self._queue) and self._queue[0].is_finished

    def submit(self, request_id: str, request: Request, runs: list[EditRun]) -> None:
        """The ledger sets the request's ``prompt_index``. A prompt's samples come in a row."""
        if self._given_index is not None:
            self._prompt_index = self._given_index
        elif request.sample == 0:
            # Prompts that were all aborted, as in a rejected call, leave no gap behind them.
            after = self._prompt_index + 1 if self.running else self._after_finished_prompts
            self._prompt_index = after
        request = replace(request, prompt_index=self._prompt_index)
        self._queue.append(entry := Entry(request_id, self.next_number, request, runs))
        self.running[request_id] = entry
        self.live.add(request_id)
        self._awaited += 1
        self.submitted += 1

    def finish(self, request_id: str, reason: str, **output: Any) -> None:
        """``output`` has the fields of ``Request`` that are known only now."""
        entry = self.running.pop(request_id)
        entry.request = replace(entry.request, finish_reason=reason, **output)
        entry.is_finished = True
        if reason in LOST:
            self._awaited -= 1
        else:
            after = entry.request.prompt_index + 1
            self._after_finished_prompts = max(self._after_finished_prompts, after)

    def take_finished(self, revise: Revise | None = None) -> list[Entry]:
        """The finished requests that no earlier request is holding up, in the order submitted."""
        taken = []
        while self.has_finished:
            entry, kept = self._queue.popleft(), None
            if entry.request.finish_reason in LOST:
                self.errored += entry.request.finish_reason == "error"
            else:
                self._awaited -= 1
                kept = _with_interventions(entry) if entry.runs else entry.request
                kept = revise(kept) if revise else kept
            if kept is None:
                self.live.discard(entry.id)
                continue
            self.renumbered += entry.number != self._numbered
            entry.number, entry.request = self._numbered, kept
            self._numbered += 1
            taken.append(entry)
        return taken


class LedgerOwner(Protocol):
    """The block, as an adapter sees it. Each of these calls may raise."""

    mark: str
    ledger: Ledger

    def raise_failure(self) -> None:
        """Before the engine is handed a prompt."""

    def admit(self, request: Request) -> list[EditRun]:
        """Before a request is marked and submitted. Returns the rows to change."""

    def after_step(self, failure: LensError | None) -> None:
        """After the ledger has heard of a step's outputs, or the step has failed."""


def _with_interventions(entry: Entry) -> Request:
    rows = entry.request.rows
    applied = {n for n, start, stop, *_ in entry.runs if 0 <= start < min(stop, rows)}
    missed = {run[0] for run in entry.runs} - applied
    return replace(entry.request, interventions=tuple(sorted(applied)), missed=tuple(missed))
