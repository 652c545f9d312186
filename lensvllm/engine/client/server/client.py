"""The client of a server, with the calls that a block makes of an ``EngineClient``."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from lensvllm.engine import server_messages as messages
from lensvllm.engine.client.request_ledger import LedgerOwner
from lensvllm.engine.client.server.block_handle import ServerBlockHandle
from lensvllm.engine.client.server.connection import Connection
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.protocol import StagePlan
from lensvllm.errors import LensError, postponed_warnings, warn
from lensvllm.plan.vocabulary import Vocabulary

SYNC_SECONDS = 0.5


class ServerClient:
    """Making one checks its arguments. The first use asks the server about its model."""

    is_async = True
    can_wait_here = True
    proves_requests = True

    def __init__(self, url: str, api_key: Any) -> None:
        self.connection = Connection(url, api_key)
        self.tokenizer = _Tokenizer(self.connection)

    @cached_property
    def reply(self) -> messages.ModelReply:
        return self._get("model", messages.ModelReply)  # type: ignore[no-any-return]

    @cached_property
    def facts(self) -> ModelFacts:
        return self.reply.facts()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        arrays = self._get("vocabulary", list[messages.Array])
        return Vocabulary(*(array.to_numpy() for array in arrays))

    @property
    def model(self) -> str:
        return self.reply.model

    @property
    def bos_token_id(self) -> int | None:
        return self.reply.bos_token_id

    @property
    def vocabulary_size(self) -> int:
        return self.reply.settings.vocabulary_size

    def exclusive(self) -> AbstractContextManager[None]:
        """A server has many blocks."""
        return nullcontext()

    def paused(self) -> AbstractContextManager[None]:
        """While the block fetches nothing, the server fills up, and then refuses its requests."""
        return nullcontext()

    def weights_changed(self) -> bool:
        try:
            return bool(self._served.call("weights_changed"))
        except LensError as error:
            # The block's results are whole by now, so this does not fail it.
            self._warnings.append(
                f"It is unknown whether the weights changed in the block. {error}"
            )
            return False

    def ask(self, operation: str, **arguments: Any) -> list[Any]:
        """Of the workers' operations, a block can call only ``unembed``."""
        return [self._served.call(operation, arguments)]

    def start(
        self, spec: messages.BlockSpec, plans: list[StagePlan], block: LedgerOwner, files: ExitStack
    ) -> ServerBlockHandle:
        known = plans, block, self.vocabulary if spec.recording else None
        self._served = ServerBlockHandle(self.connection, self.reply, spec, *known, files)
        return self._served

    def follow(self, block: LedgerOwner, undo: ExitStack) -> Callable[[], int]:
        """Sync in a thread until ``undo`` closes. Returns what ends the block on the server."""
        self._is_stopped, self._warnings = threading.Event(), list[str]()
        thread = threading.Thread(
            target=self._keep_syncing, args=(block,), name="lensvllm-sync", daemon=True
        )
        undo.callback(self._give_warnings)
        undo.callback(thread.join)
        undo.callback(self._is_stopped.set)
        thread.start()
        return partial(self._stop, block)

    def catch_up(self, block: LedgerOwner) -> None:
        if not block.failure and self._served.has_finished():
            block.sync()
        # The thread may have been handing them on.
        with block.lock:
            self._give_warnings()

    def _get(self, route: str, kind: Any) -> Any:
        return self.connection.call("GET", route, kind=kind)

    def _keep_syncing(self, block: LedgerOwner) -> None:
        postponed_warnings.set(self._warnings)
        with suppress(LensError):
            while not self._is_stopped.wait(SYNC_SECONDS):
                block.sync_or_fail()

    def _stop(self, block: LedgerOwner) -> int:
        with block.lock:
            if not self._is_stopped.is_set():
                self._is_stopped.set()
                with suppress(LensError):
                    self._served.call("stop")
                block.sync()
            unfinished = list(block.ledger.running)
            for request_id in unfinished:
                block.ledger.finish(request_id, "abort")
            return len(unfinished)

    def _give_warnings(self) -> None:
        while self._warnings:
            warn(self._warnings.pop(0))


@dataclass(frozen=True)
class _Tokenizer:
    connection: Connection

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        assert not add_special_tokens
        return list(self.connection.call("POST", "tokens", messages.Text(text), list[int]))
