"""Putting a tap on a module or a router, so that it fires whenever their Python runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.taps import ModuleTap, RouterTap, Tap, given_items


def hook(undo: ExitStack, tap: Tap, guarded: Callable[[Any], Any] = lambda call: call) -> None:
    """``guarded`` wraps the one thing that a hook computes itself: a fused router's choice."""
    if isinstance(tap, ModuleTap):
        _hook_module(undo, tap)
    else:
        _hook_router(undo, tap, guarded)


def _hook_module(undo: ExitStack, tap: ModuleTap) -> None:
    module, before, after = tap.module, tap.before, tap.after
    # vLLM's compile decorator calls forward() itself, so that torch's hooks never fire. Its
    # Transformers back end does the same to attention.
    skips_hooks = hasattr(module, "do_not_compile") or hasattr(module, "impl")
    if skips_hooks or tap.method or tap.fills_arguments:

        def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if before:
                before(args, kwargs)
            output = original(*args, **kwargs)
            if after:
                after(given_items(args, kwargs) if tap.fills_arguments else output)
            return output

        wrap(undo, module, tap.method or "forward", forward)
        return
    if before:
        hook = module.register_forward_pre_hook(lambda _, a, k: before(a, k), with_kwargs=True)
        undo.callback(hook.remove)
    if after:
        undo.callback(module.register_forward_hook(lambda _, __, out: after(out)).remove)


def _hook_router(undo: ExitStack, tap: RouterTap, guarded: Callable[[Any], Any]) -> None:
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
        guarded(recompute)(given)
        return original(*args, **given)

    if runner.is_monolithic:
        wrap(undo, runner, "_apply_quant_method", apply_fused)
    else:
        wrap(undo, runner.router, "_compute_routing", route)
