"""The kernels of an ``enforce_eager`` engine, for the eager steps of a compiled one.

For Inductor's sake, a compiled engine spells out each norm, activation and quantization in plain
torch operations. Run eagerly, those take ten times the kernels, and much more memory.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch

from lensvllm.engine.monkeypatch import patch


class FusedKernels:
    """What the user chose, by ``custom_ops`` or ``ir_op_priority``, stays as it is."""

    def __init__(self, worker: Any) -> None:
        from vllm.config import CompilationMode, set_current_vllm_config
        from vllm.ir.op import IrOp
        from vllm.platforms import current_platform

        built = worker.vllm_config
        eager = copy.copy(built)
        compilation = eager.compilation_config = copy.copy(built.compilation_config)
        compilation.enabled_custom_ops, compilation.disabled_custom_ops = Counter(), Counter()
        compilation.mode = CompilationMode.NONE
        compilation.custom_ops = ["all" if op == "none" else op for op in compilation.custom_ops]
        self._forwards = []
        with set_current_vllm_config(eager):
            for op in _custom_ops(worker.get_model()):
                # The CPU's rotary kernel is wrong on the strided views of latent attention.
                if not (current_platform.is_cpu() and "rotary" in op.name):
                    self._forwards.append((op, op.dispatch_forward(compile_native=False)))
        default, fused = (
            asdict(current_platform.get_default_ir_op_priority(config)) for config in (built, eager)
        )
        chosen = asdict(built.kernel_config.ir_op_priority)
        self._priorities = [
            (IrOp.registry[name], providers)
            for name, providers in fused.items()
            if chosen[name] == default[name] != providers
        ]

    def switch_on(self, undo: ExitStack) -> None:
        from vllm.ir.op import enable_torch_wrap

        for op, forward in self._forwards:
            patch(undo, op, "_forward_method", forward)
        for op, providers in self._priorities:
            undo.enter_context(op.set_priority(providers))
        undo.enter_context(enable_torch_wrap(False))


def _custom_ops(model: Any) -> Iterator[Any]:
    """Some are no part of the model's tree: a quantized layer's method holds its own."""
    seen, pending = set(), [model]
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen.add(id(one))
        if "_forward_method" in vars(one):
            yield one
        pending += one.children() if isinstance(one, torch.nn.Module) else ()
        pending += (value for value in vars(one).values() if _may_hold_ops(value))


def _may_hold_ops(value: Any) -> bool:
    is_layer = type(value).__module__.startswith("vllm.model_executor.")
    return is_layer and hasattr(value, "__dict__") and not isinstance(value, torch.Tensor)
