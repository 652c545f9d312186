"""What differs between vLLM's two model runners: whose rows are whose, and graph dispatch."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lensvllm.engine.monkeypatch import patch, require


@dataclass(frozen=True)
class Batch:
    """One step's rows. The tensors are buffers that the runner will overwrite."""

    request_ids: list[str]
    rows: int
    padded_rows: int
    host_bounds: np.ndarray
    """Where each request's rows begin, and the last one's end, as the host believes."""
    bounds: torch.Tensor
    """The same on the device, where speculation may have corrected it."""
    positions: torch.Tensor
    token_ids: torch.Tensor

    def index(self) -> torch.Tensor:
        """For each row, its request's place in ``request_ids``, its position and its token."""
        row = torch.arange(self.rows, dtype=self.bounds.dtype, device=self.bounds.device)
        owner = torch.searchsorted(self.bounds[1 : len(self.request_ids) + 1], row, right=True)
        return torch.stack([owner, self.positions[: self.rows], self.token_ids[: self.rows]], 1)


class RunnerV1:
    name = "V1"
    prepare = "_prepare_inputs"

    def __init__(self, runner: Any) -> None:
        require(runner, "execute_model", self.prepare, "input_batch.req_ids", "positions")
        require(runner, "query_start_loc.np", "input_ids.gpu")
        require(runner, "cudagraph_dispatcher.keys_initialized")
        self.runner = runner

    def batch(self, prepared: Any) -> Batch:
        runner = self.runner
        ids = list(runner.input_batch.req_ids)
        host_bounds = runner.query_start_loc.np[: len(ids) + 1]
        rows = int(host_bounds[-1])
        bounds = runner.query_start_loc.gpu
        return Batch(ids, rows, rows, host_bounds, bounds, runner.positions, runner.input_ids.gpu)

    def bypass_graphs(self, undo: ExitStack) -> None:
        patch(undo, self.runner.cudagraph_dispatcher, "keys_initialized", False)


class RunnerV2:
    name = "V2"
    prepare = "prepare_inputs"

    def __init__(self, runner: Any) -> None:
        require(runner, "execute_model", self.prepare)
        # The runner for CPUs without Triton has no graphs.
        if getattr(runner, "cudagraph_manager", None) is not None:
            require(runner, "cudagraph_manager._graphs_captured")
        self.runner = runner

    def batch(self, prepared: Any) -> Batch:
        ids = list(prepared.req_ids)
        return Batch(
            ids,
            int(prepared.num_tokens),
            int(prepared.num_tokens_after_padding),
            prepared.query_start_loc_np[: len(ids) + 1],
            prepared.query_start_loc,
            prepared.positions,
            prepared.input_ids,
        )

    def bypass_graphs(self, undo: ExitStack) -> None:
        if getattr(self.runner, "cudagraph_manager", None) is not None:
            patch(undo, self.runner.cudagraph_manager, "_graphs_captured", False)


Runner = RunnerV1 | RunnerV2


def adapt(runner: Any) -> Runner:
    return RunnerV1(runner) if hasattr(runner, RunnerV1.prepare) else RunnerV2(runner)
