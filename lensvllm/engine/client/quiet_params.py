"""The settings of the requests that lensvllm sends for itself."""

from __future__ import annotations

from typing import Any

from lensvllm.engine.client.engine_client import EngineClient


def quiet_params(client: EngineClient, **sampling: Any) -> Any:
    """For any model. A pooling one ignores ``sampling``."""
    from vllm import PoolingParams, SamplingParams

    tasks = client.supported_tasks()
    if "generate" in tasks:
        # Greedy and seeded, so that it draws nothing from the engine's random numbers.
        sampling = {"max_tokens": 1, "temperature": 0, "seed": 0, "detokenize": False} | sampling
        return SamplingParams(**sampling)
    return PoolingParams(task=next((t for t in ("embed", "classify") if t in tasks), tasks[0]))
