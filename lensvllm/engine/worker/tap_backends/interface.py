"""What the table of blocks asks of a tap back end."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Protocol

from lensvllm.engine.worker.block import WorkerBlock


class TapBackend(Protocol):
    def engage(self, block: WorkerBlock, step: ExitStack) -> None:
        """Make the block's taps fire in the coming step. ``step`` closes when that ends."""

    def release(self) -> None:
        """Take every block's taps off the model."""

    def is_eager(self, is_engaged: bool) -> bool:
        """Whether a step with taps, or one without, runs outside compiled code."""
