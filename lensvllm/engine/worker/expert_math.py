"""Computing single experts again from their weights, since fused kernels show nothing inside.

Back ends rearrange the weights as they load them. No arrangement is taken on trust: the one used
is the one that reproduces the layer's own kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from lensvllm.engine.discovery.structure import MoELayer
from lensvllm.engine.monkeypatch import require
from lensvllm.errors import UnsupportedError


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


_gelu_tanh = partial(functional.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: _gelu_tanh(gate) * up,
    "swigluoai": _swiglu_oai,
    "silu_no_mul": functional.silu,
    "gelu_no_mul": functional.gelu,
    "gelu_tanh_no_mul": _gelu_tanh,
    "relu2_no_mul": lambda up: up.relu().square(),
}
_GATE_BLOCK = 32
"""FlashInfer's kernel for Hopper alternates so many rows of up and of gate."""
_SPLITS: dict[str, Callable[[Tensor], tuple[Tensor, ...]]] = {
    "gate, up": lambda both: both.chunk(2, -1),
    "up, gate": lambda both: both.chunk(2, -1)[::-1],
    "interleaved": lambda both: (both[:, ::2], both[:, 1::2]),
    "up, gate, in blocks": lambda both: tuple(
        half.flatten(1) for half in both.unflatten(1, (-1, 2, _GATE_BLOCK)).unbind(2)[::-1]
    ),
    "no gate": lambda up: (up,),
}
_VALUES_AT_ONCE = 1 << 24
"""The outputs of a whole prefill would take more memory than the engine keeps free."""
_BLOCK = 16
_PACKINGS = (1, 2, 0)
"""CPU kernels keep blocks of 16 outputs, with this many inputs side by side. 0 is no packing."""

_proven: WeakKeyDictionary[Any, tuple[int, str]] = WeakKeyDictionary()


