"""Encoding the parts of a band in several threads at once, and writing them in their order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

from lensvllm.store.threads import threads_for_work

T = TypeVar("T")
R = TypeVar("R")


class OrderedWrites:
    """One band at a time. A part that fails holds up the later ones, and none is ever dropped."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(threads_for_work(), "lensvllm-store")
        self._unwritten: deque[Callable[[], None]] = deque()
        self._started: list[futures.Future[None]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._unwritten)

    def start(
        self, parts: Sequence[T], encode: Callable[[T], R], write: Callable[[R], None]
    ) -> None:
        """Wait for the band before. The parts must stay as they are until ``wait`` has returned."""
        self.wait()

        def store(part: T, before: Any = None) -> None:
            encoded = encode(part)
            if before:
                # The pool starts its work in order, so this one is running or done.
                before.result()
            write(encoded)
            self._unwritten.popleft()

        self._unwritten.extend(partial(store, part) for part in parts)
        try:
            for part in parts:
                self._started.append(self._pool.submit(store, part, *self._started[-1:]))
        except RuntimeError:
            # No thread can start, as while Python exits. ``wait`` writes what is left.
            self._pool.shutdown()

    def wait(self) -> None:
        """Return once all is written. What failed in a thread is tried again, and may raise."""
        if self._started:
            futures.wait(self._started)
            self._started = []
        while self._unwritten:
            self._unwritten[0]()

    def close(self) -> None:
        """Wait for the threads. What they have not written is given up."""
        self._pool.shutdown(cancel_futures=True)
        self._unwritten.clear()
        self._started = []
