"""Adding ``features=`` to a recording."""

from __future__ import annotations

from collections.abc import Sequence

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.sae_places import find_place
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import short
from lensvllm.plan.features import FeatureSet
from lensvllm.plan.layers import are_numbers
from lensvllm.plan.layout import Layout
from lensvllm.plan.sites import site_named
from lensvllm.recording.options import CaptureOptions
from lensvllm.sae.weights import SAEPlace


def feature_sets(
    facts: ModelFacts, options: CaptureOptions, layout: Layout, layers: Sequence[int]
) -> list[FeatureSet]:
    """An SAE that does not know its place reads the capture's, if that is one site and layer."""
    sites = [name for name in options.sites or () if site_named(name).holds_activations]
    layer = layers[0] if len(layers) == 1 and are_numbers(options.layers) else None
    found = []
    for name, sae in options.features.items():
        place = find_place(facts, sae.completed(sites, layer), sae.weights.encoding, sae.called)
        found.append(sae.feature_set(name, place))
    is_unused = not layout.layers and not layout.moe_layers and options.layers is not None
    if is_unused and options.sites is None and set(layers) != {one.layer for one in found}:
        raise UsageError(
            f"layers={short(options.layers)} would record nothing: with features=, resid_post is "
            f"recorded only if sites= names it, and {found[0].name!r} reads {found[0].place}. Add "
            "sites='resid_post', or move the SAE with lensvllm.SAE(sae, layer=...)."
        )
    return found


def require_in_model(facts: ModelFacts, sets: Sequence[FeatureSet]) -> None:
    """For those that a server is sent."""
    if len({one.name for one in sets}) < len(sets):
        raise UsageError("Each SAE needs a name of its own.")
    for one in sets:
        place = SAEPlace(one.site, one.layer, one.output_site)
        if find_place(facts, place, one.encoding, f"The SAE {one.name!r}") != place:
            raise UsageError(f"The SAE {one.name!r} must name its module and layer exactly.")
