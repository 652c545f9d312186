"""Progress bars."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_QUIET_SECONDS = 1.0


def count_bar(description: str, total: int | None, unit: str, enabled: bool, done: int = 0) -> Any:
    """For a job that is the user's whole cell, so it shows at once and stays."""
    return _tqdm(total=total, initial=done, desc=description, unit=unit, disable=not enabled)


@contextmanager
def stage_bar(description: str, stages: int, enabled: bool) -> Iterator[Callable[[str], None]]:
    """Yields what names the stage that begins. The clock runs on through a long one."""
    layout = "{desc}: {bar} {n}/{total} [{elapsed}{postfix}]"
    bar = _tqdm(total=stages, desc=description, bar_format=layout, disable=not enabled)
    numbers, done = itertools.count(), threading.Event()

    def begin(stage: str) -> None:
        bar.n = next(numbers)
        bar.set_postfix_str(stage)

    def tick() -> None:
        while not done.wait(_QUIET_SECONDS):
            bar.refresh()

    clock = threading.Thread(target=tick, name="lensvllm-progress", daemon=True)
    clock.start()
    try:
        yield begin
        begin("done")
    finally:
        done.set()
        clock.join()
        bar.close()


def _tqdm(**options: Any) -> Any:
    with warnings.catch_warnings():
        # tqdm warns on import where it cannot draw a widget, then draws text.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(**options)


def bytes_bar(total_bytes: int, description: str, enabled: bool) -> Any:
    return _tqdm(
        total=total_bytes,
        desc=description,
        unit="B",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        leave=False,
        disable=not enabled,
    )
