"""The part of ``lensvllm check`` that proves and times compiled taps."""

from __future__ import annotations

import time
from contextlib import nullcontext

from lensvllm.compiled_taps.compile_taps import compile_taps
from lensvllm.engine.client.discover import ordinary_tokens
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import run_forced
from lensvllm.engine.cuda_graphs import has_graphs
from lensvllm.errors import LensError
from lensvllm.recording.capture import capture

_PROMPTS, _PROMPT_TOKENS, _ROUNDS = 4, 8, 3


def check_compiled_taps(client: Client) -> tuple[bool, str]:
    """Whether they passed their proof, and a sentence about it."""
    # A GPU needs more steps, or opening the store would be most of the time.
    wanted = 8 if client.config.device_config.device_type == "cpu" else 200
    new_tokens = min(wanted, client.config.model_config.max_model_len - _PROMPT_TOKENS)
    prompts = [ordinary_tokens(client, _PROMPT_TOKENS)] * _PROMPTS

    def seconds(records: bool) -> float:
        began = time.perf_counter()
        with capture(client.llm, progress=False) if records else nullcontext():
            run_forced(client, prompts, new_tokens)
        return time.perf_counter() - began

    def quickest() -> list[float]:
        return [min(seconds(records) for _ in range(_ROUNDS)) for records in (False, True)]

    plain, eager = quickest()
    try:
        with compile_taps(client.llm) as taps:
            idle, compiled = quickest()
    except LensError as error:
        return False, str(error)
    return True, (
        f"compiled taps, {'in' if has_graphs(client.config) else 'without'} CUDA graphs, are "
        f"within {taps.error:.1g} of an eager capture. Against {plain:.2f} s for {_PROMPTS} "
        f"requests of {new_tokens} new tokens, they take {idle / plain:.2f} times as long when "
        f"idle and {compiled / plain:.2f} to record every layer. Eagerly that takes "
        f"{eager / plain:.2f}."
    )
