"""What ``capture`` and ``intervene`` return: one block, for ``with`` or ``async with``."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, Generic, ParamSpec, TypeVar

from lensvllm.engine.client.async_llm.block_thread import BlockThread
from lensvllm.errors import UsageError, postponed_warnings

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def block_context(function: Callable[P, Iterator[T]]) -> Callable[P, BlockContext[T]]:
    """Like ``contextlib.contextmanager``."""
    make = contextmanager(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> BlockContext[T]:
        return BlockContext(make(*args, **kwargs))

    return call


class BlockContext(Generic[T]):
    """Under ``async with``, the same code runs in a thread of the block's own."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._entered = manager, ExitStack()
        self._thread: BlockThread | None = None
        self._is_used = False

    def __call__(self, function: F) -> F:
        return self._manager(function)  # type: ignore[no-any-return]

    def __enter__(self) -> T:
        self._use()
        return self._manager.__enter__()  # type: ignore[no-any-return]

    def __exit__(self, *exception: Any) -> None:
        self._manager.__exit__(*exception)

    async def __aenter__(self) -> T:
        self._use()
        self._thread = thread = BlockThread()
        try:
            entering = thread.submit(partial(self._entered.enter_context, self._manager))
            result: T = await asyncio.wrap_future(entering)
            thread.give_warnings()
        except BaseException as error:
            await self.__aexit__(type(error), error, error.__traceback__)
            raise
        return result

    async def __aexit__(self, *exception: Any) -> None:
        thread = self._thread
        assert thread
        left = asyncio.wrap_future(self._leave(*exception))
        try:
            await asyncio.shield(left)
        except asyncio.CancelledError:
            # One cancellation waits for the store. After a second, the thread goes on alone.
            await asyncio.wait([left])
            raise
        finally:
            thread.give_warnings()

    def __del__(self) -> None:
        if self._thread:
            self._thread.submit(partial(postponed_warnings.set, None))
            self._leave(GeneratorExit, GeneratorExit(), None)

    def _use(self) -> None:
        if self._is_used:
            raise UsageError("A block can be entered only once. Call its function again.")
        self._is_used = True

    def _leave(self, *exception: Any) -> Future[Any]:
        thread, self._thread = self._thread, None
        assert thread
        left = thread.submit(partial(self._entered.__exit__, *exception))
        thread.stop()
        return left
