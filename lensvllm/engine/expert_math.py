"""Computing single experts again from their weights, since fused kernels show nothing inside."""

from __future__ import annotations

import torch

from lensvllm.engine.anatomy import Experts
from lensvllm.errors import UnsupportedError


class ExpertMath:
    def __init__(self, experts: Experts) -> None:
        raise UnsupportedError("its experts' weights are in a layout that lensvllm cannot read")

    def outputs(self, hidden_states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """(row, slot, hidden): this rank's share of each chosen expert's unweighted output."""
        raise NotImplementedError