class ExpertMath:
    """Raises ``UnsupportedError``, with a reason that reads after "in layer 3, "."""

    def __init__(self, experts: MoELayer) -> None:
        require(experts.runner, "routed_experts.expert_map_manager.expert_map")
        self._layer = layer = experts.runner.routed_experts
        if problem := _problem(layer):
            raise UnsupportedError(problem)
        config, self._device = layer.moe_config, layer.w13_weight.device
        # Most CPUs multiply 16-bit matrices far more slowly than float32 ones.
        self._dtype = torch.float32 if self._device.type == "cpu" else layer.w13_weight.dtype
        places = layer.expert_map_manager.expert_map
        places = torch.arange(config.num_experts) if places is None else places
        self._places = places.to(self._device, torch.int64)
        own = sorted((place, e) for e, place in enumerate(places.tolist()) if place >= 0)
        self.held = [expert for _, expert in own]
        """The experts of which this rank has weights, in its own order."""
        width, ranks = config.intermediate_size_per_partition_unpadded, config.moe_parallel_config
        self.neurons = range(width * ranks.tp_rank, width * (ranks.tp_rank + 1))
        """Which of each held expert's ``width`` neurons this rank has."""
        self.width: int = width * ranks.tp_size
        if layer not in _proven:
            _proven[layer] = self._prove()
        self._packing, self._split = _proven[layer]

    def activations(self, hidden_states: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """For each use of a held expert: its place in ``held``, and its down projection's input."""
        found = list(self._each(hidden_states, ids))
        uses = torch.cat([self._places[:0], *(uses for _, uses, _ in found)])
        width = len(self.neurons)
        nothing = hidden_states.new_empty(0, width, dtype=self._dtype)
        values = torch.cat([nothing, *(values[:, :width] for *_, values in found)])
        return self._places[ids.flatten()[uses].long()], values

    def outputs(self, hidden_states: Tensor, ids: Tensor) -> Tensor:
        """(row, slot, hidden): this rank's share of each chosen expert's unweighted output."""
        outputs = hidden_states.new_zeros(ids.numel(), hidden_states.shape[1], dtype=self._dtype)
        for place, uses, values in self._each(hidden_states, ids):
            outputs[uses] = self._project("w2", place, values)
        return outputs.unflatten(0, ids.shape)

    def output_norms(
        self, hidden_states: Tensor, ids: Tensor, add_up: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """(row, slot). ``add_up`` sums the ranks' shares."""
        rows = max(_VALUES_AT_ONCE // (ids.shape[1] * hidden_states.shape[1]), 1)
        pieces = zip(hidden_states.split(rows), ids.split(rows), strict=True)
        return torch.cat([add_up(self.outputs(*piece)).float().norm(dim=-1) for piece in pieces])

    def _each(self, hidden_states: Tensor, ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """A held expert's place, its uses among the flattened ``ids``, and its activations."""
        places = self._places[ids.flatten().long()]
        counts = torch.bincount(places + 1, minlength=len(self.held) + 1).tolist()
        activation = _ACTIVATIONS[self._layer.activation.value]
        for place, uses in enumerate(places.argsort(stable=True).split(counts)[1:]):
            if len(uses):
                both = self._project("w13", place, hidden_states[uses // ids.shape[1]])
                yield place, uses, activation(*_SPLITS[self._split](both.float())).to(self._dtype)

    def _project(self, name: str, place: int, rows: Tensor) -> Tensor:
        weight = getattr(self._layer, f"{name}_weight")[place]
        outputs, inputs = weight.shape
        if self._packing:
            blocks = weight.view(outputs // _BLOCK, inputs // self._packing, _BLOCK, self._packing)
            blocks = blocks.permute(1, 3, 0, 2)
            matrix = weight.new_empty(blocks.shape, dtype=self._dtype).copy_(blocks)
        else:
            matrix = weight.T.to(self._dtype)
        result = rows.to(self._dtype) @ matrix.reshape(inputs, outputs)
        bias = getattr(self._layer, f"{name}_bias", None)
        return result if bias is None else result + bias[place].to(self._dtype)

    @torch.inference_mode()
    def _prove(self) -> tuple[int, str]:
        layer, config = self._layer, self._layer.moe_config
        # A generator of our own leaves the engine's random numbers as they were.
        rows = torch.randn(4, config.hidden_dim, generator=torch.Generator().manual_seed(0))
        rows = rows.to(self._device, config.in_dtype)
        chosen = [self.held[slot % len(self.held)] for slot in range(layer.top_k)]
        kind = layer.quant_method.topk_indices_dtype or torch.int32
        ids = torch.tensor([chosen] * len(rows), device=self._device)
        weights = torch.zeros(ids.shape, dtype=torch.float32, device=self._device)
        weights[:, :2] = 1
        try:
            truth = layer.forward_modular(rows.clone(), weights, ids.to(kind)).float()
        except Exception as error:
            raise UnsupportedError(
                f"its experts' kernel cannot be run on its own ({type(error).__name__}: {error}), "
                "so the layout of their weights cannot be proved"
            ) from error
        shapes = (*layer.w13_weight.shape[1:], *layer.w2_weight.shape[1:])
        is_packable = self._device.type == "cpu" and not any(size % _BLOCK for size in shapes)
        splits = [name for name in _SPLITS if (name != "no gate") == layer.activation.is_gated]
        splits = [
            name for name in splits if "blocks" not in name or not shapes[0] % (2 * _GATE_BLOCK)
        ]
        # A wrong layout is off by the whole length. GPUs multiply float32 with 10 bits.
        allowed = truth.norm() * (5e-3 if config.in_dtype == torch.float32 else 4e-2)
        for layout in product(_PACKINGS if is_packable else (0,), splits):
            self._packing, self._split = layout
            if (self.outputs(rows, ids[:, :2]).float().sum(1) - truth).norm() <= allowed:
                return layout
        raise UnsupportedError(
            f"{_back_end(layer)} keeps the experts' weights in a layout that lensvllm cannot "
            "read; on a GPU, build the LLM with moe_backend='triton'"
        )


def _problem(layer: Any) -> str | None:
    config, method, activation = layer.moe_config, layer.quant_method, layer.activation.value
    if getattr(config, "is_lora_enabled", False):
        return "with enable_lora, an expert's weights depend on each request's adapter"
    weights = [getattr(layer, name, None) for name in ("w13_weight", "w2_weight")]
    if not all(isinstance(w, Tensor) and w.dtype == config.in_dtype for w in weights):
        return (
            f"its experts' weights are quantized ({type(method).__name__}); load them unquantized"
        )
    first, second = (tuple(weight.shape) for weight in weights)  # type: ignore[union-attr]
    if method.is_monolithic or len(first) != 3 or not first[2] == second[1] == config.hidden_dim:
        return (
            f"{_back_end(layer)} keeps the experts' weights in a layout of its own; on a GPU, "
            "build the LLM with moe_backend='triton'"
        )
    if config.moe_parallel_config.enable_eplb:
        return "with enable_eplb, experts' weights move between ranks"
    if config.moe_parallel_config.dp_size > 1:
        return "with data parallelism, other engines hold part of the experts' weights"
    if layer.apply_router_weight_on_input:
        return "the router's weight scales an expert's input, so it has no unweighted output"
    is_clamped = getattr(layer, "swiglu_limit", None) is not None and activation != "swigluoai"
    if activation not in _ACTIVATIONS or is_clamped:
        return (
            f"lensvllm does not know its experts' activation, {'clamped ' * is_clamped}{activation}"
        )
    return None


def _back_end(layer: Any) -> str:
    kernel = getattr(getattr(layer.quant_method, "moe_kernel", None), "fused_experts", None)
    return f"the back end ({type(kernel or layer.quant_method).__name__})"
