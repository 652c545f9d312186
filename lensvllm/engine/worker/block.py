"""Following a worker's steps, and going eager for those with a row to record or change."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.plugin import as_value
from lensvllm.engine.worker.model_runners import Batch, adapt
from lensvllm.engine.worker.schedule import Schedule
from lensvllm.engine.worker.tap_backends.eager_hooks import EagerSwitch


class StepWatcher:
    """Subclasses fill in ``attach``, ``begin``, ``end`` and ``skip``.

    They run inside a step, where an exception would kill the engine, so the first one is kept as
    ``fault``. They are still called afterwards: other ranks may be waiting in a collective.
    """

    def __init__(self, worker: Any, mark: str, tokens: str | None) -> None:
        self.runner = adapt(worker.model_runner)
        self.device = torch.device(self.runner.runner.device)
        self.eager = EagerSwitch(worker, self.runner)
        self.schedule = Schedule(worker.vllm_config, mark, tokens)
        self.fault: dict[str, Any] | None = None
        self.batch: Batch | None = None
        """The step in progress, or ``None`` while taps must do nothing."""
        self._is_watched = False
        self._taps: ExitStack | None = None

    def attach(self, undo: ExitStack) -> None:
        """Put taps on the model."""

    def begin(self, batch: Batch) -> None:
        """The model is about to run."""

    def end(self, batch: Batch) -> None:
        """The model has run."""

    def skip(self) -> None:
        """A step ran that held no row to record or change."""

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
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.fault = self.fault or as_value(error)

    def tap(self, function: Callable[..., None], in_step: bool = False) -> Callable[..., None]:
        """``function``, called only during a watched step and never raising.

        It stops at the first fault, unless it must stay ``in_step`` with other ranks.
        """

        def guarded(*args: Any) -> None:
            # This runs for every layer of every step, on a cold cache: each call saved shows.
            if self.batch is not None and (in_step or self.fault is None):
                try:
                    function(*args)
                except Exception as error:
                    self.fail(error)

        return guarded

    def _execute(self, original: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run"):
            return original(scheduled, *args, **kwargs)
        with ExitStack() as step:
            step.callback(self._disarm)
            self._arm(scheduled, step)
            output = original(scheduled, *args, **kwargs)
            if self._is_watched:
                with torch.inference_mode():
                    self.attempt(self._end)
            elif scheduled.total_num_scheduled_tokens:
                self.guard(self.skip)
            return output

    def _arm(self, scheduled: Any, step: ExitStack) -> None:
        self.attempt(self.schedule.read, scheduled)
        self._is_watched = bool(self.schedule.wanted or self.schedule.edited)
        if self._is_watched:
            self.attempt(self.eager.engage, step)
        if self._is_watched and self._taps is None:
            self._taps = ExitStack()
            self.attempt(self.attach, self._taps)
        elif not self._is_watched and scheduled.total_num_scheduled_tokens:
            # Compiled code must not meet our hooks: it might be traced again with them.
            self._detach()

    def _prepare(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        if self._is_watched:
            self.attempt(self._begin, prepared)
        return prepared

    def _begin(self, prepared: Any) -> None:
        self.batch = self.runner.batch(prepared)
        self.begin(self.batch)

    def _end(self) -> None:
        if self.batch is None:
            raise RuntimeError(f"the runner ran a step without calling {self.runner.prepare}")
        self.end(self.batch)

    def _disarm(self) -> None:
        self.batch, self._is_watched = None, False

    def _detach(self) -> None:
        if self._taps is not None:
            self._taps.close()
            self._taps = None
