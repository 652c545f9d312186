"""Gathering one step's tensors on their device, so that they leave it in few copies."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from lensvllm.spool.fields import Field, aligned, step_layout
from lensvllm.spool.files import SpoolWriter, StepLog
from lensvllm.spool.transfer import Transfer, to_device


@dataclass(frozen=True)
class _WholeStep:
    """A buffer that holds a step as the spool will, and a view of each field and of its slots."""

    rows: int
    buffer: torch.Tensor
    fields: dict[str, torch.Tensor]
    views: dict[str, tuple[torch.Tensor, ...]]
    gaps: list[slice]


class StepBuffer:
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
        self._last: _WholeStep | None = None

    def begin(self, rows: int, keep: np.ndarray | None = None) -> None:
        """Start a step of ``rows`` rows, of which only those in ``keep`` are staged."""
        self._keep = None
        if keep is not None:
            rows, self._keep = len(keep), to_device(keep, self._device)
        self._rows = rows
        self._offsets, size = step_layout(self._fields, rows)
        self._transfer.call(partial(self._spool.begin, size))
        self._buffer, self._used = None, 0
        self._pieces: list[tuple[int, int, int]] = []
        self._whole: _WholeStep | None = None
        if 0 < size <= self._transfer.capacity:
            self._whole = self._whole_step(rows, size)
            self._buffer, self._used, self._pieces = self._whole.buffer, size, [(0, 0, size)]

    def put_all(self, name: str, values: list[torch.Tensor]) -> None:
        """``put`` for every slot of a field, with one kernel where that can be."""
        if self._whole is None:
            for slot, value in enumerate(values):
                self.put(name, slot, value)
        elif self._keep is None:
            torch.stack(values, out=self._whole.fields[name])
        else:
            self._whole.fields[name].copy_(torch.stack(values).index_select(1, self._keep))

    def put(
        self, name: str, slot: int, value: torch.Tensor, addend: torch.Tensor | None = None
    ) -> None:
        """Copy a (rows, width) tensor, or the sum of two, before the model can overwrite it."""
        if self._keep is not None:
            value = value.index_select(0, self._keep)
            addend = None if addend is None else addend.index_select(0, self._keep)
        self.put_kept(name, slot, value, addend)

    def put_kept(
        self, name: str, slot: int, value: torch.Tensor, addend: torch.Tensor | None = None
    ) -> None:
        """Like ``put``, for tensors that hold only the staged rows."""
        if self._whole:
            _fill(self._whole.views[name][slot], value, addend)
            return
        field, dtype = self._kinds[name]
        offset = self._offsets[name] + slot * self._rows * field.row_bytes
        most = self._transfer.capacity // field.row_bytes
        for start in range(0, self._rows, most):
            count = min(most, self._rows - start)
            room = self._place(offset + start * field.row_bytes, count * field.row_bytes)
            part = slice(start, start + count)
            target = room.view(dtype).view(count, field.width)
            _fill(target, value[part], None if addend is None else addend[part])

    def end(self, entry: StepLog) -> None:
        self._send()
        self._whole = None
        self._transfer.call(partial(self._spool.end, {**entry, "rows": self._rows}))

    def _whole_step(self, rows: int, size: int) -> _WholeStep:
        # Decode steps repeat their size, and making the views costs as much as filling them.
        if self._last is not None and self._last.rows == rows:
            return self._last
        buffer, fields = torch.empty(size, dtype=torch.uint8, device=self._device), {}
        gaps = []
        for name, (field, dtype) in self._kinds.items():
            start = self._offsets[name]
            end = start + field.slots * rows * field.row_bytes
            fields[name] = buffer[start:end].view(dtype).view(field.slots, rows, field.width)
            gaps.append(slice(end, aligned(end)))
        views = {name: slots.unbind() for name, slots in fields.items()}
        whole = _WholeStep(rows, buffer, fields, views, gaps)
        self._last = whole if self._transfer.is_immediate else None
        return whole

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
            write = partial(self._write, self._pieces, self._whole.gaps if self._whole else [])
            self._transfer.send(self._buffer[: self._used], write)
        self._buffer, self._used, self._pieces = None, 0, []

    def _write(
        self, pieces: list[tuple[int, int, int]], gaps: list[slice], data: memoryview
    ) -> None:
        # The bytes between two fields were never written, and may be of another user's tensors.
        for gap in gaps:
            data[gap] = bytes(gap.stop - gap.start)
        for offset, start, size in pieces:
            self._spool.write(offset, data[start : start + size])


def _fill(target: torch.Tensor, value: torch.Tensor, addend: torch.Tensor | None) -> None:
    if addend is None:
        target.copy_(value)
    else:
        torch.add(value, addend, out=target)
