"""A progress bar that shows only when work takes a while."""

from __future__ import annotations

import warnings
from typing import Any

_QUIET_SECONDS = 1.0


def count_bar(description: str, total: int | None, unit: str, enabled: bool, done: int = 0) -> Any:
    """For a job that is the user's whole cell, so it shows at once and stays."""
    return _tqdm(total=total, initial=done, desc=description, unit=unit, disable=not enabled)


def _tqdm(**options: Any) -> Any:
    with warnings.catch_warnings():
        # tqdm warns on import where it cannot draw a widget, then draws text.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(**options)


def progress_bar(total_bytes: int, description: str, enabled: bool) -> Any:
    return _tqdm(
        total=total_bytes,
        desc=description,
        unit="B",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        leave=False,
        disable=not enabled,
    )
