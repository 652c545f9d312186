"""A worker's side of a capture: tap the planned sites and spool every step."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from lensvllm.disk import Scratch, machine_id
from lensvllm.engine.anatomy import as_items, as_rows
from lensvllm.engine.patching import watch_module
from lensvllm.engine.probe import Probe
from lensvllm.engine.routers import tap_router
from lensvllm.engine.runners import Batch
from lensvllm.engine.stage import StagePlan
from lensvllm.engine.steps import StepWatcher
from lensvllm.staging.block import INDEX
from lensvllm.staging.spool import SpoolWriter
from lensvllm.staging.stager import Stager
from lensvllm.staging.transfer import transfer_for


class Recorder(StepWatcher):
    """One rank of each pipeline stage records. Its peers hold the same values."""

    def __init__(
        self, worker: Any, mark: str, tokens: str, plan: StagePlan, probe: Probe, undo: ExitStack
    ) -> None:
        """``undo`` takes the spool away, so it must outlive the taps."""
        super().__init__(worker, mark, tokens)
        self._plan, self._probe = plan, probe
        self._widths = {field.name: field.width for field in plan.fields}
        self._shapes: dict[str, tuple[int, int]] = {}
        self._fired: dict[str, list[int]] = {}
        self._step = 0
        self._scratch = Scratch()
        undo.callback(self._scratch.remove)
        self.spool = SpoolWriter(self._scratch.path)
        undo.callback(self.spool.close)
        device = torch.device(self.runner.runner.device)
        self._transfer = transfer_for(device)
        undo.callback(self._transfer.close)
        self._stager = Stager(plan.fields, device, self._transfer, self.spool)

    def address(self) -> dict[str, str]:
        return {"folder": str(self._scratch.path), "machine": machine_id()}

    def drain(self) -> None:
        """Wait until every step so far is in the spool."""
        self.attempt(self._transfer.drain)

    def attach(self, undo: ExitStack) -> None:
        plan, anatomy = self._plan, self._probe.anatomy
        if "embed" in self._widths:
            watch_module(undo, anatomy.layers[0], before=self.tap(self._put_embed))
        for slot, (number, items) in enumerate(zip(plan.layers, plan.stream_items, strict=True)):
            put = partial(self._put_items, "resid_post", slot, items)
            watch_module(undo, anatomy.layers[number], after=self.tap(put))
        for slot, number in enumerate(plan.moe_layers):
            source, put_logits = self._probe.logits_source(number), None
            if "router_logits" in self._widths and source is None:
                put_logits = partial(self._put, "router_logits", slot)
            elif "router_logits" in self._widths and source is not None:
                put = partial(self._put_items, "router_logits", slot, [source[1]])
                watch_module(undo, source[0], after=self.tap(put))
            experts, put_choice = anatomy.experts[number][0], None
            if "expert_ids" in self._widths:
                put_choice = partial(self._put_choice, slot, experts.runner.routed_scaling_factor)
            tap_router(undo, self, experts, put_logits, put_choice)

    def begin(self, batch: Batch, keep: np.ndarray | None) -> None:
        self._stager.begin(batch.rows, keep)
        self._shapes = {name: (batch.rows, width) for name, width in self._widths.items()}
        self._fired = {field.name: [0] * field.slots for field in self._plan.fields}
        self._stager.put(INDEX.name, 0, batch.index())
        self._fired[INDEX.name][0] += 1

    def end(self, batch: Batch) -> None:
        for name, counts in self._fired.items():
            if counts.count(1) != len(counts):
                slot = next(slot for slot, count in enumerate(counts) if count != 1)
                raise RuntimeError(
                    f"the tap for {self._plan.describe(name, slot)} fired {counts[slot]} times in "
                    f"step {self._step}, not once: the model ran by a path that bypasses it. "
                    "Build the LLM with enforce_eager=True."
                )
        self._log(len(batch.request_ids), batch.rows, eager=True, request_ids=batch.request_ids)

    def skip(self, requests: int, rows: int) -> None:
        self._stager.begin(0)
        self._log(requests, rows, eager=self.eager.always_eager)

    def _log(self, requests: int, tokens: int, **more: Any) -> None:
        self._stager.end({"step": self._step, "requests": requests, "tokens": tokens, **more})
        self._step += 1

    def _put_embed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        key = self._plan.embed_argument
        self._put("embed", 0, args[key] if isinstance(key, int) else kwargs[str(key)])

    def _put_items(self, name: str, slot: int, items: list[int], output: Any) -> None:
        values = as_items(output)
        self._put(name, slot, values[items[0]], values[items[1]] if len(items) > 1 else None)

    def _put_choice(self, slot: int, scale: float, weights: Any, ids: torch.Tensor) -> None:
        # vLLM applies this factor to the experts' output; Transformers has it in the weights.
        self._put("expert_weights", slot, weights if scale == 1 else weights.float() * scale)
        # Some kernels ask for unsigned ids, for which torch has few operations.
        self._put("expert_ids", slot, ids.view(torch.int32) if ids.dtype is torch.uint32 else ids)

    def _put(self, name: str, slot: int, value: Any, addend: Any = None) -> None:
        shape = self._shapes[name]
        if value.shape != shape:
            value = self._real_rows(name, slot, value)
        if addend is not None and addend.shape != shape:
            addend = self._real_rows(name, slot, addend)
        self._stager.put(name, slot, value, addend)
        self._fired[name][slot] += 1

    def _real_rows(self, name: str, slot: int, value: torch.Tensor) -> torch.Tensor:
        assert self.batch is not None
        padded = self.batch.padded_rows, self._widths[name]
        if (rows := as_rows(value, *padded)) is None:
            raise RuntimeError(
                f"{self._plan.describe(name, slot)} has shape {tuple(value.shape)}, not {padded}"
            )
        return rows[: self.batch.rows]
