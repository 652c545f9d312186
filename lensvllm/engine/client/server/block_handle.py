"""The notebook's handle on one block on a server: its lease, its requests and its spools."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
from msgspec import msgpack

from lensvllm.engine import server_messages as messages
from lensvllm.engine.client.request_ledger import LedgerOwner, chat_roles
from lensvllm.engine.client.server.connection import Connection, ServerLostError
from lensvllm.engine.protocol import StagePlan
from lensvllm.engine.rpc import worker_error
from lensvllm.errors import DiskFullError, EngineError, LensError
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.spool.copy import RemoteSpool, SpoolCopy
from lensvllm.store.request import Request

_RENEWALS = 5
"""In the time of one lease."""


class ServerBlockHandle:
    """Opens the block, until ``files`` closes. The engines' steps go into one spool a stage."""

    def __init__(
        self,
        connection: Connection,
        model: messages.ModelReply,
        spec: messages.BlockSpec,
        plans: list[StagePlan],
        block: LedgerOwner,
        vocabulary: Vocabulary | None,
        files: ExitStack,
    ) -> None:
        self._connection, self._lease = connection, model.lease_seconds
        self._block, self._vocabulary = block, vocabulary
        self._lost: ServerLostError | None = None
        self._is_copying = False
        opened = connection.call("POST", "blocks", spec, messages.BlockReply)
        self._route, self._secret = f"blocks/{opened.key}", {messages.SECRET_HEADER: opened.secret}
        self.url = f"{connection.url}{messages.ROOT}/b/{opened.key}"
        files.callback(self._discard)
        files.callback((is_over := threading.Event()).set)
        threading.Thread(
            target=self._keep_lease, args=(is_over,), name="lensvllm-lease", daemon=True
        ).start()
        self.fields = [plan.fields for plan in plans if plan.fields]
        """Those of each of ``readers``."""
        if opened.fields != self.fields:
            raise EngineError("The server would record other rows. Install one lensvllm on both.")
        ranks = [plan.ranks[0] for plan in plans if plan.fields]
        self._copies = {r: SpoolCopy(own, files) for r, own in zip(ranks, self.fields, strict=True)}
        self.readers = [copy.reader for copy in self._copies.values()]
        self._spools = [
            {rank: RemoteSpool(partial(self._read, engine, rank)) for rank in ranks}
            for engine in range(model.engines)
        ]
        self._submitted = self._finished = 0
        self._steps_read = [0] * model.engines
        self._step_numbers = itertools.count()
        self._reports: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def call(self, name: str, message: Any = None, kind: Any = Any) -> Any:
        """Each of the block's routes can be called again with the same result."""
        if self._lost:
            raise self._lost
        options: dict[str, Any] = {"patience": self._lease, "timeout": max(self._lease, 60)}
        try:
            route = f"{self._route}/{name}"
            return self._connection.call(
                "POST", route, message, kind, headers=self._secret, **options
            )
        except ServerLostError as error:
            self._lost = error
            raise

    def load_weights(self, sae: str, name: str, offset: int, data: bytes) -> None:
        self.call("load_weights", messages.WeightsPiece(sae, name, offset, data))

    def has_finished(self) -> bool:
        """Whether a sync would bring a request."""
        try:
            return bool(self.call("lease", kind=int) > self._finished)
        except LensError:
            return True

    def sync(self) -> LensError | None:
        """Make every step so far readable. Returns what went wrong, if anything has."""
        if self._is_copying:
            return EngineError("Fetching rows from the server was interrupted.")
        try:
            news: messages.News = self.call("sync", self._cursor(), messages.News)
            self._is_copying = True
            # A request's rows are indexed only if it is known by then.
            for entry in news.submitted:
                self._submit(msgpack.decode(entry, type=messages.Submitted))
            try:
                for engine, own in enumerate(news.engines):
                    self._copy(engine, own)
            finally:
                for entry in news.finished:
                    self._finish(msgpack.decode(entry, type=messages.Finished))
        except LensError as error:
            return error
        except OSError as error:
            return DiskFullError(f"Cannot copy the server's rows to this machine ({error}).")
        self._is_copying = False
        return worker_error(news.failure, "The block") if news.failure else None

    def take(self, name: str) -> list[dict[str, Any]]:
        """What workers reported since the last call."""
        return self._reports.pop(name, [])

    def _cursor(self) -> messages.Cursor:
        def copied(spools: dict[int, RemoteSpool]) -> list[messages.Copied]:
            return [messages.Copied(r, s.segment, s.copied["rows"]) for r, s in spools.items()]

        engines = map(messages.EngineCursor, self._steps_read, map(copied, self._spools))
        return messages.Cursor(self._submitted, self._finished, list(engines))

    def _submit(self, given: messages.Submitted) -> None:
        request = Request(given.prompt_ids.to_numpy(), np.empty(0, np.int32), -1, **given.fields)
        roles = chat_roles(self._vocabulary, given.chat) if self._vocabulary else None
        self._block.note_served(request, given.runs)
        with self._block.ledger.lock:
            self._block.ledger.submit(given.id, request, given.runs, roles)
        self._submitted += 1

    def _finish(self, given: messages.Finished) -> None:
        ids = np.array(given.output_ids, np.int32)
        self._block.ledger.finish(given.id, given.reason, output_ids=ids, output=given.output)
        self._finished += 1

    def _copy(self, engine: int, news: messages.EngineNews) -> None:
        # Every stage of an engine has taken the same steps by a sync.
        number = defaultdict[int, int](self._step_numbers.__next__).__getitem__
        for rank, extent in sorted(news.extents):
            self._copies[rank].catch_up(self._spools[engine][rank], extent, number)
        self._reports["steps"] += [step | {"step": number(step["step"])} for step in news.steps]
        self._steps_read[engine] += len(news.steps)

    def _read(self, engine: int, rank: int, *where: Any) -> bytes:
        return bytes(self.call("read", messages.Piece(engine, rank, *where), bytes))

    def _keep_lease(self, is_over: threading.Event) -> None:
        """It has a thread of its own, since a sync can wait long for the disk or the lens."""
        gap, route = self._lease / _RENEWALS, f"{self._route}/lease"
        while not is_over.wait(gap):
            with suppress(LensError):
                self._connection.call("POST", route, headers=self._secret, timeout=gap)

    def _discard(self) -> None:
        # Should this fail, the lease runs out.
        with suppress(LensError):
            self.call("discard")
