"""What a notebook can do with a block: open it, fetch its results, and end it."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from msgspec import msgpack, to_builtins

from lensvllm.engine import server_messages as messages
from lensvllm.engine.api_server.cores import HOME, Cores
from lensvllm.engine.protocol import PIECE_BYTES, SERVED
from lensvllm.engine.rpc import as_value
from lensvllm.errors import BlockEndedError, LensError, ServerBusyError, TooLargeError, UsageError
from lensvllm.plan.arguments import numbers_below
from lensvllm.recording.planning import check_candidates
from lensvllm.server.block_plan import BlockPlan, plan_block
from lensvllm.server.model import ServedModel
from lensvllm.server.settings import Settings
from lensvllm.spool.files import read_part, visible_folder
from lensvllm.units import format_bytes

_WATCH_SECONDS = 1.0
_MOST_CALLS = 16
"""Of one block at a time, and of those who have none yet."""
_REMEMBERED = 256

_log = logging.getLogger("vllm.lensvllm")


class Blocks:
    """The blocks themselves are in the engine cores, so any API server can answer for any."""

    def __init__(self, cores: Cores, model: ServedModel, settings: Settings) -> None:
        self.cores, self.model, self.settings = cores, model, settings
        self._plans: dict[str, BlockPlan] = {}
        self._addresses: dict[tuple[str, int], list[Any]] = {}
        self._calls: Counter[str | None] = Counter()
        self._watchers: set[asyncio.Task[None]] = set()

    async def plan(self, key: str) -> BlockPlan:
        """It may be remembered of a block that has ended."""
        if key not in self._plans:
            about = await self.cores.call(HOME, "about", key=key)
            if len(self._plans) >= _REMEMBERED:
                self._plans, self._addresses = {}, {}
            self._plans[key] = msgpack.decode(about, type=BlockPlan)
        return self._plans[key]

    @contextmanager
    def counted(self, key: str | None) -> Iterator[None]:
        """Calls wait their turn at the cores, so one user's must not be without number."""
        if self._calls[key] >= _MOST_CALLS:
            raise ServerBusyError(f"{_MOST_CALLS} such calls are waiting already. Try again.")
        self._calls[key] += 1
        try:
            yield
        finally:
            self._calls -= Counter([key])

    async def open(self, spec: messages.BlockSpec) -> messages.BlockReply:
        model, settings = await self.model.current(unless_still=spec.model_id), self.settings
        if model.id != spec.model_id:
            raise UsageError("The server's weights have just changed. Enter the block again.")
        key, secret, mark = (secrets.token_hex(16) for _ in range(3))
        plan, stages, start = await asyncio.to_thread(
            plan_block, model.facts, spec, SERVED + mark, secret, settings
        )
        block = {
            "mark": plan.mark,
            "about": msgpack.encode(plan),
            "lease_seconds": settings.lease_seconds,
            "spool_bytes": settings.spool_bytes,
            "prompt_row_bytes": plan.prompt_row_bytes,
        }
        arguments = {"key": key, "most_blocks": settings.max_blocks, "start": start, "block": block}
        try:
            for rank in self.cores.ranks:
                await self.cores.paced(rank, "open", **arguments)
        except BaseException:
            await self.discard(key)
            raise
        self._watchers.add(watcher := asyncio.create_task(self._watch(key)))
        watcher.add_done_callback(self._watchers.discard)
        return messages.BlockReply(key, secret, [stage.fields for stage in stages if stage.fields])

    async def lease(self, key: str) -> int:
        """Renew it. Returns how many requests have ended."""
        return int(await self.cores.call(HOME, "renew", key=key))

    async def load_weights(self, key: str, given: messages.WeightsPiece) -> None:
        piece = to_builtins(given, builtin_types=(bytes,))
        for rank in self.cores.ranks:
            await self.cores.paced(rank, "load_weights", key=key, piece=piece)

    async def sync(self, key: str, cursor: messages.Cursor) -> messages.News:
        cores = self.cores
        if len(cursor.engines) != len(cores.ranks):
            raise UsageError(f"A cursor has a part for each of the {len(cores.ranks)} engines.")
        # In this order, the spools have the finished requests' rows and no unknown request's.
        finished = await cores.call(HOME, "finished", key=key, start=cursor.finished)
        syncs = (
            cores.paced(rank, "sync", key=key, **to_builtins(own))
            for rank, own in enumerate(cursor.engines)
        )
        engines = await asyncio.gather(*syncs)
        submitted = await cores.call(HOME, "submitted", key=key, start=cursor.submitted)
        failures = [engine.pop("failure") for engine in engines]
        news = [messages.EngineNews(**engine) for engine in engines]
        return messages.News(submitted, finished, news, next(filter(None, failures), None))

    async def read(self, key: str, piece: messages.Piece) -> bytes:
        if piece.engine not in self.cores.ranks:
            raise UsageError(f"The server has no engine {piece.engine}.")
        if (key, piece.engine) not in self._addresses:
            addresses = await self.cores.call(piece.engine, "addresses", key=key)
            self._addresses[key, piece.engine] = addresses
        if not (address := dict(enumerate(self._addresses[key, piece.engine])).get(piece.rank)):
            raise UsageError(f"Worker {piece.rank} has no spool of this block.")
        where: dict[str, Any] = {
            "segment": piece.segment,
            "part": piece.part,
            "offset": piece.offset,
        }
        where["size"] = min(piece.size, PIECE_BYTES)
        # On its own machine an API server reads the files, and the engine loses no time.
        if folder := visible_folder(address):
            return await asyncio.to_thread(read_part, folder, **where)
        read = await self.cores.paced(piece.engine, "read", key=key, rank=piece.rank, **where)
        return bytes(read)

    async def unembed(self, key: str, given: messages.Unembed) -> Any:
        facts, layout = self.model.latest.facts, (await self.plan(key)).offer.layout
        if layout is None or not any(site.is_read_out for site in layout.each_site()):
            raise UsageError("This block records neither the lens nor logprobs.")
        vectors, targets, size = given.vectors, given.targets.to_numpy(), facts.vocabulary_size
        results = check_candidates(facts, given.candidates) + len(given.logit_tokens)
        if given.logit_tokens:
            numbers_below(given.logit_tokens, size, "logit_tokens", "the token ids are")
        is_shaped = targets.ndim == 1 and vectors.shape == [len(targets), facts.hidden]
        is_typed = vectors.dtype == "float32" and targets.dtype in (np.int32, np.int64)
        if not is_shaped or not is_typed or targets.max() >= size:
            raise UsageError(f"Give float32 vectors of width {facts.hidden}, and a token for each.")
        if len(targets) > (most := messages.most_vectors(facts, results)):
            raise TooLargeError(f"The head reads at most {most:,} vectors a call. Give fewer.")
        arguments = to_builtins(given, builtin_types=(bytes,))
        return await self.cores.paced(HOME, "unembed", arguments=arguments)

    async def weights_changed(self, key: str) -> bool:
        began = await self.plan(key)
        return (await self.model.current()).id != began.model_id

    async def stop(self, key: str) -> None:
        await self.cores.each("stop", key=key)

    async def discard(self, key: str) -> None:
        await self.cores.each("discard", key=key)

    async def _watch(self, key: str) -> None:
        """Keep a block within its lease and its limits, whatever its notebook does."""
        lapsed_from = None
        try:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                statuses = await self.cores.each("status", key=key, unless_within=_WATCH_SECONDS)
                home = statuses[HOME]
                # A renewal may be queued behind a long step, so a lapse must be seen twice.
                if home["renewed"] == lapsed_from:
                    break
                lapsed_from = home["renewed"] if home["has_lapsed"] else None
                await self._enforce(key, statuses)
            _log.warning("A block has lost its lease, and has been removed.")
        except BlockEndedError:
            pass
        except LensError:
            _log.exception("A block has failed, and has been removed.")
        with suppress(LensError):
            await self.discard(key)

    async def _enforce(self, key: str, statuses: list[dict[str, Any]]) -> None:
        uncopied = sum(status["uncopied_bytes"] for status in statuses)
        failure = next(filter(None, (status["failure"] for status in statuses)), None)
        # New requests are refused from the limit on. Those that are running go on growing.
        if uncopied > 2 * self.settings.spool_bytes or any(s["is_overfull"] for s in statuses):
            failure = failure or as_value(
                ServerBusyError(
                    "The notebook fetches rows more slowly than they are made, and has left "
                    f"{format_bytes(uncopied)} on the server. Record less, with layers=, tokens= "
                    "or project=, or send fewer requests at a time."
                )
            )
        if failure:
            await self.cores.each("stop", key=key, failure=failure)
        backlog = uncopied + sum(status["coming_bytes"] for status in statuses)
        await self.cores.call(HOME, "note_backlog", key=key, backlog=backlog)
