"""Gathering one step's tensors on their device, so that they leave it in few copies."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from lensvllm.staging.block import Field, aligned, block_layout
from lensvllm.staging.spool import Entry, SpoolWriter
from lensvllm.staging.transfer import Transfer


class Stager:
    """A step that fits the transfer's buffer leaves in one copy; a larger one in several."""

    def __init__(
        self,
        fields: tuple[Field, ...],
        device: torch.device,
        transfer: Transfer,
        spool: SpoolWriter,
    ) -> None:
        self._fields = fields
        self._kinds = {field.name: (field, getattr(torch, field.dtype)) for field in fields}
        self._device = device
        self._transfer = transfer
        self._spool = spool
        self._buffer: torch.Tensor | None = None

    def begin(self, rows: int, keep: np.ndarray | None = None) -> None:
        """Start a step of ``rows`` rows, of which only those in ``keep`` are staged."""
        self._keep = None
        if keep is not None:
            rows, self._keep = len(keep), torch.from_numpy(keep)
            if self._device.type == "cuda":
                # A copy from pageable memory would make the host wait for the device.
                self._keep = self._keep.pin_memory()
            self._keep = self._keep.to(self._device, non_blocking=True)
        self._rows = rows
        self._offsets, size = block_layout(self._fields, rows)
        self._transfer.call(partial(self._spool.begin, size))
        self._buffer, self._used = None, 0
        self._pieces: list[tuple[int, int, int]] = []
        self._views: dict[str, tuple[torch.Tensor, ...]] = {}
        if 0 < size <= self._transfer.capacity:
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._used, self._pieces = size, [(0, 0, size)]
            for name, (field, dtype) in self._kinds.items():
                start = self._offsets[name]
                flat = self._buffer[start : start + field.slots * rows * field.row_bytes]
                self._views[name] = flat.view(dtype).view(field.slots, rows, field.width).unbind()

    def put(self, name: str, slot: int, *terms: torch.Tensor) -> None:
        """Copy a (rows, width) tensor, or the sum of two, before the model can overwrite it."""
        if self._keep is not None:
            terms = tuple(term.index_select(0, self._keep) for term in terms)
        if self._views:
            _fill(self._views[name][slot], terms)
            return
        field, dtype = self._kinds[name]
        offset = self._offsets[name] + slot * self._rows * field.row_bytes
        most = self._transfer.capacity // field.row_bytes
        for start in range(0, self._rows, most):
            count = min(most, self._rows - start)
            room = self._place(offset + start * field.row_bytes, count * field.row_bytes)
            part = tuple(term[start : start + count] for term in terms)
            _fill(room.view(dtype).view(count, field.width), part)

    def end(self, entry: Entry) -> None:
        self._send()
        self._views = {}
        self._transfer.call(partial(self._spool.end, {**entry, "rows": self._rows}))

    def _place(self, offset: int, size: int) -> torch.Tensor:
        if self._used + size > self._transfer.capacity:
            self._send()
        if self._buffer is None:
            capacity = self._transfer.capacity
            self._buffer = torch.empty(capacity, dtype=torch.uint8, device=self._device)
        start = self._used
        self._pieces.append((offset, start, size))
        self._used = aligned(start + size)
        return self._buffer[start : start + size]

    def _send(self) -> None:
        if self._buffer is not None:
            self._transfer.send(self._buffer[: self._used], partial(self._write, self._pieces))
        self._buffer, self._used, self._pieces = None, 0, []

    def _write(self, pieces: list[tuple[int, int, int]], data: memoryview) -> None:
        for offset, start, size in pieces:
            self._spool.write(offset, data[start : start + size])


def _fill(target: torch.Tensor, terms: tuple[torch.Tensor, ...]) -> None:
    if len(terms) == 1:
        target.copy_(terms[0])
    else:
        torch.add(terms[0], terms[1], out=target)
