"""Taps that are in compiled code already, so that a tapped step stays there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.worker.compiled_taps.block import CompiledBlock
from lensvllm.engine.worker.compiled_taps.buffers import ChoiceTap, TapBuffers
from lensvllm.engine.worker.compiled_taps.operator import taps_calling
from lensvllm.engine.worker.model_runners import Batch, Runner


class CompiledBackend:
    """A step goes through the fixed buffers if its rows and edits fit, and may be a graph's replay.

    Any other step runs compiled code without graphs, where the operator calls the blocks' taps.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._programs: dict[Hashable, int] | None = None

    def engage(self, blocks: Sequence[CompiledBlock], scheduled: Any, step: ExitStack) -> None:
        buffers, self._programs = blocks[0].buffers, None
        if scheduled.total_num_scheduled_tokens <= buffers.rows:
            wanted = {key: one for b in blocks for key, one in b.programs(scheduled).items()}
            self._programs = buffers.edits.load(wanted)
        if self._programs is None:
            self._runner.bypass_graphs(step)
            step.enter_context(taps_calling(_OwnTaps(blocks)))
            return
        buffers.begin()
        if self._programs:
            # A graph applies them in every step, a block's or not.
            step.callback(buffers.edits.programs.zero_)
        step.enter_context(taps_calling(_BufferedTaps(blocks, buffers, self._programs)))

    def begin(self, block: CompiledBlock, batch: Batch) -> None:
        if self._programs is None:
            block.begin(batch)
        else:
            block.begin_buffered(batch, self._programs)

    def end(self, block: CompiledBlock, batch: Batch) -> None:
        if self._programs is None:
            block.end(batch, is_eager=False)
        else:
            block.end_buffered(batch)


class _OwnTaps:
    def __init__(self, blocks: Sequence[CompiledBlock]) -> None:
        self._blocks = blocks

    def __call__(self, number: int, tensors: list[torch.Tensor]) -> None:
        for block in self._blocks:
            for callback in block.callbacks.get(number, ()):
                callback(tensors)


class _BufferedTaps:
    """Where no graph is replayed, this does a graph's work, less what is known to do nothing."""

    def __init__(
        self, blocks: Sequence[CompiledBlock], buffers: TapBuffers, programs: dict[Hashable, int]
    ) -> None:
        self._blocks, self._buffers = blocks, buffers
        self._used: dict[int | None, set[int]] = defaultdict(set)
        for program in programs.values():
            for number, terms in buffers.edits.used[program].items():
                self._used[number] |= terms

    def __call__(self, number: int, tensors: list[torch.Tensor]) -> None:
        if blocks := [block for block in self._blocks if number in block.numbers]:
            tap = self._buffers.taps[number]
            used = self._used.get(tap.logits if isinstance(tap, ChoiceTap) else number, ())
            # For any other block, the tap then counts as not fired.
            blocks[0].attempt(self._buffers.fire, number, tensors, used)
