"""An API server's way to its engine cores, of which data parallelism gives it several."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from lensvllm.engine.client.async_llm.block_thread import BlockThread
from lensvllm.engine.client.async_llm.client import AsyncClient, unless_it_dies
from lensvllm.engine.client.support_checks import check_server_settings
from lensvllm.engine.monkeypatch import require
from lensvllm.engine.rpc import METHOD, unwrap

HOME = 0
"""The engine that keeps the blocks' lists of requests."""
_SHARE = 0.25
"""Of a busy engine's time: the most that the calls of all notebooks take."""


class Cores:
    """Its calls are the operations of ``worker/served_blocks.py``."""

    def __init__(self, engine: Any) -> None:
        require(engine, "engine_core.core_engines", "engine_core._call_utility_async")
        require(engine, "_client_count")
        self.engine = engine
        self.ranks = range(len(engine.engine_core.core_engines))
        self._turns = [asyncio.Lock() for _ in self.ranks]
        self._rested = [0.0 for _ in self.ranks]

    async def call(self, rank: int, name: str, /, **arguments: Any) -> Any:
        return (await self._served(rank, name, arguments))[0]

    async def paced(self, rank: int, name: str, /, **arguments: Any) -> Any:
        """A core takes no step while it has calls to answer, so long ones wait their turn."""
        async with self._turns[rank]:
            await asyncio.sleep(self._rested[rank] - time.monotonic())
            result, seconds = await self._served(rank, name, arguments)
            share = _SHARE / self.engine._client_count
            self._rested[rank] = time.monotonic() + seconds * (1 / share - 1)
        return result

    async def each(self, name: str, /, **arguments: Any) -> list[Any]:
        return await asyncio.gather(*(self.call(rank, name, **arguments) for rank in self.ranks))

    @asynccontextmanager
    async def claimed(self) -> AsyncIterator[None]:
        """Be the only API server that examines or compiles the model."""
        while not await self.call(HOME, "claim"):
            await asyncio.sleep(0.2)
        try:
            yield
        finally:
            await self.call(HOME, "claim", releases=True)

    async def utility(self, rank: int, operation: str, arguments: dict[str, Any]) -> Any:
        core = self.engine.engine_core
        call = partial(core._call_utility_async, engine=core.core_engines[rank])
        return await unless_it_dies(self.engine, call, METHOD, operation, arguments)

    async def _served(self, rank: int, name: str, arguments: dict[str, Any]) -> list[Any]:
        reply = await self.utility(rank, "served", {"name": name, "arguments": arguments})
        return list(unwrap(reply, "The engine core"))


class CoreClient(AsyncClient):
    """The client of one of a server's engines, for what is done before blocks open."""

    _check_settings = staticmethod(check_server_settings)

    def __init__(self, cores: Cores, rank: int, thread: BlockThread) -> None:
        super().__init__(cores.engine, thread)
        self._cores, self._rank = cores, rank
        self._routing = {"data_parallel_rank": rank} if len(cores.ranks) > 1 else {}

    def _call_workers(self, operation: str, arguments: dict[str, Any]) -> list[Any]:
        call = partial(self._cores.paced, operation=operation, arguments=arguments)
        return list(self._thread.in_loop(call, self._rank, "workers"))

    def _call_core(self, operation: str, arguments: dict[str, Any]) -> Any:
        return self._thread.in_loop(self._cores.utility, self._rank, operation, arguments)
