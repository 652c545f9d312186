"""The thread in which a block does all that waits, so that its event loop never has to."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from lensvllm.engine.rpc import EngineLostError
from lensvllm.errors import postponed_warnings, warn

T = TypeVar("T")

current_thread: ContextVar[BlockThread | None] = ContextVar("block_thread", default=None)


class BlockThread:
    """Make it in the loop. It runs jobs in turn.

    An executor's thread would keep Python from exiting while a job waits for a stopped loop.
    """

    def __init__(self) -> None:
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.current_thread()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._warnings: list[str] = []
        context = copy_context()
        threading.Thread(
            target=context.run, args=(self._serve,), name="lensvllm-block", daemon=True
        ).start()

    @property
    def is_in_loop(self) -> bool:
        return threading.current_thread() is self._loop_thread

    def submit(self, job: Callable[[], T]) -> futures.Future[T]:
        self._jobs.put((job, done := futures.Future[T]()))
        return done

    def stop(self) -> None:
        """After the jobs so far. Later ones never run."""
        self._jobs.put(None)

    def give_warnings(self) -> None:
        """In the user's task: those of the jobs so far."""
        while self._warnings:
            warn(self._warnings.pop(0))

    def in_loop(self, function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """From any other thread: have the loop await a call, and wait for its result."""
        assert not self.is_in_loop
        if not self._loop.is_closed():
            done = asyncio.run_coroutine_threadsafe(function(*args), self._loop)
            while not futures.wait([done], 0.2).done and not self._loop.is_closed():
                pass
            if done.done() and not done.cancelled():
                return done.result()
        raise EngineLostError(
            "The engine's event loop ended inside the block. Leave the block first: an AsyncLLM "
            "lives only as long as the loop that it first ran in."
        )

    def serve_during(self, function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        """Like ``in_loop``, in a job: for a call that itself waits for later jobs."""
        done = asyncio.run_coroutine_threadsafe(function(*args), self._loop)
        done.add_done_callback(lambda _: self.submit(lambda: None))
        while not done.done() and (item := self._jobs.get()):
            _run(*item)
        return done.result()

    def _serve(self) -> None:
        current_thread.set(self)
        postponed_warnings.set(self._warnings)
        for job, done in iter(self._jobs.get, None):
            _run(job, done)


def _run(job: Callable[[], Any], done: futures.Future[Any]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(job())
        except BaseException as error:
            done.set_exception(error)
