"""A worker's blocks by mark, and the one wrapper that takes them through each step."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.rpc import as_value
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.compiled_taps.block import CompiledBlock
from lensvllm.engine.worker.model_runners import Batch, adapt
from lensvllm.engine.worker.tap_backends.compiled import CompiledBackend
from lensvllm.engine.worker.tap_backends.eager_hooks import EagerHooks
from lensvllm.engine.worker.tap_backends.interface import TapBackend
from lensvllm.errors import UsageError


class OpenBlocks:
    """The worker is changed only while a block runs. A stopped one stays until it is discarded."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._blocks: dict[str, WorkerBlock] = {}
        self._running: list[WorkerBlock] = []
        self._present: list[WorkerBlock] = []
        """Those with a request in the latest step. Others' steps are none of a block's business."""
        self._engaged: list[WorkerBlock] = []
        """Those with a row to record or change in the step in progress."""
        self._batch: Batch | None = None
        self._changes = ExitStack()

    def __getitem__(self, mark: str) -> WorkerBlock:
        if mark not in self._blocks:
            raise UsageError("No open block has this mark. Enter a new block.")
        return self._blocks[mark]

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def start(self, block: WorkerBlock) -> None:
        if block.mark in self._blocks:
            raise UsageError("An open block has this mark already. Choose another.")
        self._blocks[block.mark] = block
        block.open()
        if not self._running:
            with ExitStack() as changes:
                self._install(changes)
                self._changes = changes.pop_all()
        self._running.append(block)

    def stop(self, mark: str) -> None:
        if (block := self._blocks.get(mark)) in self._running:
            self._running.remove(block)
            self._present = [other for other in self._present if other is not block]
            self._eager.release()
            if not self._running:
                self._changes.close()

    def discard(self, mark: str) -> None:
        self.stop(mark)
        if block := self._blocks.pop(mark, None):
            block.files.close()

    def _install(self, undo: ExitStack) -> None:
        from vllm.distributed import get_pp_group

        self._runner = adapt(runner := self._worker.model_runner)
        self._eager = EagerHooks(self._worker, self._runner)
        self._compiled: TapBackend = CompiledBackend(self._runner)
        self._backend: TapBackend = self._eager
        wrap(undo, runner, "execute_model", self._execute)
        wrap(undo, runner, self._runner.prepare, self._prepare)
        # In an earlier stage this only waits for the last stage's tokens.
        if hasattr(runner, "sample_tokens") and get_pp_group().is_last_rank:
            wrap(undo, runner, "sample_tokens", self._timed)

    def _execute(self, original: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dummy_run"):
            return original(scheduled, *args, **kwargs)
        for block in self._running:
            block.attempt(block.schedule.read, scheduled)
        if not scheduled.total_num_scheduled_tokens:
            return original(scheduled, *args, **kwargs)
        with ExitStack() as step:
            step.callback(self._disengage)
            self._present = [block for block in self._running if block.schedule.is_present]
            self._engaged = [b for b in self._present if b.schedule.wanted or b.schedule.edited]
            self._engage(scheduled, step)
            for block in self._present:
                if block.meter:
                    block.attempt(block.meter.begin, scheduled, (*args, *kwargs.values()))
            output = self._timed(original, scheduled, *args, **kwargs)
            self._end_step()
            return output

    def _engage(self, scheduled: Any, step: ExitStack) -> None:
        self._backend = self._eager
        if all(isinstance(block, CompiledBlock) for block in self._engaged):
            # Compiled code must not meet our hooks: it might be traced again with them.
            self._eager.release()
            self._backend = self._compiled
        try:
            if self._engaged:
                self._backend.engage(self._engaged, scheduled, step)
        except Exception as error:
            for block in self._engaged:
                block.fault = block.fault or as_value(error)

    def _prepare(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        for block in self._engaged:
            block.attempt(self._begin, block, prepared)
        return prepared

    def _timed(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        for block in self._present:
            if block.meter:
                block.attempt(block.meter.end)
        return output

    def _end_step(self) -> None:
        is_eager = self._backend is self._eager or self._eager.is_always_eager
        with torch.inference_mode():
            for block in self._present:
                if block in self._engaged:
                    block.attempt(self._end, block)
                else:
                    block.unless_failed(block.skip, is_eager)

    def _begin(self, block: WorkerBlock, prepared: Any) -> None:
        self._batch = self._runner.batch(prepared)
        block.padded_rows = self._batch.padded_rows
        self._backend.begin(block, self._batch)

    def _end(self, block: WorkerBlock) -> None:
        if self._batch is None:
            raise RuntimeError(f"the runner ran a step without calling {self._runner.prepare}")
        block.padded_rows = 0
        self._backend.end(block, self._batch)

    def _disengage(self) -> None:
        for block in self._engaged:
            block.padded_rows = 0
        self._engaged, self._batch = [], None
