"""A worker's side of one block: its requests, its taps and its first fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.discovery.structure import ModelStructure
from lensvllm.engine.taps import Tap, TapGuard
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.scheduled_rows import Schedule
from lensvllm.engine.worker.step_meter import StepMeter


class WorkerBlock(TapGuard):
    """Subclasses fill in the methods.

    ``begin`` and ``end`` are called after a fault too: other ranks may be waiting in a collective.
    """

    def __init__(
        self, worker: Any, structure: ModelStructure, mark: str, tokens: str | None
    ) -> None:
        super().__init__()
        self.structure, self.mark = structure, mark
        self.device = torch.device(worker.model_runner.device)
        self.schedule = Schedule(worker.vllm_config, mark, tokens)
        self.meter: StepMeter | None = None
        self.looks_inside_mlps = False
        self.files = ExitStack()
        """What must last until the client has read the block's results."""

    def open(self) -> None:
        """Take what ``files`` must give back."""

    def taps(self) -> Iterator[Tap]:
        raise NotImplementedError

    def begin(self, batch: Batch) -> None:
        """The model is about to run a step that holds a row to record or change."""

    def end(self, batch: Batch, is_eager: bool) -> None:
        """The model has run that step."""

    def skip(self, is_eager: bool) -> None:
        """The model has run a step that held no such row."""

    def sync(self, first_needed: int) -> dict[str, Any]:
        """What the client hears of the block. It is done with spool segments below that one."""
        steps = self.meter.take() if self.meter else []
        return {"fault": self.fault, "steps": steps, "extent": None, "saved": []}
