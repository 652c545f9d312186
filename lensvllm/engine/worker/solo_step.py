"""A step for one request alone, on an engine that may be busy. This runs in the engine core.

Discovery knows a tensor by its number of rows, so its request cannot share a step.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from lensvllm.engine.monkeypatch import patch, require, wrap
from lensvllm.engine.protocol import mark_of


class SoloStep:
    """While the marked request waits, no other starts. Running ones sit out only its step."""

    def __init__(self, scheduler: Any, mark: str, undo: ExitStack) -> None:
        require(scheduler, "running", "waiting.prepend_request", "waiting.remove_request")
        require(scheduler, "current_step", "max_num_active_reqs", "num_waiting_for_streaming_input")
        self._scheduler, self._mark = scheduler, mark
        self._request: Any = None
        self._has_just_tried = False
        wrap(undo, scheduler, "add_request", self._add)
        wrap(undo, scheduler, "schedule", self._schedule)

    def _add(self, original: Any, request: Any) -> None:
        if mark_of(request.sampling_params or request.pooling_params) == self._mark:
            self._request, request.priority = request, -(2**63)
        original(request)

    def _schedule(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        scheduler, request = self._scheduler, self._request
        if request is None or request.status.name != "WAITING":
            return original(*args, **kwargs)
        active = len(scheduler.running) + scheduler.num_waiting_for_streaming_input
        # If the KV cache had no room for it, the others must go on to make some.
        tries = active < scheduler.max_num_active_reqs and not self._has_just_tried
        self._has_just_tried = tries
        with ExitStack() as step:
            patch(step, scheduler, "max_num_active_reqs", active + 1 if tries else 0)
            if tries:
                self._put_first(step)
                for other in scheduler.running:
                    after_this = scheduler.current_step + 2
                    other.next_decode_eligible_step = max(
                        other.next_decode_eligible_step, after_this
                    )
            return original(*args, **kwargs)

    def _put_first(self, step: ExitStack) -> None:
        scheduler = self._scheduler
        if self._request in scheduler.waiting:
            scheduler.waiting.remove_request(self._request)
            scheduler.waiting.prepend_request(self._request)
        if hasattr(scheduler, "cache_aware_window"):
            patch(step, scheduler, "cache_aware_window", 0)
