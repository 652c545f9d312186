"""A server's blocks. This runs in each engine core, which is all that API servers have in common.

The first engine also keeps each block's list of requests, until its notebook has read them.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from lensvllm.engine.monkeypatch import require, wrap
from lensvllm.engine.protocol import MOST_LABELS, SERVED, mark_of
from lensvllm.engine.rpc import METHOD, as_value, first_fault, unwrap_each
from lensvllm.engine.worker.cache_zeroing import zero_reused_cache
from lensvllm.engine.worker.shared_change import SharedChange
from lensvllm.engine.worker.step_budget import halve_steps
from lensvllm.errors import BlockEndedError, ServerBusyError, UsageError
from lensvllm.units import format_bytes

MOST_LOG_BYTES = 64 << 20
"""Of requests and steps that a block's notebook has not read. They lie in memory."""
_STEP_BYTES = 1024
"""About what one worker's measures of a step take."""


class _Log:
    """Numbered items, of which those that the reader has are dropped."""

    def __init__(self) -> None:
        self.end = self.bytes = 0
        self._items: deque[tuple[Any, int]] = deque()

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self._items.append((item, size := len(item) if type(item) is bytes else _STEP_BYTES))
            self.end, self.bytes = self.end + 1, self.bytes + size

    def since(self, start: int) -> list[Any]:
        if not self.end - len(self._items) <= start <= self.end:
            raise UsageError(f"The block has no entry {start}. Only one notebook can read it.")
        while len(self._items) > self.end - start:
            self.bytes -= self._items.popleft()[1]
        return [item for item, _ in self._items]


@dataclass
class _Block:
    mark: str
    about: bytes
    """What each API server needs to know of it."""
    lease_seconds: float
    spool_bytes: int
    prompt_row_bytes: int
    """What a prompt's token adds to the spools."""
    renewed: float = field(default_factory=time.monotonic)
    synced: float = 0.0
    is_stopped: bool = False
    failure: dict[str, Any] | None = None
    request_ids: set[str] = field(default_factory=set)
    """Those that have been in this engine since the last sync."""
    addresses: list[Any] = field(default_factory=list)
    """Of each worker's spool."""
    extents: dict[int, list[Any]] = field(default_factory=dict)
    copied: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By rank: the segment and the bytes of its rows up to which the notebook has the spool."""
    backlog: int = 0
    """In all engines: the spools' bytes that are not copied, and those of the waiting prompts."""
    label_kinds: dict[str, str] = field(default_factory=dict)
    submitted: _Log = field(default_factory=_Log)
    finished: _Log = field(default_factory=_Log)
    steps: _Log = field(default_factory=_Log)

    @property
    def log_bytes(self) -> int:
        return self.submitted.bytes + self.finished.bytes + self.steps.bytes

    @property
    def uncopied_bytes(self) -> int:
        size = 0
        for rank, extent in self.extents.items():
            for segment, sizes in extent:
                number, rows = self.copied.get(rank, (0, 0))
                size += max(sizes["rows"] - rows * (segment == number), 0)
        return size


