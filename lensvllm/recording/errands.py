"""Calls that the writer's thread needs from the engine, which only one thread may use."""

from __future__ import annotations

import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from lensvllm.errors import EngineError


class Errands:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._waiting = queue.SimpleQueue()
        self.refusing = False
        """Set to fail every errand from now on."""

    def ask(self, function: Callable[[], Any]) -> Any:
        """Wait until the engine's thread has run the function."""
        answer: Future[Any] = Future()
        self._waiting.put((function, answer))
        return answer.result()

    def wake(self, _: Any = None) -> None:
        self._waiting.put(None)

    def serve(self, timeout: float) -> None:
        """In the engine's thread: run one errand, if one comes in time."""
        with suppress(queue.Empty):
            if (errand := self._waiting.get(timeout=timeout)) is not None:
                self._run(*errand)

    def _run(self, function: Callable[[], Any], answer: Future[Any]) -> None:
        try:
            if not self.refusing:
                answer.set_result(function())
        except Exception as error:
            answer.set_exception(error)
        finally:
            if not answer.done():
                answer.set_exception(EngineError("Reading rows as tokens was interrupted."))
