"""The block whose one request shows a worker where its model's sites are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.discovery.structure import ModelStructure
from lensvllm.engine.taps import Tap
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.model_runners import Batch


class DiscoveryBlock(WorkerBlock):
    def __init__(self, worker: Any, mark: str) -> None:
        super().__init__(worker, ModelStructure.of(worker), mark, "prompt")
        self.looks_inside_mlps = True
        config = worker.vllm_config.model_config.hf_text_config
        self.model = DiscoveredModel(self.structure, self, config)

    def taps(self) -> Iterator[Tap]:
        return self.model.taps()

    def begin(self, batch: Batch) -> None:
        if len(batch.request_ids) != 1:
            raise RuntimeError("the request that examines the model shared its step with others")

    def end(self, batch: Batch, is_eager: bool) -> None:
        self.unless_failed(self.model.conclude)
