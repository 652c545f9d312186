"""Taps as hooks, with a tapped step run outside compiled code and CUDA graphs.

What was compiled is not touched, so the next step without taps uses it again.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.discovery.structure import ModelStructure
from lensvllm.engine.monkeypatch import patch, wrap
from lensvllm.engine.taps import ModuleTap, RouterTap, TapGuard
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.model_runners import Runner


class EagerHooks:
    def __init__(self, worker: Any, runner: Runner) -> None:
        modules = list(worker.get_model().modules())
        compilation = worker.vllm_config.compilation_config
        self._runner = runner
        self._decorated = [m for m in modules if not getattr(m, "do_not_compile", True)]
        self._stock = [m for m in modules if m._compiled_call_impl is not None]
        compiled = bool(self._decorated or self._stock)
        graphs = compilation.cudagraph_mode
        self._is_always_eager = not compiled and (graphs is None or graphs.name == "NONE")
        # Outside compiled code, vLLM's small ops would each compile on first use, in the middle
        # of a step. FlexAttention alone must stay compiled, or it builds whole attention maps.
        backends = (type(getattr(layer, "impl", None)).__name__ for layer in modules)
        self._hold_compiler = compiled and not any("Flex" in name for name in backends)
        self._hooks = ExitStack()
        self._hooked: set[WorkerBlock] = set()

    def engage(self, block: WorkerBlock, step: ExitStack) -> None:
        self._leave_compiled_code(step)
        if block in self._hooked:
            return
        self._hooked.add(block)
        if block.looks_inside_mlps:
            _expose_mlps(self._hooks, block.structure)
        for tap in block.taps():
            if isinstance(tap, ModuleTap):
                _hook_module(self._hooks, tap)
            else:
                _hook_router(self._hooks, tap, block)

    def release(self) -> None:
        # Blocks wrap the same methods, so their hooks can only come off together.
        self._hooked.clear()
        self._hooks.close()

    def is_eager(self, is_engaged: bool) -> bool:
        return is_engaged or self._is_always_eager

    def _leave_compiled_code(self, undo: ExitStack) -> None:
        self._runner.bypass_graphs(undo)
        for module in self._decorated:
            patch(undo, module, "do_not_compile", True)
        for module in self._stock:
            patch(undo, module, "_compiled_call_impl", None)
        if self._hold_compiler:
            undo.enter_context(torch.compiler.set_stance("force_eager"))


def _hook_module(undo: ExitStack, tap: ModuleTap) -> None:
    module, before, after = tap.module, tap.before, tap.after
    if hasattr(module, "do_not_compile") or hasattr(module, "impl"):
        # vLLM's compile decorator calls forward() itself, so that torch's hooks never fire. Its
        # Transformers back end does the same to attention.
        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if before:
                before(args, kwargs)
            output = original(*args, **kwargs)
            if after:
                after(output)
            return output

        wrap(undo, module, "forward", forward)
        return
    if before:
        hook = module.register_forward_pre_hook(lambda _, a, k: before(a, k), with_kwargs=True)
        undo.callback(hook.remove)
    if after:
        undo.callback(module.register_forward_hook(lambda _, __, out: after(out)).remove)


def _hook_router(undo: ExitStack, tap: RouterTap, guard: TapGuard) -> None:
    runner, see_logits, see_choice = tap.runner, tap.see_logits, tap.see_choice

    def route(original: Any, hidden_states: Any, router_logits: Any, *args: Any, **kw: Any) -> Any:
        if see_logits:
            see_logits(router_logits)
        chosen = original(hidden_states, router_logits, *args, **kw)
        see_choice(chosen[0], chosen[1], hidden_states)
        return chosen

    def on_a_copy(hidden_states: Any, router_logits: Any, **kw: Any) -> Any:
        return runner.router._compute_routing(hidden_states, router_logits.clone(), None, **kw)

    def recompute(given: dict[str, Any]) -> None:
        inputs = given["hidden_states"], given["router_logits"]
        route(on_a_copy, *inputs, input_ids=given.get("input_ids"))

    def apply_fused(original: Any, *args: Any, **given: Any) -> Any:
        guard.guarded(recompute, is_collective=True)(given)
        return original(*args, **given)

    if runner.is_monolithic:
        wrap(undo, runner, "_apply_quant_method", apply_fused)
    else:
        wrap(undo, runner.router, "_compute_routing", route)


def _expose_mlps(undo: ExitStack, structure: ModelStructure) -> None:
    # Fused with FP8 or FP4 quantization, an activation reaches its projection already rounded.
    if fusing := sys.modules.get("vllm.model_executor.layers.fusion.fused_act_quant"):
        patch(undo, fusing, "_FUSED_ACT_QUANT", {})
    # On a CUDA stream of their own, shared experts' taps would race with the router's.
    for found in structure.experts.values():
        if getattr(shared := found[0].runner.shared_experts, "_stream", None) is not None:
            patch(undo, shared, "_stream", None)
