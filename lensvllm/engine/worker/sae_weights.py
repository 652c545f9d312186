"""A block's SAEs on a worker's device. Their weights arrive in pieces, after the block starts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lensvllm.engine.worker.device_memory import spare_bytes
from lensvllm.errors import TooLargeError, UsageError
from lensvllm.plan.features import Encoding
from lensvllm.sae.encoder import WORKING_BYTES, Encoder
from lensvllm.units import format_bytes


class SAEWeights:
    def __init__(self, worker: Any, encodings: Mapping[str, Encoding]) -> None:
        self._worker, self._encodings = worker, encodings
        self._tensors: dict[str, dict[str, torch.Tensor]] = {}
        self._filled: dict[tuple[str, str], int] = {}

    def allocate(self) -> None:
        if not self._encodings:
            return
        size = sum(encoding.nbytes for encoding in self._encodings.values())
        if size + WORKING_BYTES > (spare := spare_bytes(self._worker)):
            raise TooLargeError(
                f"The SAEs take {format_bytes(size)} in float32 and {format_bytes(WORKING_BYTES)} "
                f"to work in, and the worker's device has {format_bytes(spare)} to spare. Lower "
                "the engine's gpu_memory_utilization, or capture the site and use trace.encode."
            )
        options = {"dtype": torch.float32, "device": self._worker.model_runner.device}
        for key, encoding in self._encodings.items():
            shapes = encoding.shapes
            self._tensors[key] = {name: torch.empty(shapes[name], **options) for name in shapes}
            self._filled |= {(key, name): 0 for name in shapes}

    def release(self) -> None:
        self._tensors, self._filled = {}, {}

    def load(self, sae: str, name: str, offset: int, data: bytes) -> None:
        """Pieces come in order, perhaps twice. Those of another worker's SAE are passed over."""
        if sae not in self._tensors:
            return
        flat = self._tensors[sae].get(name, torch.empty(0)).view(-1)
        stop = offset + len(data) // 4
        if len(data) % 4 or stop > len(flat) or offset > self._filled.get((sae, name), -1):
            raise UsageError("This piece does not continue the weights of one of the block's SAEs.")
        flat[offset:stop] = torch.from_numpy(np.frombuffer(data, np.float32).copy())
        self._filled[sae, name] = max(self._filled[sae, name], stop)

    def encoder(self, sae: str) -> Encoder:
        # Unfilled memory may hold another user's tensors.
        tensors = self._tensors[sae]
        if any(self._filled[sae, name] < tensor.numel() for name, tensor in tensors.items()):
            raise UsageError("A request came before all the SAE's weights. Enter a new block.")
        return Encoder(self._encodings[sae], tensors)
