"""A cheap fingerprint of the weights that one worker holds, from a sample of each tensor."""

from __future__ import annotations

import hashlib
from typing import Any
from weakref import WeakKeyDictionary

import torch

_PER_DIMENSION = 16
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_packed: WeakKeyDictionary[Any, torch.Tensor] = WeakKeyDictionary()


def weight_digests(worker: Any) -> dict[str, Any]:
    """``values`` can be compared only where ``form`` is equal.

    ``norms`` has each norm's own digest, which does not depend on how ranks share the model.
    """
    form, values, norms = hashlib.blake2b(digest_size=8), hashlib.blake2b(digest_size=8), {}
    moves_experts = worker.vllm_config.parallel_config.enable_eplb
    hidden = worker.vllm_config.model_config.get_hidden_size()
    for path, module in worker.get_model().named_modules():
        for name, tensor in module._parameters.items():
            if tensor is None or (moves_experts and ".experts" in path):
                continue
            method = type(getattr(module, "quant_method", None)).__name__
            form.update(repr((path, name, tensor.shape, tensor.dtype, method)).encode())
            values.update(sample := _sample(_readable(module, tensor.data)))
            is_norm = "Norm" in type(module).__name__
            if is_norm and tensor.shape == (hidden,):
                norms[f"{path}.{name}"] = hashlib.blake2b(sample, digest_size=8).hexdigest()
    return {"form": form.hexdigest(), "values": values.hexdigest(), "norms": norms}


def _readable(module: Any, tensor: torch.Tensor) -> torch.Tensor:
    """On a CPU, vLLM packs a linear layer's weight into a function. It then gives one column."""
    linear = getattr(module, "cpu_linear", None)
    if linear is None or tensor.numel() or not hasattr(module, "input_size"):
        return tensor
    if linear not in _packed:
        width = getattr(module, "input_size_per_partition", module.input_size)
        _packed[linear] = linear(torch.eye(1, width, dtype=tensor.dtype), tensor, None)[0]
    return _packed[linear]


def _sample(tensor: torch.Tensor) -> bytes:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.itemsize not in _BITS:
        return b""
    bits = tensor.view(_BITS[tensor.itemsize])
    if bits.ndim > 1:
        bits = bits[tuple(slice(None, None, max(n // _PER_DIMENSION, 1)) for n in bits.shape)]
    return bits.cpu().numpy().tobytes()
