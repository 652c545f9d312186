"""Taking the requests that are sent to blocks through an API server's engine.

Each is admitted by the first engine core before it runs. Its last output is held until that core
knows of its end, so a request that has returned was changed as asked, and is in the trace.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from typing import Any

import numpy as np
from msgspec import msgpack

from lensvllm.engine.api_server.cores import HOME, Cores
from lensvllm.engine.client.chat_templates import ChatTemplates, Rendered, chat_of
from lensvllm.engine.client.media_notes import MediaNotes, MediaReader
from lensvllm.engine.client.output_tracker import OutputTracker, as_request
from lensvllm.engine.client.request_ledger import LOST
from lensvllm.engine.monkeypatch import require, wrap
from lensvllm.engine.protocol import RequestPlan, mark_of, mark_request
from lensvllm.engine.rpc import block_failure
from lensvllm.engine.server_messages import Array, Finished, Submitted, status_of
from lensvllm.errors import LensError, UsageError
from lensvllm.plan.conversation import Chat
from lensvllm.store.request import Request

_FIELDS = ("sample", "prompt", "lora", "settings", "api_id", "media", "thumbnails")
_ENCODER = msgpack.Encoder(enc_hook=repr)


class ApiCall(ABC):
    """One HTTP request to a block's URL. It may make several requests of the engine."""

    key: str
    mark: str
    needs_chats: bool
    settles: bool
    """Whether the workers must be heard before a reply."""
    label_kinds: dict[str, str]

    def __init__(self, records: bool) -> None:
        self.media = MediaNotes(describes=records)
        self.failure: LensError | None = None
        self.admitted = self.ended = 0
        self.chats: Rendered = []

    @abstractmethod
    def prepare(
        self, request: Request, salt: str | None, chat: Chat | None
    ) -> tuple[Request, RequestPlan, str | None]:
        """What to store, what the workers get, and the salt for the prefix cache. May raise."""

    @abstractmethod
    def reserve(self, request: Request, entry: bytes) -> int:
        """What the request's prompt adds to the spools. Raises if the call has grown too large."""

    @abstractmethod
    def add_scores(self, request: Request, stages: list[dict[str, Any]]) -> None:
        """For a finished request that wants them: what each pipeline stage kept."""


current_call: ContextVar[ApiCall | None] = ContextVar("current_call", default=None)


@dataclass
class _Sequence:
    """One sample of one prompt."""

    id: str
    call: ApiCall
    request: Request
    wants_scores: bool
    entry: bytes
    spool_bytes: int
    is_known: bool = False
    """Whether the core has been told of it."""


@dataclass
class _Ended:
    """What one block has to tell the cores, and the outputs that wait for that."""

    sequences: list[_Sequence] = field(default_factory=list)
    outputs: list[tuple[ApiCall, Any, Any]] = field(default_factory=list)


