"""The masks of a knock-out: each domain's own, and random ones to hold them against."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import list_moe_layers
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.interventions.classes import MaskExperts
from lensvllm.interventions.resolve_experts import resolve_mask
from lensvllm.plan.arguments import short, valid_text
from lensvllm.trace import Trace

Mask = dict[int, list[int]]

_MOST_DRAWS = 1000


def found_masks(
    facts: ModelFacts, trace: Trace, by: str, per_layer: int, domains: list[str]
) -> dict[str, Mask]:
    """For each of the domains that the trace has: in each layer, the experts of most contrast."""
    # Only the contrast is used, and not its interval.
    contrast = trace.experts.specialization(by, resamples=20)["contrast"]
    layers, count = contrast.moe_layer.values.tolist(), contrast.sizes["expert"]
    if any(n not in facts.rules or facts.rules[n].experts != count for n in layers):
        raise UsageError(
            f"The trace is of {trace.dataset.attrs['model']}, with {count} experts in layers "
            f"{layers}, which this model does not have: {list_moe_layers(facts)} "
            "Capture this model."
        )
    known = list(map(str, contrast[contrast.dims[0]].values.tolist()))
    if len(known) < 2:
        raise UsageError(
            f"The trace has one value of {by}, {known[0]!r}, and a domain's experts are found by "
            "contrast with other domains. Capture and label at least two."
        )
    if not set(known) & set(domains):
        raise UsageError(
            f"held_out has the domains {domains!r:.200}, and the trace's {by} is one of "
            f"{known!r:.200}. Use the same names in both."
        )
    best = np.argsort(-contrast.values, -1, kind="stable")[..., :per_layer]
    return {
        name: _checked(facts, dict(zip(layers, best[known.index(name)].tolist(), strict=True)))
        for name in domains
        if name in known
    }


def given_masks(facts: ModelFacts, given: Any) -> dict[str, Mask]:
    if not (isinstance(given, Mapping) and given) or not all(
        isinstance(mask, Mapping) for mask in given.values()
    ):
        raise WrongTypeError(
            "experts must be a labelled trace, or each domain's experts by layer, as in "
            f"{{'code': {{12: [3, 7]}}}}; got {short(given)}."
        )
    masks = {name: _checked(facts, mask) for name, mask in by_name(given, "experts").items()}
    if empty := [name for name, mask in masks.items() if not mask]:
        raise UsageError(f"The mask for {empty[0]!r} names no expert. Name some, or leave it out.")
    return masks


def by_name(given: Mapping[Any, Any], argument: str) -> dict[str, Any]:
    """With each domain's name as text."""
    named = {valid_text(str(name), f"A name in {argument}"): one for name, one in given.items()}
    if len(named) < len(given):
        raise UsageError(f"Two names in {argument} are the same as text. Rename one.")
    return named


def random_masks(facts: ModelFacts, like: Mask, count: int, seed: int) -> list[Mask]:
    """As many experts in each layer as ``like`` has. Masks of one shape get the same draws."""
    random = np.random.default_rng(seed)
    return [
        {layer: _draw(facts, layer, len(experts), random) for layer, experts in like.items()}
        for _ in range(count)
    ]


def _draw(facts: ModelFacts, layer: int, size: int, random: np.random.Generator) -> list[int]:
    for _ in range(_MOST_DRAWS):
        experts = random.choice(facts.rules[layer].experts, size, replace=False).tolist()
        try:
            return _checked(facts, {layer: experts})[layer]
        except UsageError:
            # A router that picks groups first can be left short by one mask and not by another.
            continue
    raise UsageError(
        f"Hardly any random mask of {size} experts leaves layer {layer} enough to choose from. "
        "Mask fewer."
    )


def _checked(facts: ModelFacts, mask: Mapping[int, Any]) -> Mask:
    """With real layer numbers, and all in ascending order."""
    edits = resolve_mask(facts, 0, MaskExperts(mask)).edits
    return dict(sorted((edit.layer or 0, list(edit.columns or ())) for edit in edits))
