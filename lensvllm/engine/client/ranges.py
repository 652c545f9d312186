"""The client's side of ``activation_ranges``: what it refuses, and joining the ranks' shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lensvllm.engine.protocol import unpack
from lensvllm.errors import EngineError, UnsupportedError
from lensvllm.store.range_table import EXPERT, STATISTICS, InputRange
from lensvllm.store.request import Request

_INSTEAD = "Or generate first, and give each prompt with its output as a prompt."


def check_engine(config: Any, tokens: str) -> None:
    """A maximum cannot be undone, so the engine must compute no row that it then discards."""
    speculation = config.speculative_config
    if getattr(speculation, "enable_adaptive_verification", False):
        raise UnsupportedError(
            "Ranges cannot be collected with enable_adaptive_verification, under which the host "
            "does not know whose rows are whose. Build the LLM without it."
        )
    if tokens.startswith("prompt"):
        return
    if speculation is not None:
        raise _surplus(
            tokens,
            "speculative decoding computes drafts that it rejects",
            "Build the LLM without speculative_config",
        )
    if config.scheduler_config.async_scheduling:
        raise _surplus(
            tokens,
            "async scheduling runs a step past a request's end",
            "Build the LLM with async_scheduling=False",
        )


def check_request(request: Request, tokens: str) -> None:
    if not tokens.startswith("prompt") and request.settings.get("stop"):
        why = "the engine runs on until the client has found a stop string"
        raise _surplus(tokens, why, "Give stop_token_ids in the place of stop")


def _surplus(tokens: str, why: str, fix: str) -> UnsupportedError:
    return UnsupportedError(
        f"tokens={tokens!r} counts generated rows, but {why}, and a maximum cannot be undone. "
        f"{fix}. {_INSTEAD}"
    )


class WorkerRanges:
    def __init__(self, ask: Callable[..., list[Any]]) -> None:
        """``ask`` gives every worker's answer about the block."""
        self._ask = ask
        self._shares: list[list[dict[str, Any]]] = ask("range_inputs")
        self.missing: dict[str, tuple[int | None, str]] = {
            name.replace(f".{EXPERT}", ""): (share["layer"], share["problem"])
            for shares in self._shares
            for share in shares
            for name in share["names"]
            if share["problem"]
        }
        """The inputs that some rank cannot see, each with its layer and the reason."""

    def fetch(self) -> tuple[int, dict[str, InputRange]]:
        """How many rows were counted, and the ranges by name. The engine must be idle."""
        reports = self._ask("range_counts")
        if len(rows := {report["rows"] for report in reports}) != 1:
            raise EngineError(f"The workers counted different numbers of rows: {sorted(rows)}.")
        wholes: dict[tuple[str, ...], _Whole] = {}
        for shares, report, values in zip(self._shares, reports, self._read(), strict=True):
            counts = unpack(report["counts"])
            for share in (share for share in shares if not share["problem"]):
                groups, size = _groups(share), _size(share)
                if (names := tuple(share["names"])) not in wholes:
                    wholes[names] = _Whole(share)
                wholes[names].place(share, values[:, :size], counts[: len(groups)])
                values, counts = values[:, size:], counts[len(groups) :]
        found: dict[str, InputRange] = {}
        for whole in sorted(wholes.values(), key=lambda w: (w.layer is None, w.layer or 0)):
            found |= whole.by_name(self.missing)
        return rows.pop(), found

    def _read(self) -> list[np.ndarray]:
        sizes = [sum(_size(one) for one in own if not one["problem"]) for own in self._shares]
        values, start = [np.empty((len(STATISTICS), size), np.float32) for size in sizes], 0
        while start < max(sizes):
            pieces = [unpack(piece) for piece in self._ask("read_ranges", start=start)]
            step = max(piece.shape[1] for piece in pieces)
            for whole, piece in zip(values, pieces, strict=True):
                whole[:, start : start + step] = piece
            start += step
        return values


class _Whole:
    """One input, put together from shares that differ in their channels or in their experts."""

    def __init__(self, share: dict[str, Any]) -> None:
        self.layer: int | None = share["layer"]
        self._names, self._has_experts = share["names"], bool(share["experts"])
        shape = share["experts"] or 1, share["width"]
        self._values = np.empty((len(STATISTICS), *shape), np.float32)
        self._counts = np.full(shape, -1)

    def place(self, share: dict[str, Any], values: np.ndarray, counts: np.ndarray) -> None:
        groups, (start, stop) = _groups(share), share["channels"]
        self._values[:, groups, start:stop] = values.reshape(len(values), len(groups), stop - start)
        self._counts[groups, start:stop] = counts[:, None]

    def by_name(self, missing: dict[str, Any]) -> dict[str, InputRange]:
        names = {name.replace(f".{EXPERT}", ""): name for name in self._names}
        if not missing.keys().isdisjoint(names):
            return {}
        counts = self._counts[:, 0].copy()
        if (counts < 0).any() or (self._counts != counts[:, None]).any():
            raise EngineError(
                f"The workers' shares of {next(iter(names))} do not make a whole: some channels "
                "are on no rank, or the ranks counted different rows."
            )
        self._values[:, counts == 0] = np.nan
        if not self._has_experts:
            return dict.fromkeys(names, InputRange(self._values[:, 0], counts[0], self.layer))
        return {n: InputRange(self._values, counts, self.layer, each) for n, each in names.items()}


def _groups(share: dict[str, Any]) -> list[int]:
    return list(share["held"]) if share["experts"] else [0]


def _size(share: dict[str, Any]) -> int:
    return len(_groups(share)) * len(range(*share["channels"]))
