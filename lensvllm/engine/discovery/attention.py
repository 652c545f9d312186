"""What one call of vLLM's attention shows: its queries, keys, values and output, and its rule."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from lensvllm.engine.discovery.layer_calls import Call
from lensvllm.engine.discovery.structure import class_names, sketch
from lensvllm.engine.protocol import Point
from lensvllm.plan.attention import AttentionRule

_ARGUMENTS = {"q": (0, "query"), "k": (1, "key"), "v": (2, "value")}
_TOLERANCE = {torch.float32: 1e-3}
_ROUNDED = 0.1
"""Half precision, and a quantized cache, come this close."""


def attention_findings(call: Call, is_reordered: bool) -> dict[str, Any] | str:
    """A point for each of q, k, v and z, and the ``attention`` rule; or why there are none."""
    module: Any = call.module
    kinds, inputs = class_names(module), call.inputs
    if any("MLA" in kind or "Latent" in kind for kind in kinds):
        return "it uses latent attention (MLA), which never forms keys and values by head"
    if "Attention" not in kinds:
        return f"its {type(module).__name__} does not show queries, keys and values"
    if module.kv_sharing_target_layer_name is not None:
        return "it reads another layer's keys and values"
    items = {site: next(k for k in keys if k in inputs) for site, keys in _ARGUMENTS.items()}
    rows = {site: inputs[item] for site, item in items.items()} | {"z": call.outputs[0]}
    is_alike = rows["z"].shape == rows["q"].shape and rows["v"].shape == rows["k"].shape
    # vLLM may pad each head's values with zeros, to the size of its keys.
    if not is_alike or not rows["v"][:, module.head_size - 1 :: module.head_size].any():
        return "its values and keys differ in size"
    found: dict[str, Any] = {}
    for site, tensor in rows.items():
        point = Point(call.name, [items.get(site, 0)], tensor.shape[1], site != "z")
        if is_reordered and site in ("q", "k"):
            point = replace(point, interleave=module.head_size)
        found[site] = {"point": asdict(point), "sketch": sketch(tensor)}
    return found | {"head_dim": module.head_size, "attention": asdict(_rule(module, kinds, rows))}


def _rule(module: Any, kinds: set[str], rows: dict[str, torch.Tensor]) -> AttentionRule:
    kernel = module.impl
    sinks = getattr(kernel, "sinks", None)
    rule = AttentionRule(
        scale=float(kernel.scale),
        window=module.sliding_window,
        soft_cap=getattr(kernel, "logits_soft_cap", None) or None,
        sinks=None if sinks is None else sinks.float().tolist(),
    )
    if getattr(kernel, "alibi_slopes", None) is not None:
        return replace(rule, problem="it adds ALiBi biases to its scores")
    if any("Chunked" in kind for kind in kinds):
        return replace(rule, problem="it attends within fixed chunks of positions")
    q, k, v, z = (t.double().numpy().reshape(len(t), -1, module.head_size) for t in rows.values())
    values = np.repeat(v, q.shape[1] // v.shape[1], axis=1)
    again = np.einsum("hqk,khd->qhd", rule.pattern(q, k, np.arange(len(q))), values)
    is_exact = module.kv_cache_dtype == "auto"
    tolerance = _TOLERANCE.get(rows["q"].dtype, _ROUNDED) if is_exact else _ROUNDED
    if not np.linalg.norm(again - z) <= tolerance * np.linalg.norm(z):
        return replace(rule, problem="causal attention over its q and k does not give its output")
    return rule
