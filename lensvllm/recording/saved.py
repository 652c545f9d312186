"""What hooks saved, labelled, and with each row of a finished request once."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.errors import HookError
from lensvllm.plan.edits import unpack


class Saved:
    def __init__(self) -> None:
        self._pieces: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._requests: dict[str, tuple[int, int]] = {}

    def receive(self, pieces: list[dict[str, Any]]) -> None:
        for piece in pieces:
            self._pieces[piece["name"]].append(piece)

    def note_finished(self, request_id: str, number: int, rows: int) -> None:
        self._requests[request_id] = number, rows

    def results(self) -> dict[str, xr.DataArray]:
        return {name: self._result(name, pieces) for name, pieces in self._pieces.items()}

    def _result(self, name: str, pieces: list[dict[str, Any]]) -> xr.DataArray:
        if len(shapes := {tuple(piece["values"]["shape"][1:]) for piece in pieces}) > 1:
            raise HookError(
                f"{name!r} was saved with rows of shapes {sorted(shapes)}. Use a name for each."
            )
        values = np.concatenate([unpack(piece["values"]) for piece in pieces])
        _, position, token_id = np.concatenate([unpack(piece["labels"]) for piece in pieces]).T
        owners = [self._requests.get(i, (-1, 0)) for piece in pieces for i in piece["request_ids"]]
        request, rows = np.array(owners).T
        layer = np.concatenate(
            [[piece["layer"] or 0] * len(piece["request_ids"]) for piece in pieces]
        )
        # As in a trace, the last write of a position wins, if the request has that position.
        kept = np.flatnonzero(position < rows)[::-1]
        keys = np.stack([request, position, layer], 1)[kept]
        kept = kept[np.unique(keys, axis=0, return_index=True)[1]]
        keys = np.stack([request, position], 1)[kept]
        _, first, row = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        layers, column = np.unique(layer[kept], return_inverse=True)
        shape = len(first), len(layers), *values.shape[1:]
        is_whole = len(kept) == len(first) * len(layers)
        table = np.empty(shape, values.dtype) if is_whole else np.full(shape, np.nan)
        table[row.ravel(), column] = values[kept]
        labels = {"request": request, "position": position, "token_id": token_id}
        result = xr.DataArray(
            table,
            {"layer": layers, **{n: ("token", one[kept][first]) for n, one in labels.items()}},
            ("token", "layer", *(f"{name}_{axis}" for axis in range(values.ndim - 1))),
            name,
        )
        has_layers = any(piece["layer"] is not None for piece in pieces)
        return result if has_layers else result.sum("layer", skipna=False).astype(table.dtype)
