"""Refusals that views share. Each says what to do instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lensvllm.analysis import checks
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.summary import ranges, row_count


def require_rows(snapshot: Snapshot) -> None:
    if not row_count(snapshot):
        raise UsageError(
            "There is nothing to show: this trace has no rows. "
            + (
                "Call llm.generate inside the capture block, with a tokens= that keeps some."
                if snapshot.request_numbers is None
                else "The selection matched none; loosen select()."
            )
        )


def require_site(snapshot: Snapshot, site: str, view: str, layered: bool = False) -> None:
    """Raise unless ``site`` was recorded, for at least one row."""
    require_rows(snapshot)
    checks.require(snapshot, view, site)
    if layered and "layer" not in snapshot.layout.site(site).dims:
        raise UsageError(f"{view} runs over layers, and {site} has none. Give site='resid_post'.")


def whole_number(name: str, value: Any) -> int:
    if not checks.is_integer(checks.plain(value)):
        raise WrongTypeError(f"{name}={value!r} must be a whole number.")
    return int(value)


def one_of(name: str, value: Any, held: Sequence[int], owner: str = "this trace") -> int:
    """``value`` if it is among the ascending numbers ``held``; -1 is the last of them."""
    number = whole_number(name, value)
    if -len(held) <= number < 0:
        return int(held[number])
    if number not in held:
        listed = ranges(list(held))
        if len(listed) > 80:
            listed = f"{listed[:60].rpartition(',')[0]}, …, {held[-1]}"
        raise UsageError(f"{name}={number} is not there: {owner} has {name}s {listed}.")
    return number
