"""Choosing the client for the engine or server that a block is given."""

from __future__ import annotations

from typing import Any

from lensvllm.engine.client.async_llm.block_thread import current_thread
from lensvllm.engine.client.async_llm.client import AsyncClient
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.engine_client import EngineClient, is_vllm_class
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.server.client import ServerClient
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.urls import is_url

AnyClient = EngineClient | ServerClient


def connect(llm: Any, api_key: Any = None) -> AnyClient:
    if is_url(llm):
        return ServerClient(llm, api_key)
    client, thread = None, current_thread.get()
    if thread and is_vllm_class(llm, "AsyncLLM"):
        client = AsyncClient(llm, thread)
    if thread and is_vllm_class(llm, "LLM"):
        raise WrongTypeError("`async with` is for an AsyncLLM. With a vllm.LLM, use plain `with`.")
    engine = client or Client(llm)
    if api_key is not None:
        raise UsageError("api_key= is for a server's URL, and this is an engine. Leave it out.")
    return engine


def model_facts(client: AnyClient) -> ModelFacts:
    return client.facts if isinstance(client, ServerClient) else discover(client)
