"""Reducing each linear layer's input as it passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from lensvllm.engine.discovery.structure import as_items, flat_rows
from lensvllm.engine.protocol import pack
from lensvllm.engine.taps import ModuleTap, Tap
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.ranges.linear_inputs import Input, InputFinder
from lensvllm.engine.worker.ranges.moments import BYTES_PER_CHANNEL, MomentTable
from lensvllm.errors import UsageError
from lensvllm.spool.transfer import to_device
from lensvllm.units import format_bytes


class RangeObserver:
    """Its taps see the values after every change."""

    def __init__(
        self,
        block: WorkerBlock,
        finder: InputFinder,
        layers: list[int] | None,
        routers: list[list[Any]],
    ) -> None:
        self._block = block
        self._found = list(finder.find(layers, {layer: why for layer, why in routers}))  # noqa: C416
        self._inputs = [one for one in self._found if not one.problem]
        self._table = _allocate(self._inputs, block.device)
        self._by_router: dict[int, list[int]] = defaultdict(list)
        for number, one in enumerate(self._inputs):
            if one.experts:
                self._by_router[one.layer or 0].append(number)
        self.moe_layers = set(self._by_router)
        """The layers for which ``routed`` must be called."""
        self._rows = 0
        self._reached: dict[str, int] = {}
        """For each running request, the position after the last one counted."""
        self._keep: torch.Tensor | slice | None = None
        self._fired: list[int] = []

    def describe(self) -> list[dict[str, Any]]:
        """Every input. ``counts`` and ``read`` have those without a problem, in this order."""
        return [one.describe() for one in self._found]

    def counts(self) -> dict[str, Any]:
        return {"rows": self._rows, "counts": pack(self._table.counts())}

    def read(self, start: int, size: int) -> dict[str, Any]:
        return pack(self._table.read(start, size))

    def taps(self) -> Iterator[Tap]:
        for number, one in enumerate(self._inputs):
            if one.module is not None:
                see = self._block.guarded(partial(self._see, number))
                yield (
                    ModuleTap(one.module, after=see)
                    if one.item is None
                    else ModuleTap(one.module, see)
                )

    def begin(self, batch: Batch) -> None:
        schedule, spans = self._block.schedule, []
        self._fired = [0] * len(self._inputs)
        self._reached = {i: at for i, at in self._reached.items() if i in schedule.requests}
        for request_id, span in schedule.spans(batch).items():
            # A preempted request starts again from position 0.
            first = schedule.starts[request_id] + schedule.wanted[request_id].start
            if fresh := span[max(self._reached.get(request_id, 0) - first, 0) :]:
                self._reached[request_id] = first + len(span)
                spans.append(fresh)
        count = sum(map(len, spans))
        self._rows += count
        if not spans:
            self._keep = None
        elif count == spans[-1].stop - spans[0].start:
            self._keep = slice(spans[0].start, spans[-1].stop)
        else:
            rows = np.concatenate([np.arange(span.start, span.stop) for span in spans])
            self._keep = to_device(rows, self._block.device)

    @torch.inference_mode()
    def routed(self, layer: int, hidden_states: torch.Tensor, ids: torch.Tensor) -> None:
        for number in self._by_router[layer]:
            self._fired[number] += 1
            if self._keep is None:
                continue
            one, moments = self._inputs[number], self._table.parts[number]
            rows, chosen = hidden_states[self._keep], ids[self._keep].long()
            if one.math:
                places, values = one.math.activations(rows, chosen)
                moments.add_by_group(values, places)
            else:
                picks = torch.arange(chosen.numel(), device=chosen.device) // chosen.shape[1]
                own = rows[:, one.channels.start : one.channels.stop]
                moments.add_by_group(own, chosen.flatten(), picks)

    def end(self) -> None:
        for one, count in zip(self._inputs, self._fired, strict=True):
            if count != 1:
                raise RuntimeError(
                    f"{one.names[0]} was called {count} times in one step, not once: the model ran "
                    "by a path that bypasses it. Build the LLM with enforce_eager=True, or leave "
                    "its layer out of layers=."
                )

    @torch.inference_mode()
    def _see(self, number: int, given: Any, named: dict[str, Any] | None = None) -> None:
        one, count = self._inputs[number], self._block.padded_rows
        self._fired[number] += 1
        if self._keep is None:
            return
        tensor = (*as_items(given), *(named or {}).values())[one.item or 0]
        rows = flat_rows(tensor, count)
        width = len(one.channels) if one.is_shard else one.width
        if rows is None or rows.shape[1] != width or rows.element_size() < 2:
            found = tuple(getattr(tensor, "shape", ())), getattr(tensor, "dtype", type(tensor))
            raise RuntimeError(
                f"{one.names[0]} was given {found}, not {count} unquantized rows of "
                f"{width} channels. Leave its layer out of layers=."
            )
        own = rows if one.is_shard else rows[:, one.channels.start : one.channels.stop]
        self._table.parts[number].add(own[self._keep])


def _allocate(inputs: list[Input], device: torch.device) -> MomentTable:
    shapes = [(len(one.held) if one.experts else 1, len(one.channels)) for one in inputs]
    try:
        return MomentTable(shapes, device)
    except (torch.OutOfMemoryError, MemoryError) as error:
        size = format_bytes(sum(groups * width for groups, width in shapes) * BYTES_PER_CHANNEL)
        raise UsageError(
            f"These ranges take {size} on {device}, which has less to spare. Collect some layers= "
            "at a time, pass experts=False, or build the LLM with less gpu_memory_utilization."
        ) from error
