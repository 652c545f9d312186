"""How much of a worker's device is left, beside what its engine keeps free for a step."""

from __future__ import annotations

from typing import Any

import torch


def spare_bytes(worker: Any) -> int:
    device = torch.device(worker.model_runner.device)
    if device.type != "cuda":
        import psutil

        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    # From 0.35 on, vLLM caps what torch may take.
    cap = torch.cuda.get_per_process_memory_fraction(device) * total
    reachable = min(free + torch.cuda.memory_reserved(device), cap)
    cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    for_a_step = max(
        getattr(cache, "reserved_headroom_bytes", 0), getattr(worker, "peak_activation_memory", 0)
    )
    return max(int(reachable - torch.cuda.memory_allocated(device) - for_a_step), 0)
