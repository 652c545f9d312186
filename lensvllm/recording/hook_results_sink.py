"""The sink that gives each finished request what hooks saved of it, with each row once."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis.activations.saved import labelled
from lensvllm.engine.client.request_ledger import Entry
from lensvllm.engine.protocol import unpack
from lensvllm.recording.block import Block, Sink
from lensvllm.store.saved import Kind, Saved, Table, by_request, merged, numbered, taken


class HookResultsSink(Sink):
    """It sets ``Entry.saved``, so it goes before the sinks that read that."""

    def __init__(self) -> None:
        self._unfinished: dict[str, list[Saved]] = defaultdict(list)
        self._block: Block | None = None

    def open(self, block: Block, files: ExitStack) -> None:
        self._block = block if block.interventions.hooks else None
        # The results must not keep the engine alive.
        files.callback(setattr, self, "_block", None)

    def receive(self, finished: list[Entry], waiting: list[Entry]) -> None:
        if not self._block:
            return
        ids: dict[str, int] = {}
        new = by_request(merged(_table(piece, ids) for piece in self._block.workers.take("saved")))
        for request_id, place in ids.items():
            self._unfinished[request_id].append(new[place])
        for entry in (*finished, *waiting):
            if some := self._unfinished.pop(entry.id, None):
                tables = ((k, _last_writes(t, entry.request.rows)) for k, t in merged(some).items())
                entry.saved = {kind: table for kind, table in tables if len(table["position"])}
        for request_id in [i for i in self._unfinished if i not in self._block.ledger.live]:
            del self._unfinished[request_id]


class HookResultsInMemory(HookResultsSink):
    """For a block that has no store."""

    def __init__(self) -> None:
        super().__init__()
        self._finished: list[Saved] = []

    def receive(self, finished: list[Entry], waiting: list[Entry]) -> None:
        super().receive(finished, waiting)
        self._finished += [numbered(entry.saved, entry.number) for entry in finished if entry.saved]

    def results(self) -> dict[str, xr.DataArray]:
        return labelled(merged(self._finished))


def _table(piece: dict[str, Any], ids: dict[str, int]) -> Saved:
    """What one call of a hook saved under one name. Its ``request`` is a number from ``ids``."""
    owner, position, token_id = unpack(piece["index"]).T
    owners = np.array([ids.setdefault(request_id, len(ids)) for request_id in piece["request_ids"]])
    values = unpack(piece["values"])
    layer = np.full(len(values), -1 if piece["layer"] is None else piece["layer"], np.int32)
    columns = {"request": owners[owner], "position": position, "token_id": token_id, "layer": layer}
    kind = Kind(piece["name"], piece["site"], values.dtype.name, values.shape[1:])
    return {kind: columns | {"values": values}}


def _last_writes(table: Table, rows: int) -> Table:
    """As in a trace, the last write of a position wins, if the request has that position."""
    kept = np.flatnonzero(table["position"] < rows)[::-1]
    cells = table["position"][kept].astype(np.int64) << 32 | table["layer"][kept] + 1
    return taken(table, kept[np.unique(cells, return_index=True)[1]])
