"""Finding the input of every linear layer in a worker, and this rank's share of its channels."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.discovery.structure import MoELayer, is_linear
from lensvllm.engine.worker.expert_math import ExpertMath
from lensvllm.engine.worker.ranges.checkpoint_names import CheckpointNames
from lensvllm.engine.worker.site_access import Ranks
from lensvllm.errors import UnsupportedError


@dataclass
class Input:
    """What one or more projections read. Ranks share the work even where all see the whole."""

    names: list[str]
    layer: int | None
    width: int = 0
    channels: range = range(0)
    """This rank's."""
    problem: str | None = None
    module: nn.Module | None = None
    item: int | None = 0
    """Which of the module's arguments it is; ``None`` for the module's output."""
    is_shard: bool = False
    """The tensor holds only this rank's channels."""
    experts: int = 0
    held: list[int] = field(default_factory=list)
    """The experts of which this rank has ``channels``."""
    math: ExpertMath | None = None

    def describe(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("names", "layer", "width", "problem")}
        channels = [self.channels.start, self.channels.stop]
        return plain | {"channels": channels, "experts": self.experts, "held": self.held}


class InputFinder:
    def __init__(self, model: DiscoveredModel, config: Any, ranks: Ranks) -> None:
        self._structure, self._config, self._ranks = model.structure, config, ranks
        self._names = CheckpointNames(model.structure, config)
        seen = model.details()["modules"]
        self._calls = {self._structure.modules[name]: one["calls"] for name, one in seen.items()}

    def find(
        self, layers: Collection[int] | None, routers: dict[int, str | None]
    ) -> Iterator[Input]:
        """``routers`` has the layers whose experts are wanted, each with its router's problem."""
        structure = self._structure
        for number, layer in structure.layers.items():
            if layers is None or number in layers:
                found = structure.experts.get(number, [])
                gates = [gate for experts in found for gate in _plain_gates(experts)]
                for linear in dict.fromkeys([*_linears(layer, ()), *gates]):
                    yield self._linear(linear, number)
                for experts in found if number in routers else ():
                    yield from self._experts(experts, number, routers[number])
        if layers is None:
            outside = _linears(structure.model, set(structure.layers.values()))
            yield from (self._linear(linear, None) for linear in dict.fromkeys(outside))
            yield from self._head()

    def _linear(self, module: nn.Module, layer: int | None) -> Input:
        base = getattr(module, "base_layer", module)
        width = getattr(base, "input_size", None) or base.weight.shape[1]
        found = Input(self._names.of_linear(module), layer, width, self._share(width), None, module)
        for mixer in self._structure.mixers:
            # Latent attention folds this projection into its kernel, and is handed its input.
            if getattr(mixer, "kv_b_proj", None) in (module, base):
                found.module, found.item = mixer, 1
        if (calls := self._calls.get(found.module, 0)) != 1:
            found.problem = (
                f"a step calls it {calls} times, not once"
                if calls
                else "vLLM does not call it with a row for each token"
            )
        found.is_shard = getattr(base, "input_is_parallel", False) and base.tp_size > 1
        return found

    def _head(self) -> Iterator[Input]:
        from vllm.distributed import get_pp_group

        if self._config.model_config.runner_type == "generate" and get_pp_group().is_last_rank:
            modules = self._structure.modules.values()
            head = next((m for m in modules if type(m).__name__ == "ParallelLMHead"), None)
            names = ["lm_head"] if head is None else self._names.of_linear(head)
            width = getattr(head, "embedding_dim", self._structure.hidden)
            # vLLM gives its head only the rows that it samples from; the model returns them all.
            yield Input(names, None, width, self._share(width), None, self._structure.model, None)

    def _experts(self, experts: MoELayer, layer: int, problem: str | None) -> Iterator[Input]:
        config = experts.runner.moe_config
        count, width = config.num_logical_experts, config.hidden_dim_unpadded
        if experts.runner.routed_experts.apply_router_weight_on_input:
            problem = problem or "the router's weight scales an expert's input inside the kernel"
        first, down = (
            Input(self._names.of_experts(experts, is_down), layer, problem=problem, experts=count)
            for is_down in (False, True)
        )
        first.width, first.channels, first.held = width, self._share(width), list(range(count))
        try:
            if not problem:
                down.math = math = ExpertMath(experts)
                down.width, down.channels, down.held = math.width, math.neurons, math.held
        except UnsupportedError as error:
            down.problem = str(error)
        yield from (first, down)

    def _share(self, width: int) -> range:
        own, count = self._ranks.own, self._ranks.count
        return range(width * own // count, width * (own + 1) // count)


def _linears(module: nn.Module, without: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The outermost ones, since an adapter's wrapper does not call the layer that it wraps."""
    for child in module.children():
        if is_linear(child):
            # Mamba keeps its convolution's weights in a linear layer.
            if getattr(getattr(child, "weight", None), "ndim", 2) != 3:
                yield child
        elif child not in without:
            yield from _linears(child, without)


def _plain_gates(experts: MoELayer) -> Iterator[nn.Module]:
    """Transformers' routers hold their matrix themselves."""
    config = experts.runner.moe_config
    shape = config.num_logical_experts, config.hidden_dim_unpadded
    for module in experts.block.children():
        if getattr(module._parameters.get("weight"), "shape", None) == shape:
            yield module
