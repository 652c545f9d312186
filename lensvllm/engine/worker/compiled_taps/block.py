"""A block whose sites and edits are all among the compiled taps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.protocol import Edit
from lensvllm.engine.worker.compiled_taps.buffers import ChoiceTap
from lensvllm.engine.worker.compiled_taps.edit_table import Program
from lensvllm.engine.worker.compiled_taps.taps import InstalledTaps
from lensvllm.engine.worker.interventions.editor import NOT_FINITE, UNMASKED
from lensvllm.engine.worker.interventions.target_rows import interventions_by_position
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.site_block import SiteBlock
from lensvllm.errors import UsageError
from lensvllm.spool.transfer import to_device

_MOST_PROGRAMS = 256
"""Each request can have factors of its own, so there is no end to them."""


class CompiledBlock(SiteBlock):
    """In a step that goes through the fixed buffers, the host never waits for the device.

    So what went wrong is added up there, and read at the next sync. Any other step runs the
    block's own taps, as an eager one does.
    """

    def __init__(
        self, taps: InstalledTaps, worker: Any, model: DiscoveredModel, **plan: Any
    ) -> None:
        super().__init__(worker, model, **plan)
        taps.follow_rules(model)
        self._taps, self.buffers = taps, taps.buffers
        self.callbacks = taps.callbacks(self.taps())
        self.numbers = {taps.numbers[site.site, site.layer]: site for site in self._sites}
        """The taps that it needs."""
        self._own = to_device(np.array(list(self.numbers), np.int64), self.device)
        self._misfired = torch.zeros(len(self.numbers), dtype=torch.bool, device=self.device)
        self._failure = torch.zeros((), dtype=torch.int32, device=self.device)
        self._edits: dict[int, list[Edit]] = defaultdict(list)
        for edit in self._plan.edits:
            self._edits[edit.intervention].append(edit)
        self._programs: dict[Hashable, Program] = {}
        self._keys: dict[str, dict[int, Hashable]] = {}
        self._edited_rows: torch.Tensor | None = None
        self._copies = self._what_to_copy() if self._is_recording else {}

    def programs(self, scheduled: Any) -> dict[Hashable, Program]:
        """All that the rows of the coming step may need."""
        wanted: dict[Hashable, Program] = {}
        self._keys = {}
        if len(self._programs) > _MOST_PROGRAMS:
            self._programs = {}
        for request_id in self.schedule.edited if self._edits else ():
            window = self.schedule.window(request_id, scheduled.num_scheduled_tokens[request_id])
            targets = self.schedule.requests[request_id].targets
            found = interventions_by_position(targets.runs, window)
            factors = tuple((number, factor) for number, factor in targets.factors)
            self._keys[request_id] = dict.fromkeys(window)
            for position, interventions in found.items():
                self._keys[request_id][position] = key = self.mark, interventions, factors
                if key not in self._programs:
                    self._programs[key] = self._program(interventions, dict(factors))
                wanted[key] = self._programs[key]
        return wanted

    def begin_buffered(self, batch: Batch, numbers: Mapping[Hashable, int]) -> None:
        """``numbers`` has those of its programs."""
        self._edited_rows = None
        if self._keys:
            edited = [
                (row, numbers[key])
                for row, request_id, position in self.schedule.rows_of(self._keys, batch)
                if (key := self._keys[request_id][position])
            ]
            if edited:
                rows, programs = to_device(np.array(edited).T, self.device)
                self.buffers.edits.programs[rows], self._edited_rows = programs, rows
        if self.recorder:
            self.unless_failed(self.recorder.begin, batch, self.schedule)

    def end_buffered(self, batch: Batch) -> None:
        self._misfired |= self.buffers.misfired(batch.rows)[self._own]
        if self._edited_rows is not None:
            failure = self.buffers.failures[self._edited_rows].max()
            self._failure = torch.where(self._failure == 0, failure, self._failure)
        if self.recorder and self.fault is None:
            values = self.buffers.first_rows(batch.rows)
            for name, slots in self._copies.items():
                own = [_scaled(values[number][part], scale) for number, part, scale in slots]
                self.recorder.put_all(name, own)
            # The buffer of a tap that did not fire holds an earlier step.
            self.recorder.mark_as_padding(self._misfired.any())
            self._log_step(batch, is_eager=False)

    def settle(self) -> None:
        self.attempt(self._raise_what_failed)
        super().settle()

    def _program(self, interventions: tuple[int, ...], factors: dict[int, float]) -> Program:
        program = defaultdict(list)
        for edit in (edit for one in interventions for edit in self._edits.get(one, ())):
            if edit.values is not None and edit.intervention in factors:
                edit = replace(edit, values=edit.values * factors[edit.intervention])
            program[self._taps.numbers[edit.site, edit.layer]].append(edit)
        return program

    def _what_to_copy(self) -> dict[str, list[tuple[int, int, float]]]:
        """For each slot of each field: the tap, which of its buffers, and the scale."""
        copies: dict[str, dict[int, tuple[int, int, float]]] = defaultdict(dict)
        for site in self._sites:
            number = self._taps.numbers[site.site, site.layer]
            scale = self.buffers.taps[number].scale
            for name, slot in site.slots:
                copies[name][slot] = (
                    (number, 1, 1) if site.site == "expert_ids" else (number, 0, scale)
                )
        return {name: [slots[n] for n in range(len(slots))] for name, slots in copies.items()}

    def _raise_what_failed(self) -> None:
        for site, misfired in zip(self.numbers.values(), self._misfired.tolist(), strict=True):
            if misfired:
                raise RuntimeError(
                    f"the compiled tap for {site} did not see a step's rows exactly once. Remove "
                    "the compiled taps, or compile them again."
                )
        if (number := int(self._failure) - 1) >= 0:
            tap, message = self.buffers.taps[number], NOT_FINITE
            if isinstance(tap, ChoiceTap):
                number, message = tap.logits or 0, UNMASKED
            edits = [e for e in self._plan.edits if self._taps.numbers[e.site, e.layer] == number]
            named = " or ".join(str(edit.intervention) for edit in edits)
            raise UsageError(message.format(edit=edits[0], number=named))


def _scaled(rows: torch.Tensor, scale: float) -> torch.Tensor:
    return rows if scale == 1 else rows.float() * scale