class ServedBlocks:
    """Each public method is an operation that an API server can ask for."""

    def __init__(self, core: Any, small_steps: SharedChange) -> None:
        require(core, "add_request", "output_queue", "scheduler.requests")
        self._core, self._small_steps = core, small_steps
        self._blocks: dict[str, _Block] = {}
        self._is_claimed = False
        wrap(ExitStack(), core, "add_request", self._add_request)

    def perform(self, name: str, arguments: dict[str, Any]) -> list[Any]:
        """The result, and for how many seconds it has held up requests."""
        began, is_busy = time.monotonic(), bool(self._core.scheduler.requests)
        return [getattr(self, name)(**arguments), (time.monotonic() - began) * is_busy]

    def claim(self, releases: bool = False) -> bool:
        """Whether the caller is now the one API server that may examine or compile the model."""
        was_claimed, self._is_claimed = self._is_claimed, not releases
        return not was_claimed

    def workers(self, operation: str, arguments: dict[str, Any]) -> list[Any]:
        return list(self._core.collective_rpc(METHOD, None, (operation, arguments)))

    def open(
        self, key: str, most_blocks: int, start: dict[str, Any], block: dict[str, Any]
    ) -> None:
        if len(self._blocks) >= most_blocks:
            raise ServerBusyError(
                f"The server has {most_blocks} open blocks, which is its limit. Try again when one "
                "has ended, or start the server with a higher --max-blocks."
            )
        self._require_awake()
        if any(stage["edits"] for stage in start["stages"]):
            zero_reused_cache(self._core)
        self._blocks[key] = new = _Block(**block)
        new.addresses = self._ask("start", new, **start)
        if self._core.vllm_config.compilation_config.mode and not start["compiled"]:
            self._small_steps.make(new.mark, lambda undo: halve_steps(self._core, undo))

    def load_weights(self, key: str, piece: dict[str, Any]) -> None:
        self._ask("load_weights", self._running(key), **piece)

    def addresses(self, key: str) -> list[Any]:
        return self._known(key).addresses

    def about(self, key: str, is_running: bool = False) -> bytes:
        return (self._running(key) if is_running else self._known(key)).about

    def renew(self, key: str) -> int:
        """Returns how many requests have ended."""
        block = self._known(key)
        block.renewed = time.monotonic()
        return block.finished.end

    def admit(
        self, key: str, entries: list[bytes], spool_bytes: int, label_kinds: dict[str, str]
    ) -> None:
        block = self._running(key)
        _check_labels(block.label_kinds, label_kinds)
        is_full = block.log_bytes + sum(map(len, entries)) > MOST_LOG_BYTES
        if is_full or block.backlog + spool_bytes > block.spool_bytes:
            raise ServerBusyError(
                "The block's notebook has yet to fetch what earlier requests left, and the server "
                f"keeps at most {format_bytes(block.spool_bytes)} of rows and "
                f"{format_bytes(MOST_LOG_BYTES)} of prompts for it. Try again, with fewer "
                "requests at a time."
            )
        block.label_kinds |= label_kinds
        block.backlog += spool_bytes
        block.submitted.extend(entries)

    def finish(
        self, key: str, entries: list[bytes], settles: bool, scored: list[str]
    ) -> list[dict[str, Any]]:
        """Take requests that have ended. If it ``settles``, only once their steps are proved sound.

        Returns the scores of each pipeline stage that records.
        """
        block, statuses = self._running(key), []
        if settles:
            statuses = self._note_faults(block, self._ask("settle", block, scored=scored))
        self._running(key).finished.extend(entries)
        return [status["scores"] for status in statuses if status["scores"] is not None]

    def finished(self, key: str, start: int) -> list[bytes]:
        return self._known(key).finished.since(start)

    def submitted(self, key: str, start: int) -> list[bytes]:
        return self._known(key).submitted.since(start)

    def sync(self, key: str, steps: int, spools: list[dict[str, int]]) -> dict[str, Any]:
        """For the notebook, which has so many steps and so much of the spools."""
        block = self._known(key)
        block.copied = {one["rank"]: (one["segment"], one["rows"]) for one in spools}
        self._sync(block)
        extents = list(block.extents.items())
        return {"steps": block.steps.since(steps), "extents": extents, "failure": block.failure}

    def status(self, key: str, unless_within: float) -> dict[str, Any]:
        """For the API server that watches the block, whether or not its notebook is there."""
        block, requests = self._known(key), self._core.scheduler.requests
        if time.monotonic() - block.synced > unless_within:
            self._sync(block)
        running = (requests[i] for i in block.request_ids if i in requests)
        coming = sum(max(one.num_prompt_tokens - one.num_computed_tokens, 0) for one in running)
        return {
            "renewed": block.renewed,
            "has_lapsed": time.monotonic() - block.renewed > block.lease_seconds,
            "failure": block.failure,
            "is_overfull": block.log_bytes > 2 * MOST_LOG_BYTES,
            "uncopied_bytes": block.uncopied_bytes,
            "coming_bytes": coming * block.prompt_row_bytes,
        }

    def note_backlog(self, key: str, backlog: int) -> None:
        self._known(key).backlog = backlog

    def read(self, key: str, rank: int, **where: Any) -> bytes:
        return bytes(self._ask("read", self._known(key), rank=rank, **where)[rank])

    def unembed(self, arguments: dict[str, Any]) -> Any:
        self._require_awake()
        return next(filter(None, unwrap_each(self.workers("unembed", arguments))))

    def stop(self, key: str, failure: dict[str, Any] | None = None) -> None:
        """End the block's requests and its changes. What it has recorded can still be read."""
        self._stop(self._known(key), failure)

    def discard(self, key: str) -> None:
        if block := self._blocks.pop(key, None):
            self._stop(block, None)
            self._ask("discard", block)

    def _require_awake(self) -> None:
        """Asleep, a GPU has no memory behind its weights and its cache."""
        if self._core.is_sleeping():
            raise ServerBusyError("The server is asleep or paused. Try again once it runs.")

    def _known(self, key: str) -> _Block:
        if key not in self._blocks:
            raise BlockEndedError(
                "No open block has this URL. It has been left, or its notebook lost its lease, or "
                "the server was started again. Enter a new block, and use its base_url."
            )
        return self._blocks[key]

    def _running(self, key: str) -> _Block:
        if (block := self._known(key)).is_stopped:
            failure = block.failure["error"] if block.failure else "Its notebook has stopped it."
            raise BlockEndedError(f"This block has ended. {failure}")
        return block

    def _ask(self, operation: str, block: _Block, **arguments: Any) -> list[Any]:
        return unwrap_each(self.workers(operation, {"mark": block.mark, **arguments}))

    def _sync(self, block: _Block) -> None:
        release = [[rank, segment] for rank, (segment, _) in block.copied.items()]
        held = {rank: extent[0][0] for rank, extent in block.extents.items()}
        # An idle block leaves the workers alone.
        if block.request_ids or any(held.get(rank, first) < first for rank, first in release):
            block.request_ids &= self._core.scheduler.requests.keys()
            statuses = self._note_faults(block, self._ask("sync", block, release=release))
            for rank, status in enumerate(statuses):
                block.steps.extend(step | {"rank": rank} for step in status["steps"])
            block.extents = {r: s["extent"] for r, s in enumerate(statuses) if s["extent"]}
        block.synced = time.monotonic()

    def _note_faults(self, block: _Block, statuses: list[Any]) -> list[Any]:
        if fault := first_fault(status["fault"] for status in statuses):
            self._stop(block, as_value(fault))
        return statuses

    def _stop(self, block: _Block, failure: dict[str, Any] | None) -> None:
        block.failure = block.failure or failure
        if not block.is_stopped:
            block.is_stopped = True
            # They go first: without the block, they would run on unchanged.
            self._abort(block.request_ids)
            self._small_steps.release(block.mark)
            self._ask("stop", block)

    def _add_request(self, original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
        original(request, *args, **kwargs)
        mark = mark_of(request.sampling_params or request.pooling_params)
        if isinstance(mark, str) and mark.startswith(SERVED):
            block = next((one for one in self._blocks.values() if one.mark == mark), None)
            if block and not block.is_stopped:
                block.request_ids.add(request.request_id)
            else:
                self._abort([request.request_id])

    def _abort(self, request_ids: Iterable[str]) -> None:
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
        from vllm.v1.request import RequestStatus

        scheduler = self._core.scheduler
        for request in scheduler.finish_requests(set(request_ids), RequestStatus.FINISHED_ABORTED):
            # vLLM's own message for this has no tensor, without which an API server would die.
            pooled = None if request.pooling_params is None else torch.empty(0)
            name, reason = request.request_id, FinishReason.ABORT
            output = EngineCoreOutput(name, [], pooling_output=pooled, finish_reason=reason)
            message = EngineCoreOutputs(outputs=[output], finished_requests={name})
            self._core.output_queue.put_nowait((request.client_index, message))


def _check_labels(known: dict[str, str], new: dict[str, str]) -> None:
    for name, kind in new.items():
        if known.get(name, kind) != kind:
            raise UsageError(
                f"The label {name!r} holds {known[name]} in this block, and this request gives it "
                f"{kind}. Send one kind of value under a name."
            )
    if len(known | new) > MOST_LABELS:
        raise UsageError(f"A block takes at most {MOST_LABELS} names of labels. Send fewer.")
