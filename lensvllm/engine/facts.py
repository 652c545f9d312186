"""What the workers found out about their model, joined into one account."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensvllm.engine.stage import StagePlan
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.sites import ROUTER, SITES
from lensvllm.staging.block import INDEX, Field

Findings = dict[str, Any]


@dataclass
class ModelFacts:
    model: str
    workers: list[Findings]
    claims_experts: bool
    """The config says that the model is a mixture of experts."""
    rules: dict[int, RoutingRule] = field(default_factory=dict, init=False)
    _items: dict[int, list[int]] = field(default_factory=dict, init=False)
    _problems: dict[tuple[str, int | None], str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        by_stage = defaultdict(list)
        for worker in sorted(self.workers, key=lambda worker: worker["rank"]):
            by_stage[worker["stage"]].append(worker)
        self._stages = [by_stage[stage] for stage in sorted(by_stage)]
        first = self._stages[0][0]
        self.layer_count: int = first["layer_count"]
        self.hidden: int = first["hidden"]
        self.stream_scale: float = first["stream"]["scale"]
        if first["stream"]["embed_argument"] is None:
            self._problems["embed", None] = "layer 0 does not take one tensor as its input"
        self._judge_stream()
        self._judge_routers()

    @property
    def is_moe(self) -> bool:
        return self.claims_experts or bool(self.rules)

    def problem(self, site: str, layers: tuple[int, ...] | None = None) -> str | None:
        """Why a site cannot be recorded in one of the given layers, or in any."""
        for (name, layer), problem in self._problems.items():
            if name == site and (layer is None or layers is None or layer in layers):
                return problem if layer is None else f"in layer {layer}, {problem}"
        return None

    def stage_plans(self, layout: Layout) -> list[StagePlan]:
        """The first stage always records, for it alone is sure to know the token ids."""
        plans = [self._stage_plan(ranks[0], layout) for ranks in self._stages]
        return [plan for i, plan in enumerate(plans) if i == 0 or plan.fields != (INDEX,)]

    def _stage_plan(self, worker: Findings, layout: Layout) -> StagePlan:
        stream = worker["stream"]
        held = {layer["number"] for layer in stream["layers"]}
        layers = [number for number in layout.layers if number in held]
        moe_layers = [number for number in layout.moe_layers if number in held]
        sites = set(layout.sites)
        # Slots are ordered by weight, so neither ids nor weights can be stored without the other.
        if sites & (pair := {"expert_ids", "expert_weights"}):
            sites |= pair
        slots = {"hidden": int(0 in held), "layer": len(layers), "moe_layer": len(moe_layers)}
        fields = [INDEX]
        for site in SITES.values():
            if site.name in sites and slots[site.dims[0]]:
                wide = "int32" if site.dtype.startswith("int") else "float32"
                dtype = wide if site.is_routing else stream["dtype"]
                width = layout.sizes[site.dims[-1]]
                fields.append(Field(site.name, slots[site.dims[0]], width, dtype))
        items = [self._items[number] for number in layers]
        argument = stream["embed_argument"]
        return StagePlan(worker["rank"], tuple(fields), layers, items, moe_layers, argument)

    def _judge_stream(self) -> None:
        layers = [layer for ranks in self._stages for layer in ranks[0]["stream"]["layers"]]
        if layers[-1]["proven"] is None:
            self._problems["resid_post", None] = (
                "nothing that its last layer returns reproduces the model's own final hidden "
                "state, so its residual stream is not understood"
            )
        proofs = defaultdict(set)
        for layer in layers:
            if layer["proven"] is not None:
                proofs[layer["class"], tuple(layer["items"])].add(tuple(layer["proven"]))
        for layer in layers:
            number, of_its_kind = layer["number"], proofs[layer["class"], tuple(layer["items"])]
            if layer["calls"] != 1:
                self._problems["resid_post", number] = f"a step calls it {layer['calls']} times"
            elif layer["proven"] is not None or len(layer["items"]) == 1:
                self._items[number] = layer["proven"] or layer["items"]
            elif len(of_its_kind) == 1:
                self._items[number] = list(next(iter(of_its_kind)))
            else:
                self._problems["resid_post", number] = "its output does not show the stream"
        for first, *peers in self._stages:
            for peer in peers:
                for own, other in zip(*(w["stream"]["layers"] for w in (first, peer)), strict=True):
                    if not _agree(own["fingerprint"], other["fingerprint"]):
                        self._problems["resid_post", own["number"]] = (
                            "ranks hold partial sums or shards of the stream, not the whole; "
                            "use pipeline_parallel_size in the place of tensor_parallel_size"
                        )

    def _judge_routers(self) -> None:
        for router in (router for ranks in self._stages for router in ranks[0]["routers"]):
            number, rule = router["number"], router["rule"]
            self.rules[number] = RoutingRule(**{**rule, "bias": rule["bias"] and (*rule["bias"],)})
            for name, problem in router["problems"].items():
                for site in ROUTER if name == "router" else (name,):
                    self._problems[site, number] = problem
            if router["needs_scaled_stream"] and self.stream_scale == 1:
                self._problems["expert_weights", number] = (
                    "vLLM in float16 leaves the routed scaling factor out, and so computes another "
                    "model; build the LLM with dtype='bfloat16'"
                )
        if not self.rules:
            for site in ROUTER:
                self._problems[site, None] = (
                    "its experts do not run in vLLM's fused MoE layer, where routers are tapped"
                    if self.claims_experts
                    else "it is a dense model, with no routers"
                )


def _agree(own: list[float], other: list[float]) -> bool:
    # All-reduce may round differently on each rank; a partial sum differs far more.
    return len(own) == len(other) and np.allclose(own, other, rtol=1e-2, equal_nan=True)
