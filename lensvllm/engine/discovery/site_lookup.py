"""Finding the sites and layers that a user names in a model, or refusing with the cause."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UnsupportedError, UsageError, did_you_mean
from lensvllm.plan.arguments import short
from lensvllm.plan.layers import Layers, are_numbers, format_layers, layers_needed, resolve_layers
from lensvllm.plan.sites import ROUTER, Origin, site_named


def require_site(
    facts: ModelFacts, site: str, layers: Sequence[int | None], verb: str = "record"
) -> None:
    if problem := facts.problem(site, layers):
        possible = [name for name in ("embed", "resid_post", *ROUTER) if not facts.problem(name)]
        advice = f"Choose other sites, as from {', '.join(possible)}. " if possible else ""
        if site_named(site).layer_dim and (others := facts.layers_with(site)):
            advice = f"Choose from the layers that have it: {format_layers(others)}. "
        raise UnsupportedError(
            f"Cannot {verb} {site} of {facts.model}: {problem}. "
            f"{advice}lensvllm.describe(llm) lists what this model has."
        )


def matching_sites(facts: ModelFacts, pattern: str) -> list[str]:
    """A site, or modules by layer. A glob matches whole names, and its ``*`` matches dots too."""
    is_module = site_named(pattern).origin is Origin.MODULE
    if not is_module or pattern in facts.modules or pattern in facts.inputs:
        return [pattern]
    if not (names := [name for name in facts.modules if fnmatchcase(name, pattern)]):
        raise UsageError(
            f"No module of {facts.model} that returns a row for each token matches "
            f"{short(pattern)}.{did_you_mean(pattern, facts.modules)} "
            "lensvllm.describe(llm).modules lists them."
        )
    return names


def layers_by_site(
    facts: ModelFacts, sites: Sequence[str], layers: Sequence[int], asked: Layers, verb: str
) -> dict[str, tuple[int, ...]]:
    """For each site, those of the ``layers`` that have it. Each site needs one at least."""
    found = {site: facts.having(site, layers) for site in sites}
    for site, needed in layers_needed(found, layers, asked).items():
        require_site(facts, site, needed, verb)
    return found


def list_moe_layers(facts: ModelFacts) -> str:
    return f"the MoE layers of {facts.model} are {format_layers(sorted(facts.rules))}."


def resolve_moe_layers(facts: ModelFacts, asked: Layers | str, argument: str) -> tuple[int, ...]:
    if not facts.rules:
        require_site(facts, "expert_ids", ())
    numbers = resolve_layers(asked, facts.layer_count, facts.model, argument)
    routed = tuple(layer for layer in numbers if layer in facts.rules)
    if not routed or (routed != numbers and are_numbers(asked)):
        raise UsageError(f"{argument}={short(asked)} names a dense layer: {list_moe_layers(facts)}")
    return routed
