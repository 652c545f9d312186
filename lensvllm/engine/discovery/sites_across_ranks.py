"""Where the sites inside layers, and modules' outputs, lie across a stage's ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from lensvllm.engine.protocol import Point
from lensvllm.plan.attention import AttentionRule
from lensvllm.plan.sites import Origin, site_named

Details = dict[str, Any]
Found = Point | str
"""A point, or why there is none."""


class StageLocator:
    def __init__(self, ranks: list[Details], stream_scale: float) -> None:
        self._ranks, self._stream_scale = ranks, stream_scale
        self._layers: dict[int, list[Details]] = {}
        for rank in ranks:
            for layer in rank["layers"]:
                self._layers.setdefault(layer["number"], []).append(layer)
        self._fused = {
            part: (name, place)
            for name, module in ranks[0]["modules"].items()
            for place, part in enumerate(module.get("names", ()))
        }
        self.inputs = {
            f"{seen[0][kind]['point']['module']}.input": (kind, layer)
            for layer, seen in self._layers.items()
            for kind in ("heads", "experts")
            if not any(isinstance(rank[kind], str) for rank in seen)
        }
        """What attribution records of heads and experts. Such a name stands for a module's."""

    @property
    def module_names(self) -> list[str]:
        """With the checkpoint's names for the parts of a fused projection."""
        modules = self._ranks[0]["modules"].items()
        return [name for own, module in modules for name in (own, *module.get("names", ()))]

    def inner(self, site: str, layer: int, stream_items: list[int] | None) -> Found:
        seen = self._layers[layer]
        if site == "shared_expert_out":
            name = seen[0]["shared_expert"]
            if name not in self._ranks[0]["modules"]:
                return "the MoE block has no shared expert"
            return self._module(name, is_partial=True)
        if problem := next((rank[site] for rank in seen if isinstance(rank[site], str)), None):
            return problem
        point = Point.from_dict(seen[0][site]["point"])
        if site_named(site).origin is Origin.ADDITION:
            if set(seen[0]["stream_items"]) != set(stream_items or ()):
                return "its parts do not add up to the residual stream"
            return self._in_stream_units(point)
        copies = _copies([rank[site]["sketch"] for rank in seen])
        return point if copies == len(seen) else replace(point, parts=[[0, point.width, copies]])

    def lacks(self, site: str, layer: int) -> bool:
        return site in self._layers[layer][0]["lacks"]

    def has_own_input(self, layer: int) -> bool:
        """Whether nothing else reads the tensor that enters the layer's MLP."""
        found = self._layers[layer][0]
        # Where the additions do not add up, a norm's output may be the stream itself.
        return found["mlp_in"]["is_own"] and not isinstance(found["mlp_out"], str)

    def head_dim(self, layer: int) -> int:
        return int(self._layers[layer][0]["head_dim"])

    def attention(self, layer: int) -> AttentionRule:
        rules = [AttentionRule(**rank["attention"]) for rank in self._layers[layer]]
        copies = _copies([rank["q"]["sketch"] for rank in self._layers[layer]])
        sinks = [sink for rule in rules[::copies] for sink in rule.sinks or ()]
        problem = next((rule.problem for rule in rules if rule.problem), None)
        return replace(rules[0], sinks=sinks or None, problem=problem)

    def head_count(self, layer: int) -> int:
        """Of the heads that enter the output projection."""
        point, own = self.inner("heads", layer, None), self._layers[layer][0]["heads"]["count"]
        assert isinstance(point, Point)
        return int(own * point.whole_width(len(self._ranks)) // point.width)

    def module(self, name: str) -> Found:
        if name in self.inputs:
            return self.inner(*self.inputs[name], None)
        if name in self._ranks[0]["modules"]:
            return self._module(name)
        owner, place = self._fused[name]
        whole = self._module(owner)
        if isinstance(whole, str):
            return whole
        start, stop, copies = self._ranks[0]["modules"][owner]["parts"][place]
        return replace(whole, parts=[[start, stop, copies if whole.parts else len(self._ranks)]])

    def _in_stream_units(self, point: Point) -> Point:
        scale, earlier = point.scale * self._stream_scale, map(self._in_stream_units, point.earlier)
        return replace(point, scale=1.0 if np.isclose(scale, 1) else scale, earlier=list(earlier))

    def _module(self, name: str, is_partial: bool = False) -> Found:
        seen = [rank["modules"].get(name) for rank in self._ranks]
        if None in seen or any(rank["width"] != seen[0]["width"] for rank in seen):
            return "it differs in size from rank to rank"
        if (calls := seen[0]["calls"]) != 1:
            return f"a step calls it {calls} times, not once"
        point = Point(name, [0], seen[0]["width"])
        if _copies([rank["sketch"] for rank in seen]) == len(seen):
            return point
        if "parts" in seen[0]:
            return replace(point, parts=seen[0]["parts"])
        if is_partial or seen[0]["is_partial"]:
            return replace(point, is_partial=True)
        return (
            "each rank holds another part of its output, and lensvllm cannot tell how they join. "
            "Use a named site, or pipeline_parallel_size in the place of tensor_parallel_size"
        )


def _copies(sketches: list[list[float]]) -> int:
    """How many neighbouring ranks hold the same rows as the first."""
    first = np.array(sketches[0])
    for count, other in enumerate(sketches):
        # Written so that NaN counts as different: a shard must never pass for the whole.
        if count and not np.linalg.norm(first - other) <= 2e-2 * np.linalg.norm(first):
            return count
    return len(sketches)
