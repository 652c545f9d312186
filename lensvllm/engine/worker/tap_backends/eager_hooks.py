"""Taps as hooks, with a tapped step run outside compiled code and CUDA graphs.

What was compiled is not touched, so the next step without taps uses it again.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lensvllm.engine.cuda_graphs import has_graphs
from lensvllm.engine.discovery.structure import ModelStructure
from lensvllm.engine.monkeypatch import patch
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.fused_kernels import FusedKernels
from lensvllm.engine.worker.hooks import hook
from lensvllm.engine.worker.model_runners import Batch, Runner

_SHARDS_LARGE_STEPS = "use_residual_sequence_parallel"


class EagerHooks:
    def __init__(self, worker: Any, runner: Runner) -> None:
        modules = list(worker.get_model().modules())
        self._runner = runner
        self._decorated = [m for m in modules if not getattr(m, "do_not_compile", True)]
        self._stock = [m for m in modules if m._compiled_call_impl is not None]
        compiled = bool(self._decorated or self._stock)
        self.is_always_eager = not compiled and not has_graphs(worker.vllm_config)
        self._kernels = FusedKernels(worker) if compiled else None
        # Outside compiled code, vLLM's small ops would each compile on first use, in the middle
        # of a step. FlexAttention alone must stay compiled, or it builds whole attention maps.
        backends = (type(getattr(layer, "impl", None)).__name__ for layer in modules)
        self._hold_compiler = compiled and not any("Flex" in name for name in backends)
        # These divide a large step's rows between the ranks, which no short request shows.
        self._sharding = [m for m in modules if getattr(m, _SHARDS_LARGE_STEPS, False)]
        self._hooks = ExitStack()
        self._hooked: set[WorkerBlock] = set()

    def engage(self, blocks: Sequence[WorkerBlock], scheduled: Any, step: ExitStack) -> None:
        self._leave_compiled_code(step)
        for block in blocks:
            if block not in self._hooked:
                self._hooked.add(block)
                block.attempt(self._hook, block)

    def begin(self, block: WorkerBlock, batch: Batch) -> None:
        block.begin(batch)

    def end(self, block: WorkerBlock, batch: Batch) -> None:
        block.end(batch, is_eager=True)

    def release(self) -> None:
        # Blocks wrap the same methods, so their hooks can only come off together.
        self._hooked.clear()
        self._hooks.close()

    def _hook(self, block: WorkerBlock) -> None:
        if block.looks_inside_mlps:
            _expose_mlps(self._hooks, block.structure)
        for tap in block.taps():
            hook(self._hooks, tap, partial(block.guarded, is_collective=True))

    def _leave_compiled_code(self, undo: ExitStack) -> None:
        self._runner.bypass_graphs(undo)
        for module in self._decorated:
            patch(undo, module, "do_not_compile", True)
        for module in self._stock:
            patch(undo, module, "_compiled_call_impl", None)
        for module in self._sharding:
            patch(undo, module, _SHARDS_LARGE_STEPS, False)
        if self._kernels:
            self._kernels.switch_on(undo)
        if self._hold_compiler:
            undo.enter_context(torch.compiler.set_stance("force_eager"))


def _expose_mlps(undo: ExitStack, structure: ModelStructure) -> None:
    # Fused with FP8 or FP4 quantization, an activation reaches its projection already rounded.
    if fusing := sys.modules.get("vllm.model_executor.layers.fusion.fused_act_quant"):
        patch(undo, fusing, "_FUSED_ACT_QUANT", {})
    # On a CUDA stream of their own, shared experts' taps would race with the router's.
    for found in structure.experts.values():
        if getattr(shared := found[0].runner.shared_experts, "_stream", None) is not None:
            patch(undo, shared, "_stream", None)
