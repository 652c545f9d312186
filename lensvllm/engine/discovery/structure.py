"""Finding a model's decoder layers and MoE routers from its structure."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from lensvllm.errors import UnsupportedError

_OF_EXPERTS = re.compile(r"expert|moe|router|\bgate\.")


@dataclass(frozen=True)
class MoELayer:
    """One of vLLM's fused MoE layers."""

    runner: Any
    block: nn.Module
    """The module around the runner, which may hold the gate."""


@dataclass(frozen=True)
class ModelStructure:
    model: nn.Module
    layer_count: int
    hidden: int
    layers: dict[int, nn.Module]
    """The layers that this pipeline stage holds, by their number in the whole model."""
    experts: dict[int, list[MoELayer]]
    modules: dict[str, nn.Module]
    """Every module that this stage holds, by name."""
    mixers: list[nn.Module]
    """What mixes tokens: vLLM's attention, linear attention, Mamba and convolution modules."""

    @classmethod
    def of(cls, worker: Any) -> ModelStructure:
        from vllm.model_executor.models.utils import PPMissingLayer

        model, config = worker.get_model(), worker.vllm_config
        count = config.model_config.get_total_num_hidden_layers()
        # Attention, Mamba and MoE layers register here; a vision tower's layers do not.
        context = config.compilation_config.static_forward_context
        registered = set(map(id, context.values()))
        # A model may hold its layers in a second list too, as a slice does.
        stacks = {
            tuple(stack)
            for stack in model.modules()
            if isinstance(stack, nn.ModuleList | nn.Sequential)
            and len(stack) == count
            and any(id(module) in registered for module in stack.modules())
        }
        if len(stacks) != 1:
            raise UnsupportedError(
                f"lensvllm cannot tell which modules are the decoder layers of "
                f"{type(model).__name__}: it has {len(stacks)} lists of {count} layers with "
                "attention, not one. Try LLM(..., model_impl='transformers')."
            )
        (stack,) = stacks
        layers = {i: m for i, m in enumerate(stack) if not isinstance(m, PPMissingLayer)}
        experts = {i: found for i, layer in layers.items() if (found := _experts_in(layer))}
        modules = {n: m for n, m in model.named_modules() if not isinstance(m, PPMissingLayer)}
        mixers = [
            module
            for layer in layers.values()
            for module in layer.modules()
            if id(module) in registered and hasattr(module, "kv_cache")
        ]
        hidden = config.model_config.get_hidden_size()
        return cls(model, count, hidden, layers, experts, modules, mixers)

    @property
    def may_have_experts(self) -> bool:
        """A config can say MoE of a dense model, as Nemotron-H's defaults do."""
        names = (name for layer in self.layers.values() for name, _ in layer.named_parameters())
        return any(map(_OF_EXPERTS.search, names))

    @property
    def reorders_heads(self) -> bool:
        """Whether vLLM has moved each head's even channels of q and k before the odd ones."""
        return any(hasattr(one, "permute_qk_weight_for_rotary") for one in self.modules.values())

    @property
    def deepstack_layers(self) -> list[int]:
        """Those before which image features are added to the stream. No text request shows them."""
        levels = range(1, getattr(self.model, "deepstack_num_level", 0) + 1)
        layers = {*levels, *getattr(self.model, "_ds_layer_indices", ())}
        return sorted(layer for layer in layers if 0 < layer < self.layer_count)

    @property
    def norms_beside_layers(self) -> list[nn.Module]:
        layer = next(iter(self.layers.values()))
        holders = (one for one in self.model.modules() if _holds_in_a_list(one, layer))
        return [child for holder in holders for child in holder.children() if is_norm(child)]

    @cached_property
    def names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.modules.items()}

    def mixers_in(self, module: nn.Module) -> list[nn.Module]:
        inside = set(module.modules())
        return [mixer for mixer in self.mixers if mixer in inside]

    def is_mlp(self, child: nn.Module) -> bool:
        """Whether a layer's child is an MLP, an MoE block, or one projection of either."""
        has_weights = any(map(is_linear, child.modules())) or bool(_experts_in(child))
        return has_weights and not self.mixers_in(child)


def class_names(module: nn.Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def is_norm(module: nn.Module) -> bool:
    is_named_so = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
    return is_named_so and all(weight.ndim <= 1 for weight in module.parameters())


def is_linear(module: nn.Module) -> bool:
    return not class_names(module).isdisjoint({"LinearBase", "Linear", "BaseLinearLayerWithLoRA"})


def as_items(output: Any) -> tuple[Any, ...]:
    return tuple(output) if isinstance(output, tuple | list) else (output,)


def as_rows(value: Any, rows: int, width: int) -> torch.Tensor | None:
    """``value`` as a (rows, width) tensor, if it is one. Transformers adds a batch of 1."""
    if not isinstance(value, torch.Tensor):
        return None
    if value.shape == (rows, width):
        return value
    return value[0] if value.shape == (1, rows, width) else None


def flat_rows(value: Any, rows: int) -> torch.Tensor | None:
    """``value`` as (rows, width), if it is a floating-point tensor with a row for each token."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or not value.numel():
        return None
    has_rows = value.shape[:1] == (rows,) or value.shape[:2] == (1, rows)
    return value.reshape(rows, -1) if has_rows and value.ndim > 1 else None


def sketch(rows: torch.Tensor) -> list[float]:
    """A few sums that agree between ranks only if their rows do."""
    parts = rows[-4:].float().chunk(4, -1)
    return list(torch.cat([part.sum(-1) for part in parts]).tolist())


def _holds_in_a_list(module: nn.Module, layer: nn.Module) -> bool:
    return any(layer in child.children() for child in module.children())


def _experts_in(layer: nn.Module) -> list[MoELayer]:
    found: dict[int, MoELayer] = {}
    for name, module in layer.named_modules():
        router = getattr(module, "router", None)
        if hasattr(router, "_compute_routing"):
            block = layer.get_submodule(name.rpartition(".")[0])
            # A LoRA wrapper shows its runner's router too, and comes first.
            outer = found.get(id(router))
            found[id(router)] = MoELayer(module, outer.block if outer else block)
    return list(found.values())
