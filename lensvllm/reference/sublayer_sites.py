"""The sites inside a Transformers model's layers, found by the names that Transformers gives.

The engine finds them by arithmetic, so the two are unlikely to share a mistake.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import numpy as np

from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.sites import SITES, Origin, site_named
from lensvllm.reference.hooks import Call, arrays, once, unsupported, watch
from lensvllm.reference.parts import LayerParts, Sum

_ADDITIONS = ("attn_out", "resid_mid", "mlp_out")
_BY_HEAD = ("q", "k", "v", "z")
_INPUTS = ("mlp_in", "mlp_hidden")
_TOLERANCE = {"torch.float32": 1e-4, "torch.float64": 1e-4}
_ROUNDED = 5e-2


class SublayerSites:
    """Hooks for the wanted sites and modules. ``sites`` is for after the forward pass."""

    def __init__(
        self, model: Any, layers: list[Any], wanted: Collection[str], hooks: ExitStack
    ) -> None:
        self._model, self._layers, self._wanted = model, layers, sorted(wanted)
        self._parts = [LayerParts(layer) for layer in layers]
        self._calls: dict[Any, list[Call]] = {}
        """By module, by the name of one that is a site, or for attention by layer."""
        for parts, site in product(self._parts, wanted):
            for module in _needed(parts, site):
                if module not in self._calls:
                    self._calls[module] = watch(module, hooks, keep=1)
        modules = dict(model.named_modules())
        for name in (name for name in wanted if site_named(name).origin is Origin.MODULE):
            if name not in modules:
                raise UsageError(
                    f"{type(model).__name__} has no module {name!r}.{did_you_mean(name, modules)}"
                )
            self._calls[name] = watch(modules[name], hooks, keep=1)
        if not set(_BY_HEAD).isdisjoint(wanted):
            self._watch_attention(hooks)

    def sites(self, stream: np.ndarray, moe_layers: Iterable[int]) -> dict[str, np.ndarray]:
        """``stream`` is (token, layer + 1, hidden): what enters each layer, and leaves the last."""
        found = {}
        for site in self._wanted:
            if site_named(site).origin is Origin.MODULE:
                outputs = once(self._model, self._calls[site]).outputs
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
            if number not in self._calls:
                return None
            call = once(self._model, self._calls[number])
            if site == "z":
                return call.outputs[0][0]
            return call.inputs[_BY_HEAD.index(site)][0].swapaxes(0, 1)
        if site in _ADDITIONS:
            return self._additions(number, stream[:, number], stream[:, number + 1]).get(site)
        modules, tokens = _needed(self._parts[number], site), len(stream)
        if not modules or not self._calls[modules[0]]:
            return None
        rows, *gate = (self._rows(one, tokens, site in _INPUTS) for one in modules)
        return rows / (1 + np.exp(-gate[0])) if gate else rows

    def _rows(self, module: Any, tokens: int, is_input: bool = False) -> np.ndarray:
        call = once(self._model, self._calls[module])
        return (call.inputs if is_input else call.outputs)[0].reshape(tokens, -1)

    def _additions(self, number: int, before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
        """Only those that add up: a name alone may mislead."""
        parts, tokens = self._parts[number], len(before)

        def total(terms: Sum) -> Any:
            return sum(self._rows(module, tokens) * scale for module, scale in terms.items())

        ways = product(parts.additions("attn_out"), parts.additions("mlp_out"))
        errors = [(np.linalg.norm(before + total(a) + total(m) - after), a, m) for a, m in ways]
        _, mixer, mlp = min(errors, key=lambda way: way[0])
        if not self._equal(before + total(mixer) + total(mlp), after):
            return {}
        found = {site: total(own) for site, own in (("attn_out", mixer), ("mlp_out", mlp)) if own}
        for module in parts.readers("resid_mid") if mixer and mlp else ():
            if self._equal(before + found["attn_out"], middle := self._rows(module, tokens, True)):
                return found | {"resid_mid": middle}
        return found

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
                if kwargs.get("scaling") == 1:
                    # OPT scales its queries beforehand.
                    call.inputs[0] /= getattr(module, "scaling", 1)
                self._calls.setdefault(owners[module], []).append(call)
            return output

        def watched(*args: Any, **kwargs: Any) -> Any:
            return partial(attend, choose(*args, **kwargs))

        hooks.enter_context(mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", watched))


def _needed(parts: LayerParts, site: str) -> list[Any]:
    """The modules to watch for a site."""
    if site in _ADDITIONS:
        sums = [*parts.additions("attn_out"), *parts.additions("mlp_out")]
        return [*(module for terms in sums for module in terms), *parts.readers("resid_mid")]
    if site == "shared_expert_out":
        return parts.shared_expert()
    return parts.readers(site) if site in _INPUTS else []
