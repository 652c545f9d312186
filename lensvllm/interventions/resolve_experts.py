"""Checking the interventions on experts against the model, and turning them into edits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import require_site, resolve_moe_layers
from lensvllm.engine.protocol import Edit
from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError
from lensvllm.interventions.classes import BiasRouter, ForceRouting, MaskExperts, ScaleExperts
from lensvllm.interventions.resolve_activations import Resolved
from lensvllm.interventions.targets import Share, SourceReader, SourceRows, Target
from lensvllm.plan import arguments
from lensvllm.plan.arguments import flag, integers, is_several, items, numbers_below
from lensvllm.plan.routing import UNKNOWN, RoutingRule

_LARGEST = 1e38
"""Scales and biases go to the workers as float32."""


def resolve_mask(facts: ModelFacts, number: int, given: MaskExperts) -> Resolved:
    edits, account = [], {}
    for layer, named in _by_layer(facts, given.experts, "MaskExperts", "router_logits").items():
        rule = facts.rules[layer]
        if experts := sorted(set(_experts(facts, layer, named))):
            _require_enough(rule, layer, experts)
            if rule.bias is not None:
                _require_control(facts, layer, "MaskExperts", needs_rule=True)
            edits.append(Edit(number, "mask", "router_logits", layer, columns=experts))
        account[str(layer)] = experts
    return Resolved(edits, Target.of(given), {"experts": account})


def resolve_scale(facts: ModelFacts, number: int, given: ScaleExperts) -> Resolved:
    factors, account = _per_expert(facts, given, "scale", "expert_weights", neutral=1)
    for layer in factors:
        _require_control(facts, layer, "ScaleExperts", needs_rule=False)
    edits = [Edit(number, "scale", "expert_ids", layer, row) for layer, row in factors.items()]
    return Resolved(edits, Target.of(given), account)


def resolve_bias(facts: ModelFacts, number: int, given: BiasRouter) -> Resolved:
    biases, account = _per_expert(facts, given, "bias", "router_logits", neutral=0)
    edits = [Edit(number, "add", "router_logits", layer, row) for layer, row in biases.items()]
    return Resolved(edits, Target.of(given), account)


def resolve_force(
    facts: ModelFacts, number: int, given: ForceRouting, reader: SourceReader
) -> Resolved:
    has_weights = flag(given.weights, "weights")
    if isinstance(given.source, Mapping):
        forced, target, account = _given_ids(facts, given)
    else:
        source = SourceRows(given, reader)
        held = source.snapshot.layout.moe_layers or None
        layers = resolve_moe_layers(facts, held if given.layers is None else given.layers, "layers")
        sites = ["expert_ids", *(["expert_weights"] if has_weights else [])]
        forced = {layer: [source.values(site, layer) for site in sites] for layer in layers}
        target, account = source.target, source.account | {"weights": has_weights}
    edits = []
    for layer, (ids, *weights) in forced.items():
        require_forceable(facts, layer, ids, has_weights=bool(weights))
        edits.append(Edit(number, "force", "expert_ids", layer, np.hstack([ids, *weights])))
    return Resolved(edits, target, account)


def require_forceable(facts: ModelFacts, layer: int, ids: np.ndarray, has_weights: bool) -> None:
    rule = facts.rules[layer]
    for site in ("expert_weights", *([] if has_weights else ["router_logits"])):
        require_site(facts, site, (layer,), "change")
    _require_control(facts, layer, "ForceRouting", needs_rule=not has_weights)
    _experts(facts, layer, np.unique(ids).astype(int))
    if ids.shape[1] != rule.top_k or (np.diff(np.sort(ids)) == 0).any():
        raise UsageError(
            f"Layer {layer} uses {rule.top_k} different experts for each token, and "
            f"ForceRouting gives {ids[0].astype(int).tolist()} and the like."
        )


def _given_ids(
    facts: ModelFacts, given: ForceRouting
) -> tuple[dict[int, list[np.ndarray]], Target, dict[str, Any]]:
    unused = (given.layers, given.source_requests, given.source_positions)
    if given.weights or any(value is not None for value in unused):
        raise UsageError(
            "ForceRouting with given ids takes only requests= and positions=. The other "
            "arguments are for a source trace."
        )
    forced, counts = {}, set()
    for layer, named in _by_layer(facts, given.source, "ForceRouting", "expert_ids").items():
        named = items(named, f"The list for layer {layer}") if is_several(named) else named
        is_table = is_several(named) and any(map(is_several, named))
        forced[layer] = [_experts(facts, layer, row) for row in (named if is_table else [named])]
        counts.add(len(forced[layer]) if is_table else None)
    if len(counts) > 1 or any(len(set(map(len, rows))) > 1 for rows in forced.values()):
        raise UsageError("ForceRouting needs as many rows of ids in each layer, all of one length.")
    share = Share(0, next(iter(counts), None))
    target = replace(Target.of(given, share.count is not None), share_of=lambda request: share)
    arrays = {layer: [np.array(rows, np.float32)] for layer, rows in forced.items()}
    return arrays, target, {"experts": {str(layer): rows for layer, rows in forced.items()}}


def _by_layer(facts: ModelFacts, given: Any, name: str, site: str) -> dict[int, Any]:
    if not isinstance(given, Mapping):
        raise WrongTypeError(f"{name} takes experts by layer, as in {name}({{12: [3, 7]}}).")
    layers: dict[int, Any] = {}
    for key, named in given.items():
        for layer in resolve_moe_layers(facts, integers(key, "A layer"), "layer"):
            if layer in layers:
                raise UsageError(f"{name} names layer {layer} twice. Name each layer once.")
            require_site(facts, site, (layer,), "change")
            layers[layer] = named
    return layers


def _experts(facts: ModelFacts, layer: int, named: Any) -> list[int]:
    count = facts.rules[layer].experts
    return numbers_below(named, count, f"The list for layer {layer}", "its experts are")


def _per_expert(
    facts: ModelFacts, given: ScaleExperts | BiasRouter, argument: str, site: str, neutral: float
) -> tuple[dict[int, np.ndarray], dict[str, Any]]:
    name, shared, rows, account = type(given).__name__, getattr(given, argument), {}, {}
    for layer, named in _by_layer(facts, given.experts, name, site).items():
        if isinstance(named, Mapping) == (shared is not None):
            raise UsageError(
                f"{name} takes lists of experts and one {argument}, as in {name}({{12: [3]}}, "
                f"2.0), or a {argument} for each, as in {name}({{12: {{3: 2.0}}}})."
            )
        experts = _experts(facts, layer, list(named) if shared is None else named)
        values = named.values() if shared is None else [shared] * len(experts)
        numbers = [arguments.number(value, argument, -_LARGEST, _LARGEST) for value in values]
        rows[layer] = np.full((1, facts.rules[layer].experts), neutral, np.float32)
        rows[layer][0, experts] = numbers
        account[str(layer)] = dict(zip(map(str, experts), numbers, strict=True))
    return rows, {"experts": account}


def _require_control(facts: ModelFacts, layer: int, name: str, needs_rule: bool) -> None:
    rule = facts.rules[layer]
    if rule.recomputed:
        # For MXFP4, Triton's kernel is one of those.
        kernel = "marlin" if "mxfp4" in (facts.settings.model["quantization"] or "") else "triton"
        raise UnsupportedError(
            f"{name} cannot reach layer {layer} of {facts.model}, whose fused kernel routes "
            f"internally. Build the LLM with kernel_config={{'moe_backend': '{kernel}'}}."
        )
    if needs_rule and rule.scoring == UNKNOWN:
        raise UnsupportedError(
            f"{name} must weigh experts by the rule of layer {layer}, and lensvllm does not know "
            f"that of {facts.model}. Use ForceRouting(trace, weights=True), or BiasRouter."
        )


def _require_enough(rule: RoutingRule, layer: int, masked: list[int]) -> None:
    """Whichever groups win, they must hold enough experts that are allowed."""
    groups = rule.groups if rule.top_groups < rule.groups else 1
    left = np.isin(np.arange(rule.experts), masked, invert=True).reshape(groups, -1).sum(1)
    # A group with too few experts to be rated comes last.
    rated = left >= (1 if rule.bias is None else 2)
    worst = [*sorted(left[rated]), *sorted(left[~rated], reverse=True)][: rule.top_groups]
    if sum(worst) < rule.top_k:
        raise UsageError(
            f"MaskExperts leaves layer {layer} as few as {sum(worst)} experts to choose from, and "
            f"it uses {rule.top_k} for each token. Mask fewer, or use ScaleExperts with 0."
        )
