"""Leaving compiled code and CUDA graphs for one step, without touching what was compiled."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.discovery.structure import ModelStructure
from lensvllm.engine.monkeypatch import patch
from lensvllm.engine.worker.model_runners import Runner


class EagerSwitch:
    def __init__(self, worker: Any, runner: Runner) -> None:
        modules = list(worker.get_model().modules())
        compilation = worker.vllm_config.compilation_config
        self._runner = runner
        self._decorated = [m for m in modules if not getattr(m, "do_not_compile", True)]
        self._stock = [m for m in modules if m._compiled_call_impl is not None]
        compiled = bool(self._decorated or self._stock)
        graphs = compilation.cudagraph_mode
        self.always_eager = not compiled and (graphs is None or graphs.name == "NONE")
        # Outside compiled code, vLLM's small ops would each compile on first use, in the middle
        # of a step. FlexAttention alone must stay compiled, or it builds whole attention maps.
        backends = (type(getattr(layer, "impl", None)).__name__ for layer in modules)
        self._hold_compiler = compiled and not any("Flex" in name for name in backends)

    def engage(self, undo: ExitStack) -> None:
        self._runner.bypass_graphs(undo)
        for module in self._decorated:
            patch(undo, module, "do_not_compile", True)
        for module in self._stock:
            patch(undo, module, "_compiled_call_impl", None)
        if self._hold_compiler:
            undo.enter_context(torch.compiler.set_stance("force_eager"))


def unfuse_activations(undo: ExitStack) -> None:
    """Fused with FP8 or FP4 quantization, an activation reaches its projection already rounded."""
    if fusing := sys.modules.get("vllm.model_executor.layers.fusion.fused_act_quant"):
        patch(undo, fusing, "_FUSED_ACT_QUANT", {})


def keep_to_one_stream(undo: ExitStack, structure: ModelStructure) -> None:
    """On a CUDA stream of their own, shared experts' taps would race with the router's."""
    for found in structure.experts.values():
        if getattr(shared := found[0].runner.shared_experts, "_stream", None) is not None:
            patch(undo, shared, "_stream", None)
