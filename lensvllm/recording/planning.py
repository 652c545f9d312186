"""From ``capture``'s arguments and a model's facts to a layout, or to a clear refusal."""

from __future__ import annotations

from lensvllm.engine.facts import ModelFacts
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.layers import Layers, format_layers, resolve_layers
from lensvllm.plan.layout import Layout
from lensvllm.plan.sites import ROUTER, SITES


def plan_layout(
    facts: ModelFacts,
    sites: tuple[str, ...] | None,
    layers: Layers = None,
    moe_layers: Layers | str = None,
    tokens: str = "all",
) -> Layout:
    numbers = resolve_layers(layers, facts.layer_count, facts.model, "layers")
    routed = _moe_layers(facts, moe_layers, numbers)
    if sites is None:
        # Layers chosen from a model's dense ones leave no router to record by default.
        with_router = facts.is_moe and bool(routed or not facts.rules)
        sites = ("resid_post", *(ROUTER if with_router else ()))
    has_routing = any(SITES[site].is_routing for site in sites)
    for site in sites:
        _require_site(facts, site, routed if SITES[site].is_routing else numbers)
    if not has_routing and moe_layers is not None:
        raise UsageError(
            f"moe_layers={moe_layers!r} is given, but no routing site is. Add 'router' to sites, "
            "or leave moe_layers out."
        )
    if not any("layer" in SITES[site].dims for site in sites):
        numbers = ()
    if not has_routing:
        return Layout(sites, facts.hidden, numbers, tokens=tokens)
    if not routed:
        raise UsageError(
            f"layers={layers!r} has no MoE layer to record routing from: {_moe_truth(facts)} "
            "Choose some of those, or pass moe_layers='all'."
        )
    shapes = {(facts.rules[layer].experts, facts.rules[layer].top_k) for layer in routed}
    if len(shapes) > 1:
        raise UnsupportedError(
            f"The MoE layers of {facts.model} differ in (experts, top k): {sorted(shapes)}. "
            "Choose layers of one kind with moe_layers=, and capture each kind on its own."
        )
    return Layout(sites, facts.hidden, numbers, routed, *shapes.pop(), tokens=tokens)


def _moe_layers(facts: ModelFacts, asked: Layers | str, layers: tuple[int, ...]) -> tuple[int, ...]:
    if asked is None:
        return tuple(layer for layer in layers if layer in facts.rules)
    if not facts.rules:
        _require_site(facts, "expert_ids", ())
    numbers = resolve_layers(asked, facts.layer_count, facts.model, "moe_layers")
    routed = tuple(layer for layer in numbers if layer in facts.rules)
    if not routed or (routed != numbers and not isinstance(asked, str | slice)):
        raise UsageError(f"moe_layers={asked!r} names a dense layer: {_moe_truth(facts)}")
    return routed


def _moe_truth(facts: ModelFacts) -> str:
    return f"the MoE layers of {facts.model} are {format_layers(sorted(facts.rules))}."


def _require_site(facts: ModelFacts, site: str, layers: tuple[int, ...]) -> None:
    if problem := facts.problem(site, layers):
        possible = [name for name in SITES if not facts.problem(name)]
        advice = f"Choose sites from {', '.join(possible)}. " if possible else ""
        raise UnsupportedError(
            f"Cannot record {site} of {facts.model}: {problem}. "
            f"{advice}lensvllm.describe(llm) lists what this model has."
        )
