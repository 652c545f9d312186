"""Getting a model's facts, by one short request the first time, and after its weights change."""

from __future__ import annotations

import secrets
from contextlib import ExitStack
from typing import Any

from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import quiet_params
from lensvllm.engine.client.offline_llm.ledger_adapter import abort_requests
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.protocol import mark_request
from lensvllm.engine.rpc import worker_error
from lensvllm.errors import EngineError

# Odd, so that tokens padded or sharded across ranks show in a shape.
_TOKENS = 23


def discover(client: Client) -> ModelFacts:
    client.require_plugin()
    workers = client.ask("findings", is_awake=not client.is_sleeping())
    if None in workers:
        with client.exclusive(), deferred_interrupt():
            _run_request(client)
        workers = client.ask("findings", is_awake=False)
    if None in workers:
        raise EngineError(
            f"Worker {workers.index(None)} never ran the request by which lensvllm learns the "
            "model. Run lensvllm doctor, and check that llm.generate() works."
        )
    client.note_checkpoint(workers[0]["checkpoint"])
    return ModelFacts(client.model, workers, client.config, client.ask)


def ordinary_tokens(client: Client, count: int) -> list[int]:
    vocabulary = client.config.model_config.get_vocab_size()
    # Special and placeholder tokens crowd the two ends of a vocabulary.
    return [vocabulary // 8 + 37 * i % max(vocabulary // 4, 1) for i in range(count)]


def _run_request(client: Client) -> None:
    engine, model, mark = client.engine, client.config.model_config, secrets.token_hex(8)
    scheduler = client.config.scheduler_config
    count = min(_TOKENS, model.max_model_len - 1, scheduler.max_num_batched_tokens)

    def add(original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        mark_request(request, mark)
        original(request, *args, **kwargs)

    with ExitStack() as undo:
        client.start(undo, undo, "start_discovery", mark)
        undo.callback(abort_requests, engine)
        wrap(undo, engine.output_processor, "add_request", add)
        prompt = {"type": "token", "prompt_token_ids": ordinary_tokens(client, count)}
        engine.add_request(f"lensvllm-{mark}", prompt, quiet_params(client))
        while engine.has_unfinished_requests():
            engine.step()
        for rank, status in enumerate(client.ask("sync", mark=mark, release=[])):
            if status["fault"]:
                raise worker_error(status["fault"], f"Examining the model in worker {rank}")
