"""All that a worker learns of its model from one short request. It is kept for later blocks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from lensvllm.engine.discovery.modules_by_name import ModuleSiteFinder
from lensvllm.engine.discovery.residual_stream import StreamFinder
from lensvllm.engine.discovery.routers import LogitsSource, RouterFinder
from lensvllm.engine.discovery.structure import ModelStructure, MoELayer
from lensvllm.engine.discovery.sublayer_sites import LayerSiteFinder
from lensvllm.engine.taps import Tap, TapGuard
from lensvllm.plan.routing import RoutingRule


class DiscoveredModel:
    def __init__(self, structure: ModelStructure, guard: TapGuard, config: Any) -> None:
        self.structure = structure
        self.final_norm: Any = None
        self._stream: StreamFinder | None = StreamFinder(structure, guard)
        self._layers = LayerSiteFinder(structure, guard)
        self._modules = ModuleSiteFinder(structure, guard)
        self._routers = {
            number: RouterFinder(found[0], guard, config)
            for number, found in structure.experts.items()
        }

    @property
    def is_done(self) -> bool:
        return self._stream is None

    def taps(self) -> Iterator[Tap]:
        if self._stream is not None:
            finders: list[Any] = [self._stream, self._layers, self._modules]
            for finder in (*finders, *self._routers.values()):
                yield from finder.taps()

    def conclude(self) -> None:
        """After the forward pass. It runs the norms again, so taps must be doing nothing."""
        if self._stream is None:
            return
        with torch.inference_mode():
            self._stream_findings = self._stream.findings()
            self.final_norm = self._stream.final_norm()
        for number, router in self._routers.items():
            router.conclude()
            if (count := len(self.structure.experts[number])) > 1:
                router.problems["router"] = f"it has {count} routers, not one"
        self._stream = None

    def logits_source(self, layer: int) -> LogitsSource:
        return self._routers[layer].source

    def rule(self, layer: int) -> RoutingRule:
        return self._routers[layer].current_rule()

    def findings(self) -> dict[str, Any]:
        return {
            "model_class": type(self.structure.model).__name__,
            "layer_count": self.structure.layer_count,
            "hidden": self.structure.hidden,
            "may_have_experts": self.structure.may_have_experts,
            "deepstack_layers": self.structure.deepstack_layers,
            "stream": self._stream_findings,
            "has_final_norm": self.final_norm is not None,
            "final_norm": self.structure.names.get(self.final_norm),
            "routers": [{"number": n, **r.findings()} for n, r in self._routers.items()],
        }

    def details(self) -> dict[str, Any]:
        """What only the sites inside layers need. It is larger, so it is asked for apart."""
        shared = {
            n: self._modules.shared_expert(one[0]) or self._shared_beside(n, one[0])
            for n, one in self.structure.experts.items()
        }
        layers = [
            {**found, "number": number, "shared_expert": shared.get(number)}
            for number, found in self._layers.findings.items()
        ]
        return {"layers": layers, "modules": self._modules.findings}

    def _shared_beside(self, layer: int, experts: MoELayer) -> str | None:
        """The one MLP whose output the layer itself adds to that of the experts."""
        if isinstance(found := self._layers.findings[layer]["mlp_out"], str):
            return None
        names = [term["module"] for term in (found["point"], *found["point"]["earlier"])]
        others = [n for n in names if experts.runner not in self.structure.modules[n].modules()]
        return others[0] if len(names) == 2 and len(others) == 1 else None
