"""An SAE from a dict of arrays, under the names that SAELens gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import short
from lensvllm.plan.vectors import as_array
from lensvllm.sae.weights import Weights

_NEEDED, _GATED = ("W_enc", "b_enc", "W_dec", "b_dec"), ("b_gate", "b_mag", "r_mag")
_KNOWN = {name.lower(): name for name in (*_NEEDED, *_GATED, "threshold", "W_skip")}


def from_arrays(
    given: Mapping[Any, Any], k: int | None, subtract_b_dec: bool | None, is_transcoder: bool
) -> Weights:
    names = {_KNOWN.get(str(name).lower(), name): name for name in given}
    is_gated = not set(_GATED).isdisjoint(names)
    needed = {*_NEEDED, *_GATED} - {"b_enc"} if is_gated else set(_NEEDED)
    optional = {"W_skip"} if is_gated or k else {"W_skip", "threshold"}
    if len(names) < len(given) or not needed <= set(names) <= needed | optional:
        raise UsageError(
            f"The weights are {short(list(given))}. An SAE has W_enc, b_enc, W_dec and b_dec. "
            "JumpReLU adds threshold, and TopK takes k= instead. A gated one has b_gate, b_mag and "
            "r_mag in the place of b_enc. A transcoder may add W_skip."
        )
    tensors = {name: _tensor(given[own], name) for name, own in names.items()}
    if is_gated:
        tensors |= {"b_enc": tensors.pop("b_mag"), "gain": tensors.pop("r_mag").float().exp()}
    size = len(tensors["b_enc"])
    if size not in (shape := tuple(tensors["W_enc"].shape)):
        raise UsageError(f"W_enc has shape {shape}, and its bias {size:,} values. Check both.")
    # Files have the matrices either way round. Only a square one has to be as SAELens has it.
    if tensors["W_enc"].shape[1] == size:
        tensors["W_enc"] = tensors["W_enc"].T
    if len(tensors["W_dec"]) != size:
        tensors["W_dec"] = tensors["W_dec"].T
    if subtract_b_dec is None and not is_transcoder and tensors["b_dec"].any():
        raise UsageError(
            "The weights do not say whether b_dec is subtracted from the input. Give "
            "lensvllm.SAE(weights, subtract_b_dec=...): True for SAELens's default and for "
            "sparsify, False for Gemma Scope and Qwen-Scope."
        )
    tensors["b_in"] = tensors["b_dec"] if subtract_b_dec else None
    selection = "topk" if k else "relu"
    return Weights.of(tensors, selection=selection, k=k or 0, is_transcoder=is_transcoder)


def _tensor(given: Any, name: str) -> Any:
    import torch

    if not (isinstance(given, torch.Tensor) and given.is_floating_point()):
        given = torch.from_numpy(as_array(given, name, finite=False))
    if given.ndim != (dimensions := 2 if name.startswith("W") else 1):
        raise WrongTypeError(
            f"{name} has shape {tuple(given.shape)}. It must be a "
            f"{'matrix' if dimensions == 2 else 'vector'}."
        )
    return given
