"""What the table of blocks asks of a tap back end, in the order of a step."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from lensvllm.engine.worker.model_runners import Batch


class TapBackend(Protocol):
    def engage(self, blocks: Sequence[Any], scheduled: Any, step: ExitStack) -> None:
        """Make the blocks' taps fire in the coming step. ``step`` closes when that ends."""

    def begin(self, block: Any, batch: Batch) -> None:
        """The runner has laid out the step's rows."""

    def end(self, block: Any, batch: Batch) -> None:
        """The model has run."""
