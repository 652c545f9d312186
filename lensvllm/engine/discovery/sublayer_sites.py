"""Learning from one real forward pass what happens inside each decoder layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from lensvllm.engine.discovery.additions import Additions
from lensvllm.engine.discovery.attention import attention_findings
from lensvllm.engine.discovery.layer_calls import Call, CallWatcher, LayerCalls, Tensors
from lensvllm.engine.discovery.layer_kinds import LayerKind, is_attention
from lensvllm.engine.discovery.structure import ModelStructure, is_norm, sketch
from lensvllm.engine.protocol import Point
from lensvllm.engine.taps import TapGuard


class LayerSiteFinder:
    def __init__(self, structure: ModelStructure, guard: TapGuard) -> None:
        self.findings: dict[int, dict[str, Any]] = {}
        """By layer: for each site a point or the reason for none, and the attention rule."""
        self._structure = structure
        self._last_outputs: Tensors = {}
        self.taps = CallWatcher(structure, guard, self._judge).taps

    def _judge(self, number: int, calls: LayerCalls) -> None:
        found: dict[str, Any] = {}
        judges: dict[tuple[str, ...], Callable[[], dict[str, Any] | str]] = {
            ("attn_out", "mlp_out", "resid_mid"): partial(self._additions, number, calls),
            ("q", "k", "v", "z"): partial(self._attention, calls),
            ("mlp_in",): partial(self._mlp_in, calls),
            ("mlp_hidden",): partial(self._mlp_hidden, number, calls),
            ("deepstack",): partial(self._deepstack, number, calls),
            ("heads", "experts"): partial(self._unit_inputs, number, calls),
        }
        for sites, judge in judges.items():
            try:
                result = judge()
            except Exception as error:
                # An odd layer must cost only these sites, which are then refused with the reason.
                result = f"examining it failed ({type(error).__name__}: {error})"
            if isinstance(result, str):
                found |= dict.fromkeys(sites, result)
            else:
                found |= dict.fromkeys(sites, "a step never calls that part of it") | result
        lacking = LayerKind.of(self._structure, number).lacking()
        if number not in self._structure.deepstack_layers:
            lacking["deepstack"] = "no image features are added to the stream before it"
        self._last_outputs = calls.outputs
        self.findings[number] = found | lacking | {"lacks": list(lacking)}

    def _additions(self, number: int, calls: LayerCalls) -> dict[str, Any] | str:
        return Additions(self._structure, number, calls).findings()

    def _attention(self, calls: LayerCalls) -> dict[str, Any] | str:
        own = [call for call in calls.mixers if is_attention(call.module)]
        if len(own) != 1:
            return f"it calls vLLM's attention module {len(own)} times, not once"
        return attention_findings(own[0], self._structure.reorders_heads)

    def _deepstack(self, number: int, calls: LayerCalls) -> dict[str, Any] | str:
        """What the layer is given, less what the one before it returned."""
        structure, returned = self._structure, self._last_outputs.get(0)
        items = [
            k for k, rows in calls.inputs.items() if returned is not None and rows.equal(returned)
        ]
        if not items or number - 1 not in structure.layers:
            return "it is not given what the layer before it returned, in one pipeline stage"
        before, own = (structure.names[structure.layers[n]] for n in (number - 1, number))
        earlier = [Point(before, [0], structure.hidden, scale=-1.0)]
        point = Point(own, items[:1], structure.hidden, is_input=True, earlier=earlier)
        return {"deepstack": {"point": asdict(point), "sketch": sketch(calls.inputs[items[0]])}}

    def _unit_inputs(self, number: int, calls: LayerCalls) -> dict[str, Any]:
        """What enters the experts, and what enters attention's projection after any gate."""
        structure, found = self._structure, {}
        attention = [call.module for call in calls.mixers if is_attention(call.module)]
        runners = [one.runner for one in structure.experts.get(number, ())]
        for child in calls.children:
            inside = set(child.module.modules())
            if len(runners) == 1 and runners[0] in inside and child.inputs:
                found["experts"] = _first_input(child)
            if len(attention) == 1 and attention[0] in inside:
                *_, last = (call for call in calls.linears if call.module in inside)
                heads: Any = attention[0].num_heads
                if len(last.inputs) == 1 and last.outputs[0].shape[1] == structure.hidden:
                    found["heads"] = _first_input(last) | {"count": heads}
        return found

    def _mlp_in(self, calls: LayerCalls) -> dict[str, Any] | str:
        structure, children = self._structure, calls.children
        mlps = [call for call in children if structure.is_mlp(call.module) and call.inputs]
        if not mlps or (rows := next(iter(mlps[0].inputs.values()))).shape[1] != structure.hidden:
            return "its MLP is not given one vector of the stream's width a token"
        at = children.index(mlps[0])
        # With no norm before it, the MLP is given the stream itself.
        is_normed = any(
            rows.equal(c.outputs.get(0, rows[:0])) for c in children[:at] if is_norm(c.module)
        )
        is_shared = any(
            rows.equal(own) for call in children[at + 1 :] for own in call.inputs.values()
        )
        return {"mlp_in": _first_input(mlps[0]) | {"is_own": is_normed and not is_shared}}

    def _mlp_hidden(self, number: int, calls: LayerCalls) -> dict[str, Any] | str:
        structure = self._structure
        mlps = filter(structure.is_mlp, structure.layers[number].children())
        inside = {module for mlp in mlps for module in mlp.modules()}
        own = [call for call in calls.linears if call.module in inside]
        downs = [c for c in own[1:] if 0 in c.outputs and c.outputs[0].shape[1] == structure.hidden]
        # A rank's share of an up projection may be as wide as the stream too.
        downs = [c for c in downs if len(c.inputs) == 1 and not _same(c.inputs, own[0].inputs)]
        if len(downs) != 1:
            return f"it has {len(downs)} projections that could be an MLP's last, not one"
        return {"mlp_hidden": _first_input(downs[0])}


def _first_input(call: Call) -> dict[str, Any]:
    item, rows = next(iter(call.inputs.items()))
    point = Point(call.name, [item], rows.shape[1], is_input=True, method=call.method)
    return {"point": asdict(point), "sketch": sketch(rows)}


def _same(first: Tensors, second: Tensors) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first.values(), second.values()))
