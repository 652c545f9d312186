"""What an API server knows of its model, and the compiling of taps at start-up."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from msgspec import msgpack

from lensvllm.compiled_taps.compile_taps import install_taps
from lensvllm.engine.api_server.cores import CoreClient, Cores
from lensvllm.engine.client.async_llm.block_thread import BlockThread
from lensvllm.engine.client.discover import discover
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.server_messages import Array, ModelReply
from lensvllm.errors import UnsupportedError
from lensvllm.recording.options import CaptureOptions
from lensvllm.server.settings import Settings

T = TypeVar("T")
log = logging.getLogger("vllm.lensvllm")


@dataclass(frozen=True)
class Model:
    id: str
    facts: ModelFacts
    """It asks the workers nothing more."""
    reply: bytes


class ServedModel:
    """Make it in the loop. It raises if the server's settings cannot be recorded."""

    def __init__(self, cores: Cores, settings: Settings) -> None:
        self._cores, self._settings, self._thread = cores, settings, BlockThread()
        self._clients = [CoreClient(cores, rank, self._thread) for rank in cores.ranks]
        self._turn = asyncio.Lock()

    async def prepare(self) -> None:
        """Before the first request. Of several API servers, the first does the work."""
        if self._settings.compile_taps:
            await self._alone(self._compile)
        self.latest = await self._alone(self._examine)
        self.vocabulary = vocabulary = self._clients[0].vocabulary
        arrays = vocabulary.data, vocabulary.ends, vocabulary.special
        self.vocabulary_reply = msgpack.encode(list(map(Array.of, arrays)))

    async def current(self, unless_still: str | None = None) -> Model:
        """The model is examined again if its weights have changed."""
        if self.latest.id != unless_still:
            self.latest = await self._alone(partial(self._examine, self.latest))
        return self.latest

    def encode(self, text: str) -> list[int]:
        if (tokenizer := self._clients[0].tokenizer) is None:
            raise UnsupportedError("This server has no tokenizer. Give token ids.")
        return list(tokenizer.encode(text, add_special_tokens=False))

    async def _alone(self, job: Callable[[], T]) -> T:
        async with self._turn, self._cores.claimed():
            try:
                return await asyncio.wrap_future(self._thread.submit(job))
            finally:
                self._thread.give_warnings()

    def _compile(self) -> None:
        settings = self._settings
        options = CaptureOptions(settings.tap_sites, settings.tap_layers)
        install = partial(install_taps, options=options, tolerance=settings.tap_tolerance)
        for client in self._clients:
            if discover(client).compiled_places is None:
                log.info("Compiling lensvllm's taps, which takes as long as vLLM's own compiling.")
                log.info("%r", install(client, progress=False))

    def _examine(self, known: Model | None = None) -> Model:
        client, (facts, *others) = self._clients[0], map(discover, self._clients)
        if any(_shared_weights(other) != _shared_weights(facts) for other in others):
            raise UnsupportedError(
                "The server's data-parallel engines hold different weights, or run them in "
                "different ways. Give them all one checkpoint, and one kind of device."
            )
        weights = [worker["weights"] for one in (facts, *others) for worker in one.workers]
        identity = hashlib.sha256(repr((facts.model, weights)).encode()).hexdigest()
        if known and known.id == identity:
            return known
        reply = ModelReply(
            identity,
            facts.model,
            facts.workers,
            facts.settings,
            {question: facts.ask(question) for question in ("details", "expert_problems")},
            client.bos_token_id,
            len(self._clients),
            self._settings.lease_seconds,
        )
        return Model(reply.id, reply.facts(), msgpack.encode(reply))


def _shared_weights(facts: ModelFacts) -> list[Any]:
    """The engines of an MoE each hold a share of the experts, so only their norms compare."""
    return [one["weights"]["norms"] if facts.is_moe else one["weights"] for one in facts.workers]
