"""The one short request by which a worker learns its model. Its findings are kept."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.anatomy import Anatomy
from lensvllm.engine.routers import LogitsSource, RouterProbe
from lensvllm.engine.runners import Batch
from lensvllm.engine.steps import StepWatcher
from lensvllm.engine.stream_probe import StreamProbe


class Probe(StepWatcher):
    def __init__(self, worker: Any, mark: str) -> None:
        super().__init__(worker, mark, "prompt")
        self.anatomy = Anatomy.of(worker)
        self.done = False
        config = worker.vllm_config.model_config.hf_text_config
        self._stream: StreamProbe | None = StreamProbe(self.anatomy, self)
        self._routers = {
            number: RouterProbe(found[0], self, config)
            for number, found in self.anatomy.experts.items()
        }

    def attach(self, undo: ExitStack) -> None:
        if self._stream is not None:
            self._stream.attach(undo)
            for router in self._routers.values():
                router.attach(undo)

    def end(self, batch: Batch) -> None:
        # The norms are about to run again, and must not be taken for the model's own calls.
        self.batch = None
        if self._stream is None:
            return
        with torch.inference_mode():
            self._stream_findings = self._stream.findings()
        for number, router in self._routers.items():
            router.conclude()
            if (count := len(self.anatomy.experts[number])) > 1:
                router.problems["router"] = f"it has {count} routers, not one"
        self._stream, self.done = None, True

    def logits_source(self, layer: int) -> LogitsSource:
        return self._routers[layer].source

    def findings(self) -> dict[str, Any]:
        return {
            "runner": self.runner.name,
            "model_class": type(self.anatomy.model).__name__,
            "layer_count": self.anatomy.layer_count,
            "hidden": self.anatomy.hidden,
            "stream": self._stream_findings,
            "routers": [{"number": n, **r.findings()} for n, r in self._routers.items()],
        }
