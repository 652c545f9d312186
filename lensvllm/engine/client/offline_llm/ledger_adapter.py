"""Following requests through the client: submitted, aborted, finished, and in which order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.offline_llm.chat_roles import ChatWatch
from lensvllm.engine.client.offline_llm.client import Client, lost_engine
from lensvllm.engine.client.request_settings import request_settings
from lensvllm.engine.marks import mark_request
from lensvllm.engine.monkeypatch import wrap
from lensvllm.errors import LensError, UnsupportedError, UsageError
from lensvllm.plan.edits import EditRun
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.request import Request


@dataclass
class _Sequence:
    id: str
    key: tuple[str, int]
    """How outputs name it: the external request id, and the sample."""
    request: Request
    in_deltas: bool
    label: Callable[[Request], Request] | None
    number: int
    runs: list[EditRun]
    output_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


class Watch:
    def __init__(self, client: Client, mark: str, vocabulary: Vocabulary) -> None:
        self.live: set[str] = set()
        """Ids whose rows are wanted. Whoever takes a finished request discards its id."""
        self.next_prompt = 0
        """The index after that of the last prompt that finished."""
        self.next_request = 0
        """The number of the next request to be taken."""
        self.aim: Callable[[int, int], list[EditRun]] | None = None
        """From a request's number and its prompt's length to the rows that are to be changed."""
        self.renumbered = 0
        """How many requests moved up after they were submitted, since earlier ones were lost."""
        self.errored = 0
        """How many requests vLLM ended with an error."""
        self.given_index: int | None = None
        """Set by a caller that numbers its prompts itself, before it submits each."""
        self.revise: Callable[[Request], Request | None] = lambda request: request
        """What to store in place of a finished request; ``None`` drops it."""
        self._client, self._mark = client, mark
        self._chat = ChatWatch(vocabulary)
        self._queue: deque[_Sequence] = deque()
        self._running: dict[tuple[str, int], _Sequence] = {}
        self._by_id: dict[str, _Sequence] = {}
        self._prompt_index = -1
        self._awaited = 0
        """How many of the queue are still to get a number."""
        self._label: Callable[[Request], Request] | None = None

    def install(
        self,
        undo: ExitStack,
        before_request: Callable[[], None],
        after_step: Callable[[LensError | None], None],
    ) -> None:
        """``after_step`` is given the error of a step that failed, and may raise."""
        llm, engine = self._client.llm, self._client.engine

        def add_request(original: Any, *args: Any, **kwargs: Any) -> Any:
            before_request()
            with deferred_interrupt():
                return original(*args, **kwargs)

        def step(original: Any) -> Any:
            with deferred_interrupt():
                try:
                    outputs = original()
                except Exception as error:
                    lost = lost_engine(error)
                    lost.__cause__ = error
                    after_step(lost)
                    raise
                self._note_outputs(outputs)
                after_step(None)
                return outputs

        wrap(undo, engine, "add_request", add_request)
        wrap(undo, engine, "step", step)
        wrap(undo, engine.output_processor, "add_request", self._note_request)
        wrap(undo, engine.output_processor, "abort_requests", self._note_abort)
        if hasattr(llm, "beam_search"):
            wrap(undo, llm, "beam_search", _refuse_beam_search)
        self._chat.install(undo, llm)

    @property
    def unfinished(self) -> int:
        return len(self._running)

    @property
    def has_finished(self) -> bool:
        return bool(self._queue) and self._queue[0].finish_reason is not None

    def take_finished(self) -> list[tuple[str, Request]]:
        """The finished requests that no earlier request is holding up, in the order submitted."""
        finished = []
        while self.has_finished:
            sequence = self._queue.popleft()
            if sequence.finish_reason in ("abort", "error"):
                self.errored += sequence.finish_reason == "error"
                self.live.discard(sequence.id)
                continue
            self._awaited -= 1
            request = replace(
                sequence.request,
                output_ids=np.array(sequence.output_ids, np.int32),
                output=sequence.text if sequence.request.settings.get("detokenize", True) else None,
                finish_reason=str(sequence.finish_reason),
            )
            request = _with_interventions(request, sequence.runs) if sequence.runs else request
            if revised := self.revise(sequence.label(request) if sequence.label else request):
                finished.append((sequence.id, revised))
                self.renumbered += sequence.number != self.next_request
                self.next_request += 1
            else:
                self.live.discard(sequence.id)
        return finished

    def _note_request(
        self, original: Any, request: Any, text: Any, parent: Any = None, sample: int = 0
    ) -> None:
        if request.prompt_embeds is not None or request.prompt_token_ids is None:
            raise UnsupportedError(
                "lensvllm cannot record prompt embeddings (prompt_embeds): their rows have no "
                "token ids to be checked against. Pass text or prompt_token_ids."
            )
        key = request.external_req_id, sample
        if key in self._running:
            raise UsageError(f"Two unfinished requests have the id {key[0]!r}. Make ids unique.")
        number = self.next_request + self._awaited
        runs = self.aim(number, len(request.prompt_token_ids)) if self.aim else []
        if sample == 0:
            # Prompts that were all aborted, as in a rejected call, leave no gap behind them.
            self._prompt_index = self._prompt_index + 1 if self._running else self.next_prompt
            if self.given_index is not None:
                self._prompt_index = self.given_index
            self._label = self._chat.labeller(request.prompt_token_ids)
        params = request.params
        sequence = _Sequence(
            request.request_id,
            key,
            Request(
                np.array(request.prompt_token_ids, np.int32),
                np.empty(0, np.int32),
                prompt_index=self._prompt_index,
                sample=sample,
                prompt=text,
                lora=request.lora_request.lora_name if request.lora_request else "",
                settings=request_settings(params) | ({"n": parent.n} if parent else {}),
            ),
            in_deltas=params.output_kind.name == "DELTA",
            label=self._label,
            number=number,
            runs=runs,
        )
        mark_request(request, self._mark, (number, runs))
        original(request, text, parent, sample)
        self.live.add(sequence.id)
        self._queue.append(sequence)
        self._awaited += 1
        self._running[key] = self._by_id[sequence.id] = sequence

    def _note_abort(self, original: Any, *args: Any, **kwargs: Any) -> list[str]:
        aborted: list[str] = original(*args, **kwargs)
        externals = {self._by_id[i].key[0] for i in aborted if i in self._by_id}
        # Samples that finished before their siblings were aborted are never reported.
        for key in [key for key in self._running if key[0] in externals]:
            sequence = self._running[key]
            if sequence.id not in self._client.engine.output_processor.request_states:
                self._finish(sequence, "abort")
        return aborted

    def _note_outputs(self, outputs: list[Any]) -> None:
        for output in outputs:
            if not isinstance(output.outputs, list):
                if output.finished and (sequence := self._running.get((output.request_id, 0))):
                    self._finish(sequence, "error" if getattr(output, "error", None) else "pooled")
                continue
            for completion in output.outputs:
                if sequence := self._running.get((output.request_id, completion.index)):
                    if not sequence.in_deltas:
                        sequence.output_ids, sequence.text = [], ""
                    sequence.output_ids += completion.token_ids
                    sequence.text += completion.text
                    if completion.finish_reason is not None:
                        self._finish(sequence, completion.finish_reason)

    def _finish(self, sequence: _Sequence, reason: str) -> None:
        sequence.finish_reason = reason
        del self._running[sequence.key], self._by_id[sequence.id]
        if reason in ("abort", "error"):
            self._awaited -= 1
        else:
            self.next_prompt = max(self.next_prompt, sequence.request.prompt_index + 1)

    def abandon(self) -> None:
        """Abort every unfinished request, even if the engine is past hearing of it."""
        self._client.abort_all()
        for sequence in list(self._running.values()):
            self._finish(sequence, "abort")


def _with_interventions(request: Request, runs: list[EditRun]) -> Request:
    applied = {n for n, start, stop, *_ in runs if 0 <= start < min(stop, request.rows)}
    missed = {run[0] for run in runs} - applied
    return replace(request, interventions=tuple(sorted(applied)), missed=tuple(missed))


def _refuse_beam_search(original: Any, *args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "lensvllm cannot follow beam search, which sends a new request for each beam at every "
        "step. Search outside the block, then capture the beams' token ids as prompts."
    )
