"""Reducing and spooling the rows that one rank of each pipeline stage records."""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np
import torch

from lensvllm.disk import Scratch, machine_id
from lensvllm.engine.protocol import StagePlan
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.sae_weights import SAEWeights
from lensvllm.engine.worker.scheduled_rows import Schedule
from lensvllm.spool.fields import INDEX, SPAN
from lensvllm.spool.files import SpoolWriter
from lensvllm.spool.reduction import Reduction
from lensvllm.spool.step_buffer import StepBuffer
from lensvllm.spool.transfer import transfer_for


class Recorder:
    def __init__(
        self, plan: StagePlan, device: torch.device, undo: ExitStack, saes: SAEWeights
    ) -> None:
        """``undo`` takes the spool away, so it must outlive the taps."""
        self._pooled = plan.pooled
        self._step = 0
        # Held, because its finalizer removes the folder.
        self._scratch = scratch = Scratch()
        undo.callback(scratch.remove)
        self.folder, self.spool = scratch.path, SpoolWriter(scratch.path)
        undo.callback(self.spool.close)
        self.transfer = transfer_for(device)
        undo.callback(self.transfer.close)
        self._buffer = StepBuffer(plan.fields, device, self.transfer, self.spool)
        self._reduction = Reduction(plan.directions, device)
        reduced = [field.name for field in plan.fields] if plan.pooled else plan.directions
        self._features, self._saes = plan.features, saes
        self._to_encode = {
            n for one in plan.features for n in (one.arrays.values, one.arrays.error)
        }
        self._held: dict[str, torch.Tensor] = {}
        """The SAEs' inputs and targets in this step."""
        self._reduced = frozenset([*reduced, *self._to_encode])

    def address(self) -> dict[str, str]:
        return {"folder": str(self.folder), "machine": machine_id()}

    def begin(self, batch: Batch, schedule: Schedule) -> None:
        self._has_rows = bool(schedule.wanted)
        keep = staged = schedule.keep(batch)
        lengths = schedule.prompt_runs(batch) if self._pooled else None
        if lengths is not None:
            # A run's sum is staged as its last row.
            staged = (np.arange(batch.rows) if keep is None else keep)[lengths.cumsum() - 1]
        self._buffer.begin(batch.rows, staged)
        self._index = batch.index()
        if self._reduced:
            self._reduction.begin(keep, lengths)
        if self._pooled:
            self._buffer.put_kept(SPAN.name, 0, self._reduction.lengths[:, None])

    def put(
        self, name: str, slot: int, value: torch.Tensor, addend: torch.Tensor | None = None
    ) -> None:
        """Take a tensor with the step's rows, or the sum of two."""
        if name in self._reduced:
            rows = self._reduction.reduce(name, slot, value if addend is None else value + addend)
            if name in self._to_encode:
                self._held[name] = rows.clone()
            else:
                self._buffer.put_kept(name, slot, rows)
        else:
            self._buffer.put(name, slot, value, addend)

    def put_all(self, name: str, values: list[torch.Tensor]) -> None:
        """``put`` for every slot of a field."""
        if name in self._reduced:
            for slot, value in enumerate(values):
                self.put(name, slot, value)
        else:
            self._buffer.put_all(name, values)

    def mark_as_padding(self, is_unsound: torch.Tensor) -> None:
        """If so, the step's rows belong to no request, as padding does."""
        self._index[:, 0].masked_fill_(is_unsound, -1)

    def end(self, request_ids: list[str], eager: bool) -> None:
        held, self._held = self._held, {}
        # Ranks do not gather a site in a step with no row to keep.
        for one in self._features if self._has_rows else ():
            targets = held[one.arrays.error] if one.output_site else None
            found = self._saes.encoder(one.name).encode(held[one.arrays.values], targets, one.slots)
            for name, values in zip(one.arrays, found, strict=True):
                self._buffer.put_kept(name, 0, values)
        self._buffer.put(INDEX.name, 0, self._index)
        self._log(request_ids, eager)

    def skip(self, eager: bool) -> None:
        self._buffer.begin(0)
        self._log([], eager)

    def _log(self, request_ids: list[str], eager: bool) -> None:
        self._buffer.end({"step": self._step, "eager": eager, "request_ids": request_ids})
        self._step += 1