class ServedRequests:
    """It stays on the engine for good. A request of no block only has its marks looked for."""

    def __init__(self, cores: Cores) -> None:
        self._cores, engine, undo = cores, cores.engine, ExitStack()
        require(engine, "engine_core.add_request_async", "renderer.render_chat_async")
        self._processor, self._tracker = engine.output_processor, OutputTracker(engine, undo)
        self._templates = ChatTemplates(engine)
        MediaReader(engine.renderer, undo, lambda: getattr(current_call.get(), "media", None))
        self._new: list[_Sequence] = []
        """The samples of the prompt that is being added. vLLM sends it before it awaits again."""
        self._ended: dict[str, _Ended] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        wrap(undo, engine, "add_request", self._add_prompt)
        wrap(undo, engine.renderer, "render_chat_async", self._render)
        wrap(undo, self._processor, "add_request", self._note_request)
        wrap(undo, engine.engine_core, "add_request_async", self._send)

    async def _add_prompt(
        self, original: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            if mark_of(params) is not None:
                raise UsageError(
                    "The key 'lensvllm' of vllm_xargs is for the server's own use. Send options in "
                    "a field 'lensvllm' of the body, to a block's base_url."
                )
            return await original(request_id, prompt, params, *args, **kwargs)
        except LensError as error:
            raise _for_vllm(current_call.get(), error) from None

    async def _render(self, original: Any, chats: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := current_call.get()) is None or not call.needs_chats:
            return await original(chats, *args, **kwargs)
        result, rendered = await self._templates.render_async(original, chats, *args, **kwargs)
        call.chats += rendered
        return result

    def _note_request(
        self,
        original: Any,
        request: Any,
        text: Any,
        parent: Any = None,
        sample: int = 0,
        queue: Any = None,
    ) -> None:
        if (call := current_call.get()) is None:
            original(request, text, parent, sample, queue)
            return
        noted = as_request(request, text, parent, sample, str(request.external_req_id), call.media)
        chat = chat_of(call.chats, request.prompt_token_ids)
        noted, targets, salt = call.prepare(noted, request.cache_salt, chat)
        submitted = Submitted(
            request.request_id,
            Array.of(noted.prompt_ids),
            {name: getattr(noted, name) for name in _FIELDS},
            list(targets.runs),
            chat,
        )
        entry = _ENCODER.encode(submitted)
        size = call.reserve(noted, entry)
        sequence = _Sequence(submitted.id, call, noted, targets.wants_scores, entry, size)
        mark_request(request, call.mark, targets, salt)
        watched = self._tracker.watched(queue, partial(self._hold, call, queue))
        original(request, text, parent, sample, watched)
        report = partial(self._note_end, sequence)
        self._tracker.track((queue.request_id, sample), request, parent, report)
        self._new = [*(self._new if sample else ()), sequence]

    async def _send(self, original: Any, request: Any) -> None:
        if self._new and self._new[0].id == request.request_id:
            new, self._new = self._new, []
            try:
                await asyncio.shield(self._start(self._admit(new)))
            except BaseException:
                # vLLM cleans up after several samples, and not after one.
                if len(new) == 1:
                    self._processor.abort_requests([request.request_id], internal=True)
                raise
            if request.request_id not in self._processor.request_states:
                return
        await original(request)

    async def _admit(self, new: list[_Sequence]) -> None:
        call, entries, size = new[0].call, [s.entry for s in new], sum(s.spool_bytes for s in new)
        for sequence in new:
            sequence.is_known, sequence.entry = True, b""
        try:
            arguments = {"entries": entries, "spool_bytes": size, "label_kinds": call.label_kinds}
            await self._cores.call(HOME, "admit", key=call.key, **arguments)
        except LensError:
            for sequence in new:
                sequence.is_known = False
            raise
        call.admitted += len(new)

    def _note_end(self, sequence: _Sequence, reason: str, **output: Any) -> None:
        sequence.request = replace(sequence.request, finish_reason=reason, **output)
        self._waiting(sequence.call).sequences.append(sequence)

    def _hold(self, call: ApiCall, queue: Any, output: Any) -> None:
        self._waiting(call).outputs.append((call, queue, output))

    def _waiting(self, call: ApiCall) -> _Ended:
        """What ends in one step is reported in one call."""
        if call.key not in self._ended:
            self._ended[call.key] = _Ended()
            self._start(self._release(call.key))
        return self._ended[call.key]

    async def _release(self, key: str) -> None:
        ended, failure = self._ended.pop(key), None
        try:
            if known := [sequence for sequence in ended.sequences if sequence.is_known]:
                await self._report(key, known)
        except LensError as error:
            failure = error
        except Exception as error:
            failure = block_failure(error)
        for sequence in ended.sequences:
            sequence.call.failure = sequence.call.failure or failure
        for call, queue, output in ended.outputs:
            queue.put(_for_vllm(call, call.failure) if call.failure else output)

    async def _report(self, key: str, sequences: list[_Sequence]) -> None:
        settles = any(sequence.call.settles for sequence in sequences)
        scored = [sequence for sequence in sequences if sequence.wants_scores]
        finish = partial(self._cores.call, key=key, settles=settles, scored=[s.id for s in scored])
        others = (finish(rank, "finish", entries=[]) for rank in self._cores.ranks[1:])
        by_engine = await asyncio.gather(*others)
        entries = [msgpack.encode(_as_finished(sequence)) for sequence in sequences]
        by_engine.append(await finish(HOME, "finish", entries=entries))
        for sequence in scored:
            if sequence.request.finish_reason not in LOST:
                kept = [s[sequence.id] for stages in by_engine for s in stages if sequence.id in s]
                sequence.call.add_scores(sequence.request, kept)
        for sequence in sequences:
            sequence.call.ended += 1

    def _start(self, coroutine: Any) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task


def _as_finished(sequence: _Sequence) -> Finished:
    request = sequence.request
    ids = np.asarray(request.output_ids).tolist()
    return Finished(sequence.id, request.finish_reason, ids, request.output)


def _for_vllm(call: ApiCall | None, error: LensError) -> Exception:
    """The same error, as one that vLLM's handlers pass on with its message and its status."""
    from vllm.exceptions import GracefulHTTPError

    if call:
        call.failure = call.failure or error
    return GracefulHTTPError(str(error), HTTPStatus(status_of(error)))  # type: ignore[no-any-return]
