"""The sites inside a Transformers model's layers, found by the names that Transformers gives.

The engine finds them by arithmetic, so the two are unlikely to share a mistake.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.sites import SITES, Origin, site_named
from lensvllm.reference.hooks import Call, arrays, once, unsupported, watch
from lensvllm.reference.routing import expert_count

_ADDITIONS = ("attn_out", "resid_mid", "mlp_out")
_BY_HEAD = ("q", "k", "v", "z")
# For each part of a layer, the first of these names that the layer has.
_PARTS = {
    "attn_out": ("self_attention.dense", "self_attn", "attn", "attention"),
    "resid_mid": ("pre_feedforward_layernorm", "post_attention_layernorm", "ln_2"),
    "mlp_out": ("post_feedforward_layernorm", "mlp.dense_4h_to_h", "mlp", "block_sparse_moe"),
    "mlp_hidden": ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h", "mlp.fc2"),
    "shared_expert_out": ("mlp.shared_expert", "mlp.shared_experts", "mlp.shared_mlp"),
    "shared_gate": ("mlp.shared_expert_gate",),
}
_TOLERANCE = {"torch.float32": 1e-4, "torch.float64": 1e-4}
_ROUNDED = 5e-2


class InnerSites:
    """Hooks for the wanted sites and modules. ``sites`` is for after the forward pass."""

    def __init__(
        self, model: Any, layers: list[Any], wanted: Collection[str], hooks: ExitStack
    ) -> None:
        self._model, self._layers, self._wanted = model, layers, sorted(wanted)
        self._calls: dict[tuple[str, int | None], list[Call]] = {}
        parts = {site for site in wanted if site in _PARTS}
        parts |= set(_ADDITIONS) if parts & set(_ADDITIONS) else set()
        parts |= {"shared_gate"} if "shared_expert_out" in parts else set()
        for number, layer in enumerate(layers):
            for part in parts:
                if (module := _part(layer, part)) is not None:
                    self._calls[part, number] = watch(module, hooks, keep=1)
        modules = dict(model.named_modules())
        for name in (name for name in wanted if site_named(name).origin is Origin.MODULE):
            if name not in modules:
                raise UsageError(
                    f"{type(model).__name__} has no module {name!r}.{did_you_mean(name, modules)}"
                )
            self._calls[name, None] = watch(modules[name], hooks, keep=1)
        if not set(_BY_HEAD).isdisjoint(wanted):
            self._watch_attention(hooks)

    def sites(self, stream: np.ndarray, moe_layers: Iterable[int]) -> dict[str, np.ndarray]:
        """``stream`` is (token, layer + 1, hidden): what enters each layer, and leaves the last."""
        found = {}
        for site in self._wanted:
            if site_named(site).origin is Origin.MODULE:
                outputs = once(self._model, self._calls[site, None]).outputs
                found[site] = outputs[0].reshape(len(stream), -1)
                continue
            numbers = moe_layers if SITES[site].is_routing else range(len(self._layers))
            values = [self._value(site, number, stream) for number in numbers]
            shapes = {one.shape for one in values if one is not None}
            if len(shapes) != 1:
                reason = "its layers differ in the shape of" if shapes else "no layer shows"
                raise unsupported(self._model, f"{reason} {site}")
            absent = np.full(shapes.pop(), np.nan, np.float32)
            found[site] = np.stack([absent if one is None else one for one in values], 1)
        return found

    def _value(self, site: str, number: int, stream: np.ndarray) -> np.ndarray | None:
        if site in _BY_HEAD:
            if ("attention", number) not in self._calls:
                return None
            call = once(self._model, self._calls["attention", number])
            if site == "z":
                return call.outputs[0][0]
            return call.inputs[_BY_HEAD.index(site)][0].swapaxes(0, 1)
        if site in _ADDITIONS:
            return self._additions(number, stream[:, number], stream[:, number + 1]).get(site)
        rows = self._rows(site, number, len(stream))
        if site == "shared_expert_out" and rows is not None:
            gate = self._rows("shared_gate", number, len(stream))
            return rows if gate is None else rows / (1 + np.exp(-gate))
        return rows

    def _rows(self, part: str, number: int, tokens: int) -> np.ndarray | None:
        if (part, number) not in self._calls:
            return None
        call = once(self._model, self._calls[part, number])
        is_input = part in ("resid_mid", "mlp_hidden")
        return (call.inputs if is_input else call.outputs)[0].reshape(tokens, -1)

    def _additions(self, number: int, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        """Only those that add up: a name alone may mislead."""
        attention, middle, mlp = (self._rows(part, number, len(before)) for part in _ADDITIONS)
        if attention is None or mlp is None:
            return {}
        multiplier = getattr(self._layers[number], "residual_multiplier", 1.0)
        found = {"attn_out": attention * multiplier, "mlp_out": mlp * multiplier}
        if not self._equal(before + found["attn_out"] + found["mlp_out"], after):
            return {}
        is_between = middle is not None and self._equal(before + found["attn_out"], middle)
        return found | ({"resid_mid": middle} if is_between else {})

    def _equal(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        tolerance = _TOLERANCE.get(str(self._model.dtype), _ROUNDED)
        return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs))

    def _watch_attention(self, hooks: ExitStack) -> None:
        """Queries and keys after rotary embedding pass through no module, only this function."""
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        owners = {part: i for i, layer in enumerate(self._layers) for part in layer.modules()}
        choose = ALL_ATTENTION_FUNCTIONS.get_interface

        def attend(function: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
            output = function(module, *args, **kwargs)
            if module in owners:
                call = Call(list(arrays(args[:3])), list(arrays(output[0])))
                self._calls.setdefault(("attention", owners[module]), []).append(call)
            return output

        def watched(*args: Any, **kwargs: Any) -> Any:
            return partial(attend, choose(*args, **kwargs))

        hooks.enter_context(mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", watched))


def _part(layer: Any, part: str) -> Any:
    modules = dict(layer.named_modules())
    if part == "mlp_hidden" and any(map(expert_count, modules.values())):
        return None
    # With a norm on each side of each block, this one follows attention instead of leading the MLP.
    if part == "attn_out" and "post_feedforward_layernorm" in modules:
        return modules.get("post_attention_layernorm")
    return next((modules[name] for name in _PARTS[part] if name in modules), None)
