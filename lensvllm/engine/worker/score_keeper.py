"""Keeping the projections of the requests whose replies are to carry them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from lensvllm.engine.protocol import StagePlan, pack
from lensvllm.spool.files import SpoolReader
from lensvllm.spool.index import SpoolIndex


class ScoreKeeper:
    """It reads them back from the block's own spool, so they are the numbers that are stored."""

    def __init__(self, folder: Path, plan: StagePlan) -> None:
        self._index = SpoolIndex(SpoolReader(folder), plan.fields)
        self._fields = [field for field in plan.fields if field.name in plan.directions]
        self._kept: dict[str, list[dict[str, np.ndarray]]] = {}

    def keep(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._kept.setdefault(request_id, [])

    def update(self) -> None:
        """Call this before a segment of the spool is removed."""
        self._index.update(self._kept)
        for request_id, rows in self._index.take_all().items():
            part = {name: rows[name] for name in ("position", "token_id")}
            for field in self._fields:
                part[field.name] = self._index.gather(rows, field)[field.name].copy()
            self._kept[request_id].append(part)

    def take(self, request_ids: Iterable[str]) -> dict[str, dict[str, Any]]:
        """For each that has any: its rows' positions, token ids and fields, as computed."""
        found = {request_id: self._kept.pop(request_id, []) for request_id in request_ids}
        return {
            request_id: {name: pack(np.concatenate([p[name] for p in parts])) for name in parts[0]}
            for request_id, parts in found.items()
            if parts
        }
