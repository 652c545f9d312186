"""Finding the place of an SAE in a model, or refusing with the cause."""

from __future__ import annotations

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import matching_sites, require_site
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import short
from lensvllm.plan.features import Encoding
from lensvllm.plan.layers import resolve_layers
from lensvllm.plan.sites import Place, site_named
from lensvllm.sae.weights import SAEPlace, require_width


def find_place(facts: ModelFacts, place: SAEPlace, encoding: Encoding, called: str) -> SAEPlace:
    """With a module's whole name for a glob, and the layer counted from 0."""
    site, layer = _found(facts, str(place.site), place.layer, called)
    require_width(encoding, facts.width(site, layer), f"{site} of {facts.model}", called)
    if place.output_site is None:
        return SAEPlace(site, layer)
    written = _found(facts, *output_place(place.output_site, layer), called)
    if facts.stage_of(*written) != facts.stage_of(site, layer) or written[1] not in (None, layer):
        raise UsageError(f"{called} must predict a site of the layer that it reads.")
    width = facts.width(*written)
    require_width(encoding, width, f"{written[0]} of {facts.model}", called, is_output=True)
    return SAEPlace(site, layer, written[0])


def output_place(site: str, layer: int | None) -> Place:
    return site, layer if site_named(site).layer_dim else None


def _found(facts: ModelFacts, site: str, layer: int | None, called: str) -> Place:
    named = site_named(site)
    if not named.holds_activations or (named.layer_dim is None) != (layer is None):
        raise UsageError(f"{called} needs an activation site, with its layer if it has layers.")
    if layer is not None:
        (layer,) = resolve_layers(layer, facts.layer_count, facts.model, f"{called}'s layer")
    elif len(names := matching_sites(facts, site)) > 1:
        raise UsageError(
            f"{called} has the site {site!r}, which names {short(names)}. Give one of these, as "
            "in lensvllm.SAE(sae, site=...)."
        )
    else:
        site = names[0]
    require_site(facts, site, (layer,), "encode")
    return site, layer
