"""Smaller steps while a compiled engine runs eagerly. This runs in the engine core.

vLLM keeps free what the largest compiled step needs, and gives the rest to the KV cache. An eager
step holds more for each row, and running out of memory inside a step ends the engine.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from lensvllm.engine.monkeypatch import patch, require

LEAST_ROWS = 2048
"""A step this small fits in the margin that vLLM adds, and a smaller one would only be slow."""


def halve_steps(core: Any, undo: ExitStack) -> None:
    config, scheduler = core.vllm_config.scheduler_config, core.scheduler
    # A prompt or an image that cannot be split would wait for ever.
    if config.enable_chunked_prefill and not config.disable_chunked_mm_input:
        require(scheduler, "max_num_scheduled_tokens", "block_size")
        rows = scheduler.max_num_scheduled_tokens
        least = max(LEAST_ROWS, scheduler.block_size)
        patch(undo, scheduler, "max_num_scheduled_tokens", min(rows, max(rows // 2, least)))
