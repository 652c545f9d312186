"""Putting taps into a worker's compiled model, step by step, and taking them out again."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import lensvllm
from lensvllm.engine.cuda_graphs import has_graphs
from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.monkeypatch import patch, wrap
from lensvllm.engine.protocol import StagePlan
from lensvllm.engine.worker.compiled_taps import recompile
from lensvllm.engine.worker.compiled_taps.frame_stack import in_a_large_chunk
from lensvllm.engine.worker.compiled_taps.operator import taps_calling
from lensvllm.engine.worker.compiled_taps.taps import InstalledTaps
from lensvllm.engine.worker.device_memory import spare_bytes
from lensvllm.engine.worker.hooks import hook

_MOST_VARIANTS = 64


class Installation:
    """Making one changes nothing, and takes no memory."""

    def __init__(
        self, worker: Any, model: DiscoveredModel, mark: str, stages: list[Any], dtype: str
    ) -> None:
        plans = [StagePlan.from_dict(stage) for stage in stages]
        plan = next(plan for plan in plans if worker.rank in plan.ranks)
        self._mark = mark
        self._places = [[tap.site, tap.layer] for plan in plans for tap in plan.taps]
        self._worker, self._rows = worker, recompile.graph_rows(worker)
        self._device = torch.device(worker.model_runner.device)
        records = worker.rank == plan.ranks[0]
        self._make = partial(
            InstalledTaps, model, plan.taps, getattr(torch, dtype), self._rows, records=records
        )
        self._key = hashlib.sha256(repr((lensvllm.__version__, plans)).encode()).hexdigest()
        self._changes = ExitStack()
        self._parts: list[Any] = []
        self.taps: InstalledTaps | None = None

    def account(self) -> dict[str, Any]:
        """Its places are those of every pipeline stage."""
        return {"mark": self._mark, "places": self._places}

    def memory(self) -> dict[str, int]:
        needed = self._make(device=torch.device("meta")).buffers.nbytes
        return {"rows": self._rows, "needed": needed, "spare": spare_bytes(self._worker)}

    def compile(self) -> None:
        worker = self._worker
        self.taps = taps = self._make(device=self._device)
        self._parts = recompile.compiled_around(worker.get_model(), taps.tapped_modules)
        # vLLM's compile cache knows nothing of hooks, and would hand them to a plain engine.
        for config in (worker.vllm_config, *(part.vllm_config for part in self._parts)):
            keyed = {**config.additional_config, "lensvllm_taps": self._key}
            patch(self._changes, config, "additional_config", keyed)
        for tap in taps.operator_taps():
            hook(self._changes, tap)
        wrap(self._changes, worker.model_runner, "execute_model", in_a_large_chunk)
        recompile.forget_compiled(worker, self._parts)
        recompile.compile_again(worker)

    def capture_graphs(self) -> None:
        assert self.taps is not None
        if has_graphs(self._worker.vllm_config):
            self.taps.buffers.fuse()
            # vLLM runs each size once before it captures it, and the change is compiled then.
            limit = torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)
            with limit, taps_calling(self.taps.buffers.capture):
                recompile.capture_graphs(self._worker)

    def remove(self) -> None:
        """After any of the steps above, whether or not it failed."""
        if self.taps is not None:
            self._changes.close()
            # The graphs write into the buffers, so they go first.
            recompile.forget_compiled(self._worker, self._parts)
            self.taps = None
            recompile.compile_again(self._worker)
            recompile.capture_graphs(self._worker)
