"""What hooks saved, labelled, and with each row of a finished request once."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.engine.client.block_handle import BlockHandle
from lensvllm.engine.client.request_ledger import Entry
from lensvllm.engine.protocol import unpack
from lensvllm.errors import HookError
from lensvllm.recording.block import Block, Sink

Piece = dict[str, Any]
"""What one call of a hook saved under one name."""


class HookResultsSink(Sink):
    def __init__(self) -> None:
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        self._requests: dict[str, tuple[int, int]] = {}
        self._workers: BlockHandle | None = None

    def open(self, block: Block, files: ExitStack) -> None:
        self._workers = block.workers if block.interventions.hooks else None
        # The results must not keep the engine alive.
        files.callback(setattr, self, "_workers", None)

    def receive(self, finished: list[Entry]) -> None:
        if self._workers:
            for piece in self._workers.take("saved"):
                self._pieces[piece["name"]].append(piece)
            self._requests |= {entry.id: (entry.number, entry.request.rows) for entry in finished}

    def results(self) -> dict[str, xr.DataArray]:
        return {name: self._result(name, pieces) for name, pieces in self._pieces.items()}

    def _result(self, name: str, pieces: list[Piece]) -> xr.DataArray:
        # Each worker has checked its own, but pipeline stages may still disagree.
        if len(shapes := {tuple(piece["values"]["shape"][1:]) for piece in pieces}) > 1:
            raise HookError(
                f"{name!r} was saved with rows of shapes {sorted(shapes)}. Use a name for each."
            )
        sites = list(dict.fromkeys(piece["site"] for piece in pieces))
        layers = sorted({piece["layer"] or 0 for piece in pieces})
        values = np.concatenate([unpack(piece["values"]) for piece in pieces])
        labels = np.concatenate([self._labels(piece, sites, layers) for piece in pieces])
        # As in a trace, the last write of a position wins, if the request has that position.
        kept = np.flatnonzero(labels[:, 0] >= 0)[::-1]
        kept = kept[np.unique(labels[kept, :4], axis=0, return_index=True)[1]]
        request, position, site, layer, token_id = labels[kept].T
        is_first = (np.diff(request, prepend=-1) != 0) | (np.diff(position, prepend=-1) != 0)
        cells = int(is_first.sum()), len(sites), len(layers)
        shape, is_whole = (*cells, *values.shape[1:]), len(kept) == np.prod(cells)
        dtype = values.dtype if is_whole or values.dtype.kind in "fc" else np.float64
        table = np.empty(shape, dtype) if is_whole else np.full(shape, np.nan, dtype)
        table[np.cumsum(is_first) - 1, site, layer] = values[kept]
        of_rows = {"request": request, "position": position, "token_id": token_id}
        result = xr.DataArray(
            table,
            {"site": sites, "layer": layers}
            | {label: ("token", column[is_first]) for label, column in of_rows.items()},
            ("token", "site", "layer", *(f"{name}_{axis}" for axis in range(values.ndim - 1))),
            name,
        )
        needless = {"site": len(sites) == 1, "layer": all(p["layer"] is None for p in pieces)}
        return result.isel({dim: 0 for dim in needless if needless[dim]}, drop=True)

    def _labels(self, piece: Piece, sites: list[str], layers: list[int]) -> np.ndarray:
        """(row, 5): the request or -1, the position, places in both lists, and the token."""
        owner, position, token_id = unpack(piece["index"]).T
        owners = [self._requests.get(request_id, (-1, 0)) for request_id in piece["request_ids"]]
        request, rows = np.array(owners)[owner].T
        place = sites.index(piece["site"]), layers.index(piece["layer"] or 0)
        columns = np.where(position < rows, request, -1), position, *place, token_id
        return np.stack(np.broadcast_arrays(*columns), 1)
