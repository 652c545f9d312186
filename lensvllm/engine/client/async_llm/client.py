"""The client of an ``AsyncLLM``. It is called in the block's thread, and talks through the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lensvllm.engine.client.async_llm.block_thread import BlockThread
from lensvllm.engine.client.async_llm.ledger_adapter import AsyncAdapter
from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.client.request_ledger import LedgerOwner
from lensvllm.engine.monkeypatch import require, wrap
from lensvllm.engine.protocol import mark_request
from lensvllm.engine.rpc import METHOD, EngineLostError, lost_engine
from lensvllm.errors import LensError


class AsyncClient(EngineClient):
    is_async = True

    def __init__(self, engine: Any, thread: BlockThread) -> None:
        require(engine, "collective_rpc", "add_request", "abort", "errored")
        require(engine, "engine_core.call_utility_async")
        super().__init__(engine)
        self._thread = thread
        self._submitting = asyncio.Lock()
        self._routing: dict[str, int] = {}
        """The arguments that send a request to this client's engine."""

    @property
    def can_wait_here(self) -> bool:
        return not self._thread.is_in_loop

    def is_sleeping(self) -> bool:
        return bool(self._wait(self.engine.is_sleeping))

    def supported_tasks(self) -> Sequence[str]:
        return tuple(self._wait(self.engine.get_supported_tasks))

    def run_alone(self, mark: str, prompt: Any, params: Any) -> None:
        name = f"lensvllm-{mark}"

        def add(original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
            if request.external_req_id == name:
                mark_request(request, mark)
            original(request, *args, **kwargs)

        async def run() -> None:
            with ExitStack() as undo:
                wrap(undo, self.engine.output_processor, "add_request", add)
                outputs = await self._add(name, prompt, params)
            await _to_the_end(outputs)

        self.ask_core("schedule_alone", mark=mark)
        self._wait(run)

    def run(self, prompts: Sequence[Any], params: Any) -> None:
        async def run() -> None:
            given = ({"type": "token", **prompt} for prompt in prompts)
            for outputs in [await self._add("lensvllm", prompt, params) for prompt in given]:
                await _to_the_end(outputs)

        self._thread.serve_during(unless_it_dies, self.engine, run)

    def follow(self, block: LedgerOwner, undo: ExitStack) -> Callable[[], int]:
        async def start() -> AsyncAdapter:
            return AsyncAdapter(self.engine, block, self._thread, self._submitting)

        def abort() -> int:
            try:
                return int(self._wait(adapter.abort))
            except EngineLostError:
                return adapter.forget()

        def close() -> None:
            try:
                self._wait(adapter.close)
            except EngineLostError:
                adapter.changes.close()

        adapter = self._thread.in_loop(start)
        undo.callback(close)
        return abort

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The block's new requests wait. The engine is others' too, so it runs on."""

        async def release() -> None:
            self._submitting.release()

        self._wait(self._submitting.acquire)
        try:
            yield
        finally:
            self._thread.in_loop(release)

    def _call_workers(self, operation: str, arguments: dict[str, Any]) -> list[Any]:
        return list(self._wait(self.engine.collective_rpc, METHOD, None, (operation, arguments)))

    def _call_core(self, operation: str, arguments: dict[str, Any]) -> Any:
        return self._wait(self.engine.engine_core.call_utility_async, METHOD, operation, arguments)

    def _wait(self, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        return self._thread.in_loop(unless_it_dies, self.engine, function, *args)

    async def _add(self, name: str, prompt: Any, params: Any) -> Any:
        return await self.engine.add_request(name, prompt, params, **self._routing)


async def unless_it_dies(engine: Any, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """vLLM would wait for ever for the reply of a core that dies during the call."""
    call = asyncio.ensure_future(function(*args))
    try:
        while not (await asyncio.wait([call], timeout=0.2))[0]:
            if engine.errored:
                raise ConnectionError("the engine core, or its first event loop, has ended")
        return call.result()
    except LensError:
        raise
    except Exception as error:
        raise lost_engine(error) from error
    finally:
        call.cancel()


async def _to_the_end(outputs: Any) -> None:
    while not (await outputs.get()).finished:
        pass
