"""Marking a block's requests for the workers, and telling its ledger what becomes of them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lensvllm.engine.client.media_notes import MediaReader
from lensvllm.engine.client.output_tracker import Key, OutputTracker, as_request
from lensvllm.engine.client.request_ledger import LedgerOwner, Roles
from lensvllm.engine.protocol import RequestPlan, mark_request
from lensvllm.errors import UsageError


class LedgerAdapter:
    """A subclass finds the requests and outputs of one kind of engine, and passes them here."""

    def __init__(self, engine: Any, block: LedgerOwner, undo: ExitStack) -> None:
        self._engine, self._block, self._ledger = engine, block, block.ledger
        self._tracker = OutputTracker(engine, undo)
        MediaReader(engine.renderer, undo, lambda: block.media)

    def _submit(
        self,
        add: Callable[[], None],
        key: Key,
        request: Any,
        text: str | None,
        parent: Any,
        roles: Roles | None = None,
        api_id: str = "",
    ) -> None:
        """Mark an ``EngineCoreRequest``, and ``add`` it to the engine, unless it is refused."""
        noted = as_request(request, text, parent, key[1], api_id, self._block.media)
        if key in self._tracker.unfinished:
            raise UsageError(f"Two unfinished requests have the id {key[0]!r}. Make ids unique.")
        if request.request_id in self._ledger.live:
            raise UsageError(
                f"The rows of an earlier request are still kept under the id {key[0]!r}. Make ids "
                "unique, or unset VLLM_DISABLE_REQUEST_ID_RANDOMIZATION."
            )
        with self._ledger.lock:
            runs = self._block.admit(noted, roles)
            mark_request(request, self._block.mark, RequestPlan(self._ledger.next_number, runs))
            add()
            self._ledger.submit(request.request_id, noted, runs, roles)
        self._tracker.track(key, request, parent, partial(self._report, request.request_id))

    def _report(self, request_id: str, reason: str, **output: Any) -> None:
        self._ledger.finish(request_id, reason, **output)
