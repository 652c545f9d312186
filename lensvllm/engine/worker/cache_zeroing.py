"""Having vLLM clear each block of the KV cache before a request gets it, as it does for hybrids.

A change that is finite can overflow in a later layer, and leave NaN in the cache. Attention
multiplies the unused end of a block by 0, so the block's next user would get NaN too.
"""

from __future__ import annotations

from typing import Any

import torch

from lensvllm.engine.monkeypatch import require
from lensvllm.engine.rpc import METHOD, unwrap_each


def prepare_worker(worker: Any) -> None:
    """Raise here, where it harms no step, if this runner cannot clear a block."""
    require(runner := worker.model_runner, "_init_kv_zero_meta")
    with torch.inference_mode():
        runner._init_kv_zero_meta()
        # No request ever gets block 0.
        if hasattr(runner, "_zero_block_ids"):
            runner._zero_block_ids([0])
        else:
            runner.kv_block_zeroer.zero_block_ids([0])


def zero_reused_cache(core: Any) -> None:
    """In the core. It stays on, since a spoiled block can lie unused for any time."""
    require(scheduler := core.scheduler, "needs_kv_cache_zeroing", "kv_cache_manager.coordinator")
    if scheduler.needs_kv_cache_zeroing or not (managers := _managers(scheduler)):
        return
    for manager in managers:
        require(manager, "_record_new_block_ids")
    unwrap_each(core.collective_rpc(METHOD, None, ("prepare_zeroing", {})))
    for manager in managers:
        manager._record_new_block_ids = True
    scheduler.needs_kv_cache_zeroing = True


def _managers(scheduler: Any) -> list[Any]:
    """Those whose blocks vLLM would clear. Before 0.35, they do not say so themselves."""
    from vllm.v1.kv_cache_interface import AttentionSpec

    def is_cleared(manager: Any) -> bool:
        if hasattr(manager, "zeroes_new_blocks"):
            return bool(manager.zeroes_new_blocks)
        spec = manager.kv_cache_spec
        return isinstance(spec, AttentionSpec) and type(spec).__name__ != "CircularBufferSpec"

    return list(filter(is_cleared, scheduler.kv_cache_manager.coordinator.single_type_managers))
