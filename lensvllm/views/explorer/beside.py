"""``explore(beside=)``: a second trace, such as a control, that follows the first one's focus."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lensvllm.analysis.arguments import require_tokens
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import short
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.arguments import require_rows
from lensvllm.views.explorer.value_colorings import Colorings


@dataclass(frozen=True)
class Beside:
    colorings: Colorings
    """Those that mean the same in both traces."""
    requests: dict[int, int]
    """Its partner for each of the first trace's that has one."""

    @classmethod
    def of(cls, own: Colorings, trace: Any) -> Beside:
        if not isinstance(snapshot := getattr(trace, "_snapshot", None), Snapshot):
            raise WrongTypeError(f"beside={short(trace)} must be a Trace, such as a control's.")
        require_rows(snapshot)
        require_tokens(snapshot, "The explorer")
        others = Colorings.of(snapshot)
        shared = [n for n in own if n in others and own[n].identity == others[n].identity]
        if not shared:
            raise UsageError(
                f"These traces have no view in common: one has {', '.join(own)}, and the other "
                f"{', '.join(others)}. A view needs the same layers and sizes in both, and "
                "the same SAE or directions. Narrow either with select(layer=...)."
            )
        return cls(others.only(shared), _partners(own.passages.snapshot, snapshot))

    def own_request(self, request: int, current: int | None) -> int:
        """The first trace's request for one of this trace's."""
        found = [own for own, partner in self.requests.items() if partner == request]
        if not found:
            raise UsageError(f"Request {request} on the right has no partner on the left.")
        return current if current in found else found[0]


def _partners(own: Snapshot, other: Snapshot) -> dict[int, int]:
    """By prompt, with repeats taking turns. If no prompt is shared, in order."""
    first, second = (one.requests.loc[one.requests_with_rows, "prompt"] for one in (own, other))
    numbers = second.groupby(second, sort=False).groups
    turns = zip(
        first.index.tolist(), first, first.groupby(first, sort=False).cumcount(), strict=True
    )
    found = {n: int(numbers[p][turn % len(numbers[p])]) for n, p, turn in turns if p in numbers}
    if not found and len(first) != len(second):
        raise UsageError(
            f"These traces share no prompt, and have {len(first):,} and {len(second):,} requests. "
            "Select as many of each, to pair them in order."
        )
    return found or dict(zip(first.index.tolist(), second.index.tolist(), strict=True))
