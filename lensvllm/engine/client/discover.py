"""Getting a model's facts, by one short request the first time, and after its weights change."""

from __future__ import annotations

import secrets
from contextlib import ExitStack

from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.provenance import engine_settings
from lensvllm.engine.client.quiet_params import quiet_params
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.rpc import worker_error
from lensvllm.errors import EngineError

# Odd, so that tokens padded or sharded across ranks show in a shape.
_TOKENS = 23


def discover(client: EngineClient) -> ModelFacts:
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
    return ModelFacts(client.model, workers, engine_settings(client), client.ask)


def ordinary_tokens(client: EngineClient, count: int) -> list[int]:
    vocabulary = client.config.model_config.get_vocab_size()
    # Special and placeholder tokens crowd the two ends of a vocabulary.
    return [vocabulary // 8 + 37 * i % max(vocabulary // 4, 1) for i in range(count)]


def _run_request(client: EngineClient) -> None:
    model, mark = client.config.model_config, secrets.token_hex(8)
    scheduler = client.config.scheduler_config
    count = min(_TOKENS, model.max_model_len - 1, scheduler.max_num_batched_tokens)
    prompt = {"type": "token", "prompt_token_ids": ordinary_tokens(client, count)}
    with ExitStack() as undo:
        client.start(undo, undo, "start_discovery", mark)
        client.run_alone(mark, prompt, quiet_params(client))
        for rank, status in enumerate(client.ask("sync", mark=mark, release=[])):
            if status["fault"]:
                raise worker_error(status["fault"], f"Examining the model in worker {rank}")
