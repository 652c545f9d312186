"""Choosing the client for the engine that a block is given."""

from __future__ import annotations

from typing import Any

from lensvllm.engine.client.async_llm.block_thread import current_thread
from lensvllm.engine.client.async_llm.client import AsyncClient
from lensvllm.engine.client.engine_client import EngineClient, is_vllm_class
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.errors import WrongTypeError


def connect(llm: Any) -> EngineClient:
    thread = current_thread.get()
    if thread and is_vllm_class(llm, "AsyncLLM"):
        return AsyncClient(llm, thread)
    if thread and is_vllm_class(llm, "LLM"):
        raise WrongTypeError("`async with` is for an AsyncLLM. With a vllm.LLM, use plain `with`.")
    return Client(llm)
