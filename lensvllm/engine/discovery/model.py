"""The one short request by which a worker learns its model. Its findings are kept."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from lensvllm.engine.discovery.layer_sites import LayerProbe
from lensvllm.engine.discovery.module_sites import ModuleProbe
from lensvllm.engine.discovery.routers import LogitsSource, RouterProbe
from lensvllm.engine.discovery.stream import StreamProbe
from lensvllm.engine.discovery.structure import ModelStructure
from lensvllm.engine.worker.block import StepWatcher
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.tap_backends.eager_hooks import unfuse_activations
from lensvllm.plan.routing import RoutingRule


class Probe(StepWatcher):
    def __init__(self, worker: Any, mark: str) -> None:
        super().__init__(worker, mark, "prompt")
        self.structure = ModelStructure.of(worker)
        self.done = False
        self.final_norm: Any = None
        config = worker.vllm_config.model_config.hf_text_config
        self._stream: StreamProbe | None = StreamProbe(self.structure, self)
        self._layers = LayerProbe(self.structure, self)
        self._modules = ModuleProbe(self.structure, self)
        self._routers = {
            number: RouterProbe(found[0], self, config)
            for number, found in self.structure.experts.items()
        }

    def attach(self, undo: ExitStack) -> None:
        if self._stream is not None:
            unfuse_activations(undo)
            probes: list[Any] = [self._stream, self._layers, self._modules, *self._routers.values()]
            for probe in probes:
                probe.attach(undo)

    def end(self, batch: Batch) -> None:
        # The norms are about to run again, and must not be taken for the model's own calls.
        self.batch = None
        if self._stream is None or self.fault:
            return
        with torch.inference_mode():
            self._stream_findings = self._stream.findings()
            self.final_norm = self._stream.final_norm()
        for number, router in self._routers.items():
            router.conclude()
            if (count := len(self.structure.experts[number])) > 1:
                router.problems["router"] = f"it has {count} routers, not one"
        self._stream, self.done = None, True

    def logits_source(self, layer: int) -> LogitsSource:
        return self._routers[layer].source

    def rule(self, layer: int) -> RoutingRule:
        return self._routers[layer].current_rule()

    def findings(self) -> dict[str, Any]:
        norms = (name for name, one in self.structure.modules.items() if one is self.final_norm)
        return {
            "runner": self.runner.name,
            "model_class": type(self.structure.model).__name__,
            "layer_count": self.structure.layer_count,
            "hidden": self.structure.hidden,
            "stream": self._stream_findings,
            "has_final_norm": self.final_norm is not None,
            "final_norm": next(norms, None),
            "routers": [{"number": n, **r.findings()} for n, r in self._routers.items()],
        }

    def details(self) -> dict[str, Any]:
        """What only the sites inside layers need. It is larger, so it is asked for apart."""
        shared = {
            n: self._modules.shared_expert(one[0]) for n, one in self.structure.experts.items()
        }
        layers = [
            {**found, "number": number, "shared_expert": shared.get(number)}
            for number, found in self._layers.findings.items()
        ]
        return {"layers": layers, "modules": self._modules.findings}
