"""Refusals that views share. Each says what to do instead."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.summary import model_name, ranges, row_count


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


def require_site(snapshot: Snapshot, site: str, view: str) -> None:
    """Raise unless ``site`` was recorded, for at least one row."""
    held = snapshot.layout.sites
    if site not in held:
        advice = f"Capture again with sites={[*held, site]!r}."
        if site.startswith(("expert", "router")):
            advice = (
                "On a mixture-of-experts model, capture with 'router' among the sites. A dense "
                "model has no routing: try trace.plot.norms() or trace.explore()."
            )
        raise UsageError(
            f"{view} needs {site}, but this trace of {model_name(snapshot)} holds only "
            f"{', '.join(held)}. {advice}"
        )
    require_rows(snapshot)


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise WrongTypeError(f"{name}={value!r} must be a whole number.") from None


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
