"""Following a worker's steps, and going eager for those that hold a wanted row."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from lensvllm.engine.eager import EagerSwitch
from lensvllm.engine.marks import mark_of
from lensvllm.engine.patching import wrap
from lensvllm.engine.plugin import as_value
from lensvllm.engine.runners import Batch, adapt
from lensvllm.plan.tokens import candidate_positions


class StepWatcher:
    """Subclasses fill in ``attach``, ``begin``, ``end`` and ``skip``.

    They run inside a step, where an exception would kill the engine. So the first one is kept
    as ``fault``, and from then on the model runs unobserved.
    """

    def __init__(self, worker: Any, mark: str, tokens: str) -> None:
        self.runner = adapt(worker.model_runner)
        self.eager = EagerSwitch(worker, self.runner)
        self.fault: dict[str, str] | None = None
        self.batch: Batch | None = None
        """The step in progress, or ``None`` while taps must do nothing."""
        self._mark, self._tokens = mark, tokens
        self._candidates: dict[str, range] = {}
        self._wanted: dict[str, range] = {}
        self._taps: ExitStack | None = None
        speculation = worker.vllm_config.speculative_config
        self._host_knows_rows = not getattr(speculation, "enable_adaptive_verification", False)

    def attach(self, undo: ExitStack) -> None:
        """Put taps on the model."""

    def begin(self, batch: Batch, keep: np.ndarray | None) -> None:
        """The model is about to run; ``keep`` lists the wanted rows unless all are."""

    def end(self, batch: Batch) -> None:
        """The model has run."""

    def skip(self, requests: int, rows: int) -> None:
        """A step ran that held no wanted row."""

    def install(self, undo: ExitStack) -> None:
        wrap(undo, self.runner.runner, "execute_model", self._execute)
        wrap(undo, self.runner.runner, self.runner.prepare, self._prepare)
        undo.callback(self._detach)

    def guard(self, function: Callable[..., Any], *args: Any) -> None:
        if self.fault is None:
            self.attempt(function, *args)

    def attempt(self, function: Callable[..., Any], *args: Any) -> None:
        """Like ``guard``, but even after a fault."""
        try:
            function(*args)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.batch, self.fault = None, self.fault or as_value(error)

    def tap(self, function: Callable[..., None]) -> Callable[..., None]:
        """``function``, called only during a watched step and never raising."""

        def guarded(*args: Any) -> None:
            # This runs for every layer of every step, on a cold cache: each call saved shows.
            if self.batch is not None:
                try:
                    function(*args)
                except Exception as error:
                    self._fail(error)

        return guarded

    def _execute(self, original: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run"):
            return original(scheduled, *args, **kwargs)
        with ExitStack() as step:
            step.callback(self._disarm)
            self._schedule(scheduled, step)
            output = original(scheduled, *args, **kwargs)
            if self._wanted:
                with torch.inference_mode():
                    self.guard(self._end)
            elif rows := scheduled.total_num_scheduled_tokens:
                self.guard(self.skip, len(scheduled.num_scheduled_tokens), rows)
            return output

    def _schedule(self, scheduled: Any, step: ExitStack) -> None:
        # Ranks must agree on leaving compiled code, so one that has a fault still goes along.
        self.attempt(self._find_wanted, scheduled)
        if self._wanted:
            self.attempt(self.eager.engage, step)
        if self._wanted and self._taps is None:
            self._taps = ExitStack()
            self.guard(self.attach, self._taps)
        elif not self._wanted and scheduled.total_num_scheduled_tokens:
            # Compiled code must not meet our hooks: it might be traced again with them.
            self._detach()

    def _find_wanted(self, scheduled: Any) -> None:
        for request_id in scheduled.finished_req_ids:
            self._candidates.pop(request_id, None)
        cached = scheduled.scheduled_cached_reqs
        starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in scheduled.scheduled_new_reqs:
            starts[new.req_id] = new.num_computed_tokens
            if mark_of(new.sampling_params or new.pooling_params) == self._mark:
                prompt_length = len(new.prompt_token_ids)
                self._candidates[new.req_id] = candidate_positions(self._tokens, prompt_length)
        for request_id, count in scheduled.num_scheduled_tokens.items():
            if (candidates := self._candidates.get(request_id)) is not None:
                # Drafts can make a start too high, but only past the prompt, where it is moot.
                start = starts[request_id]
                rows = range(max(candidates.start - start, 0), min(candidates.stop - start, count))
                if rows:
                    self._wanted[request_id] = rows

    def _prepare(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        if self._wanted:
            self.guard(self._begin, prepared)
        return prepared

    def _begin(self, prepared: Any) -> None:
        batch, keep = self.runner.batch(prepared), None
        if self._host_knows_rows:
            bounds = pairwise(batch.host_bounds.tolist())
            spans = [
                range(start + rows.start, min(start + rows.stop, end))
                for request_id, (start, end) in zip(batch.request_ids, bounds, strict=True)
                if (rows := self._wanted.get(request_id))
            ]
            if sum(map(len, spans)) < batch.rows:
                keep = np.array([row for span in spans for row in span], np.int64)
        self.begin(batch, keep)
        self.batch = batch

    def _end(self) -> None:
        if self.batch is None:
            raise RuntimeError(f"the runner ran a step without calling {self.runner.prepare}")
        self.end(self.batch)

    def _disarm(self) -> None:
        self.batch, self._wanted = None, {}

    def _detach(self) -> None:
        if self._taps is not None:
            self._taps.close()
            self._taps = None
