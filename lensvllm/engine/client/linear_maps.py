"""The client's side of ``worker/linear_maps.py``: it joins the ranks' parts, a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.protocol import PIECE_BYTES, pack, unpack

Arrays = dict[str, np.ndarray]


class LinearMaps:
    def __init__(self, client: Client) -> None:
        self._client = client

    def head(self, streams: np.ndarray, pairs: np.ndarray) -> Arrays:
        """For each row's (right, wrong) pair: its ``weights``, ``bias`` and uncapped ``logits``."""
        parts = []
        for rows in _pieces(len(pairs), 2 * max(streams.shape[1], 1024)):
            tokens, own = np.unique(pairs[rows], return_inverse=True)
            found = self._ask("head", streams=streams[rows], tokens=tokens)[0]
            found |= {name: found[name][own] for name in ("weights", "bias")}
            parts.append(found | {"logits": np.take_along_axis(found["logits"], own, 1)})
        return _joined(parts)

    def norm(self, name: str, rows: np.ndarray) -> Arrays | None:
        """``None`` if the module is no norm."""
        parts = [self._ask("norm", name=name, rows=rows[some]) for some in _pieces(*rows.shape)]
        if not parts[0]:
            return None
        return parts[0][0] | {"outputs": np.concatenate([one[0]["outputs"] for one in parts])}

    def projection(self, name: str, directions: np.ndarray, width: int) -> Arrays | None:
        """``None`` if the module is not one of vLLM's linear layers."""
        parts = []
        for rows in _pieces(len(directions), max(width, directions.shape[1])):
            if not (ranks := self._ask("projection", name=name, directions=directions[rows])):
                return None
            # Ranks hold consecutive columns, or each holds all.
            inputs = np.concatenate([rank["inputs"] for rank in ranks], 1)[:, :width]
            parts.append({"inputs": inputs, "bias": ranks[0]["bias"]})
        return _joined(parts)

    def experts(
        self, layer: int, inputs: np.ndarray, ids: np.ndarray, directions: np.ndarray
    ) -> np.ndarray:
        parts = []
        for rows in _pieces(len(ids), ids.shape[1] * inputs.shape[1]):
            given = {"inputs": inputs[rows], "ids": ids[rows], "directions": directions[rows]}
            ranks = self._ask("experts", layer=layer, **given)
            parts.append(np.sum([rank["outputs"] for rank in ranks], 0))
        return np.concatenate(parts)

    def _ask(self, method: str, **given: Any) -> list[Arrays]:
        arrays = {
            name: pack(one.astype(np.float32) if one.dtype.kind == "f" else one)
            for name, one in given.items()
            if isinstance(one, np.ndarray)
        }
        others = {name: one for name, one in given.items() if name not in arrays}
        replies = self._client.ask("linear_map", method=method, arrays=arrays, others=others)
        return [{name: unpack(one) for name, one in reply.items()} for reply in replies if reply]


def _pieces(count: int, width: int) -> Iterator[slice]:
    step = max(PIECE_BYTES // (4 * width), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
