"""Feeding a block's ledger from an ``AsyncLLM``. This runs in the event loop.

A request's last output is held until the workers have reported on its steps. So a request whose
change failed raises, and one that has returned is in the trace.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from lensvllm.engine.client.async_llm.block_thread import BlockThread
from lensvllm.engine.client.ledger_adapter import LedgerAdapter
from lensvllm.engine.client.request_ledger import LOST, LedgerOwner
from lensvllm.engine.monkeypatch import wrap
from lensvllm.errors import LensError, UnsupportedError, UsageError
from lensvllm.plan.arguments import require_valid_texts

_LONGEST_GAP, _SHORTEST_GAP = 1.0, 0.02
"""Seconds between two syncs while requests run. A request's end asks for one."""

_submitter: ContextVar[AsyncAdapter | None] = ContextVar("submitter", default=None)


class AsyncAdapter(LedgerAdapter):
    """Every request that starts before ``abort`` belongs to the block."""

    def __init__(
        self, engine: Any, block: LedgerOwner, thread: BlockThread, submitting: asyncio.Lock
    ) -> None:
        """``submitting`` is held for each request in turn, so they are numbered as they began."""
        self.changes = ExitStack()
        super().__init__(engine, block, self.changes)
        self._thread, self._submitting = thread, submitting
        self._is_open = True
        self._error: LensError | None = None
        self._finished: list[Callable[[], None]] = []
        """What the ledger is to hear before the next sync, since its rows come with that."""
        self._held: list[tuple[Any, Any]] = []
        self._wake = asyncio.Event()
        wrap(self.changes, engine, "add_request", self._add_prompt)
        wrap(self.changes, engine.output_processor, "add_request", self._note_request)
        self._syncing = asyncio.create_task(self._keep_syncing())

    async def abort(self) -> int:
        self._is_open = False
        self._tell_ledger()
        unfinished = self._tracker.unfinished.values()
        count, ids = len(unfinished), {one.parent_id or one.request_id for one in unfinished}
        if ids:
            await self._engine.abort(ids, internal=True)
        return max(count, self.forget())

    def forget(self) -> int:
        """Give up the unfinished requests, without the engine."""
        self._is_open = False
        return self._tracker.forget()

    async def close(self) -> None:
        """After ``abort`` and the last sync."""
        self._syncing.cancel()
        self._release(len(self._held))
        # A prompt that is still being tokenized must be refused, or it would run unchanged.
        async with self._submitting:
            self.changes.close()

    async def _add_prompt(
        self, original: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_open and not self._block.failure:
            return await original(request_id, prompt, *args, **kwargs)
        async with self._submitting:
            token = _submitter.set(self)
            try:
                self._require_open()
                _require_whole_prompt(prompt)
                return await original(request_id, prompt, *args, **kwargs)
            except LensError as error:
                raise _for_the_caller(error) from error.__cause__
            finally:
                _submitter.reset(token)

    def _require_open(self) -> None:
        if failure := self._error or self._block.failure:
            raise failure
        if not self._is_open:
            raise UsageError(
                "The block ended before this request reached the engine. Await it inside the block."
            )

    def _note_request(
        self,
        original: Any,
        request: Any,
        text: Any,
        parent: Any = None,
        sample: int = 0,
        queue: Any = None,
    ) -> None:
        if _submitter.get() is not self:
            original(request, text, parent, sample, queue)
            return
        self._require_open()
        watched = self._tracker.watched(queue, partial(self._hold, queue))
        add = partial(original, request, text, parent, sample, watched)
        key, api_id = (queue.request_id, sample), str(request.external_req_id)
        self._submit(add, key, request, text, parent, api_id=api_id)

    def _hold(self, queue: Any, output: Any) -> None:
        self._held.append((queue, output))
        self._wake.set()

    def _report(self, request_id: str, reason: str, **output: Any) -> None:
        report = partial(super()._report, request_id, reason, **output)
        if reason in LOST:
            report()
        else:
            self._finished.append(report)

    def _tell_ledger(self) -> None:
        reports, self._finished = self._finished, []
        for report in reports:
            report()

    async def _keep_syncing(self) -> None:
        while self._error is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GAP):
                    await self._wake.wait()
            if not (self._wake.is_set() or self._ledger.running):
                continue
            self._wake.clear()
            self._tell_ledger()
            count = len(self._held)
            try:
                await asyncio.wrap_future(self._thread.submit(self._block.sync_or_fail))
            except LensError as error:
                self._error, count = error, len(self._held)
            self._release(count)
            if self._ledger.running:
                await asyncio.sleep(_SHORTEST_GAP)

    def _release(self, count: int) -> None:
        released, self._held = self._held[:count], self._held[count:]
        failure = self._error or self._block.failure
        for queue, output in released:
            queue.put(_for_the_caller(failure) if failure else output)


def _require_whole_prompt(prompt: Any) -> None:
    if isinstance(prompt, AsyncGenerator):
        raise UnsupportedError(
            "lensvllm cannot follow streaming input, which changes a request's prompt as it runs. "
            "Give the whole prompt at once. Outputs may be streamed."
        )
    require_valid_texts(prompt, "A prompt")


def _for_the_caller(error: LensError) -> LensError:
    """The same error, as one that ``generate`` passes on. It hides the message of any other."""
    kind: type = type(error)
    passed = _client_error(kind)(str(error))
    passed.__cause__ = error.__cause__
    return passed


@cache
def _client_error(kind: type) -> type[LensError]:
    from vllm.exceptions import VLLMClientError

    return type(kind.__name__, (kind, VLLMClientError), {"__module__": kind.__module__})
