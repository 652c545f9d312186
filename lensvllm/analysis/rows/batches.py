"""Shuffled training batches, for probes and sparse autoencoders."""

from __future__ import annotations

import math
import secrets
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from lensvllm.analysis.arguments import (
    is_integer,
    layer_number,
    layer_numbers,
    plain,
    recorded_layers,
    require,
)
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import integer, short
from lensvllm.plan.layers import format_layers
from lensvllm.store.snapshot import Snapshot

MEMORY = 256 << 20
_COORDINATES = ("position", "token_id")
# Row numbers, coordinates and the order of a window, which outweigh a narrow site.
_BOOKKEEPING_BYTES = 64

Batch = dict[str, np.ndarray]


class Batches:
    """One epoch of batches. Every pass gives the same ones, so change ``seed`` between epochs.

    The store's chunks are put in a random order and cut into windows that fit ``memory``. Each
    window is read and shuffled row by row, so a chunk is read once and a batch draws on hundreds.

    >>> for batch in trace.batches("resid_post", layer=12, size=4096, seed=0):
    ...     x, y = batch["resid_post"], batch["domain"]
    """

    def __init__(
        self, snapshot: Snapshot, site: str, layer: Any, size: int, seed: int | None, memory: int
    ) -> None:
        require(snapshot, "batches()", site)
        self._size = integer(size, "size", 1)
        self._seed = secrets.randbits(63) if seed is None else integer(seed, "seed", 0)
        self._site, self._stored, self._selected = site, snapshot.stored, snapshot.row_numbers
        layers, shape = _layer_key(snapshot, site, layer), snapshot.layout.shape(site)
        self._picks = [*map(np.atleast_1d, layers), *map(np.arange, shape[len(layers) :])]
        self._row = self._stored.read(site, (slice(0), *layers))
        """No row, in the shape and type that a batch has."""
        self._labels = {name: (label, label.table()) for name, label in snapshot.labels.items()}
        self._numbers = self._stored.load("requests/request")
        self._request_ends = self._stored.load("requests/rows").cumsum(dtype=np.int64)
        self.rows: int = snapshot.rows.sizes["token"]

        bounds = self._stored.band_starts(site)
        if self._selected is not None:
            bounds = self._selected.searchsorted(bounds)
        bounds = np.unique(np.append(bounds, self.rows))
        order = np.random.default_rng([self._seed, 0]).permutation(len(bounds) - 1)
        self._chunk_starts = bounds[:-1][order]
        self._stream = np.append(0, np.diff(bounds)[order].cumsum())
        """Where each chunk's rows begin, with the chunks laid end to end in their random order."""

        row_bytes = math.prod(self._row.shape[1:]) * self._row.itemsize + _BOOKKEEPING_BYTES
        most = max(integer(memory, "memory", 1) // row_bytes // self._size, 1)
        # Windows of equal length, since a short last one would be poorly mixed.
        count = -(-len(self) // most)
        self._cuts = [min(len(self) * n // count * self._size, self.rows) for n in range(count + 1)]

    def __len__(self) -> int:
        return -(-self.rows // self._size)

    def __repr__(self) -> str:
        return f"<{len(self):,} batches of {self._size:,} rows of {self._site}, seed {self._seed}>"

    @property  # type: ignore[misc]
    def __class__(self) -> type[Batches]:  # type: ignore[override]
        # A DataLoader streams only an IterableDataset, and isinstance() looks here first. Joining
        # at that moment needs no import of torch, and works if the user's import comes later.
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(type(self))
        return type(self)

    def __iter__(self) -> Iterator[Batch]:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        # One buffer for all windows: touching fresh memory costs more than reading into it.
        buffer = np.empty((max(np.diff(self._cuts)), *map(len, self._picks)), self._row.dtype)
        for number, (start, stop) in enumerate(pairwise(self._cuts)):
            if worker is None or number % worker.num_workers == worker.id:
                rows = self._rows_between(start, stop)
                yield from self._window(number, rows, buffer[: len(rows)])

    def _window(self, number: int, rows: np.ndarray, values: np.ndarray) -> Iterator[Batch]:
        self._stored.read_into(self._site, rows, self._picks, values)
        columns = {self._site: values.reshape(len(rows), *self._row.shape[1:])}
        requests = self._request_ends.searchsorted(rows, "right")
        columns["request"] = self._numbers[requests]
        columns |= {name: self._stored.read(name, (rows,)) for name in _COORDINATES}
        order = np.random.default_rng([self._seed, 1, number]).permutation(len(rows))
        for first in range(0, len(rows), self._size):
            picks = order[first : first + self._size]
            batch = {name: column.take(picks, 0) for name, column in columns.items()}
            for name, (label, table) in self._labels.items():
                places = rows[picks] if label.over == "token" else requests[picks]
                batch[name] = table[label.codes[places]]
            yield batch

    def _rows_between(self, start: int, stop: int) -> np.ndarray:
        """The stored rows, ascending, in a range of the shuffled chunks."""
        places = np.arange(start, stop)
        chunks = self._stream.searchsorted(places, "right") - 1
        rows = np.sort(self._chunk_starts[chunks] + places - self._stream[chunks])
        return rows if self._selected is None else self._selected[rows]


def _layer_key(snapshot: Snapshot, site: str, layer: Any) -> tuple[Any, ...]:
    """How the stored array is indexed along its layers."""
    if (dim := snapshot.layout.site(site).layer_dim) is None:
        if layer is not None:
            raise UsageError(
                f"layer={short(layer)} is given, but {site} has no layers. Leave it out."
            )
        return ()
    recorded, whole = recorded_layers(snapshot, dim), snapshot.stored.manifest.layout
    stored = whole.layer_axes[dim]
    if layer is None and len(recorded) > 1:
        raise UsageError(
            f"batches({site!r}) needs layer=: this trace has layers {format_layers(recorded)}. "
            "Give one, or a list to keep a dimension for them."
        )
    if layer is None or is_integer(plain(layer)):
        number = recorded[0] if layer is None else layer_number(snapshot, dim, plain(layer))
        return (stored.index(number),)
    return (np.searchsorted(stored, layer_numbers(snapshot, dim, layer)),)
