"""Spreading compression, or waiting for a disk or a network, over a few threads."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_FOR_WORK = 4
_FOR_WAITING = 8


def threads_for_work() -> int:
    return min(os.cpu_count() or 1, _MOST_FOR_WORK)


def in_threads(
    work: Callable[[T], R], items: Sequence[T], busy: bool = False, waiting: bool = False
) -> list[R]:
    """``work`` on each item, in order. No pool is kept, since it would not survive a fork."""
    count = _FOR_WAITING if waiting else threads_for_work() if busy else 1
    if min(count, len(items)) <= 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(count, "lensvllm-store") as pool:
        return list(pool.map(work, items))


def in_background(work: Callable[[], R]) -> Future[R]:
    pool = ThreadPoolExecutor(1, "lensvllm-store")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def _forget_dask_pools() -> None:
    """A forked child has dask's thread pools without their threads, and would wait for ever."""
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded).update(default_pool=None, pools_lock=threading.Lock())
        threaded.pools.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_dask_pools)
