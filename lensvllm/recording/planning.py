"""From ``capture``'s arguments and a model's facts to a recording, or to a clear refusal."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import (
    layers_by_site,
    list_moe_layers,
    matching_sites,
    require_site,
    resolve_moe_layers,
)
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.arguments import integer, integers, numbers_below, short
from lensvllm.plan.layers import Layers, resolve_layers
from lensvllm.plan.layout import Layout
from lensvllm.plan.linear_models import LinearScores
from lensvllm.plan.recording import Recording
from lensvllm.plan.sites import (
    ROUTER,
    SITES,
    Origin,
    Site,
    module_site,
    site_named,
    with_logit_sites,
)
from lensvllm.plan.vectors import as_array, directions_by_layer
from lensvllm.recording.feature_planning import feature_sets
from lensvllm.recording.options import CANDIDATES, CaptureOptions

MOST_CANDIDATES = 1024
MOST_MODULES = 512


def plan_recording(
    facts: ModelFacts, options: CaptureOptions, adds_deepstack: bool = True
) -> Recording:
    numbers = resolve_layers(options.layers, facts.layer_count, facts.model, "layers")
    routed = _moe_layers(facts, options.moe_layers, numbers)
    has_deepstack = adds_deepstack and not set(numbers).isdisjoint(facts.deepstack_layers)
    sites = _sites(facts, options, routed, has_deepstack)
    dims = {site: site_named(site).layer_dim for site in sites}
    layered = [site for site in sites if dims[site] == "layer"]
    by_site = layers_by_site(facts, layered, numbers, options.layers, "record")
    for site in (site for site in sites if site not in layered):
        require_site(facts, site, routed if dims[site] else (None,))
    if "moe_layer" not in dims.values() and options.moe_layers is not None:
        raise UsageError(
            f"moe_layers={short(options.moe_layers)} is given, but no routing site is. Add "
            "'router' to sites, or leave moe_layers out."
        )
    layout = Layout(sites, facts.hidden, tokens=options.tokens).in_layers(by_site)
    if "moe_layer" in dims.values():
        layout = _with_routing(facts, layout, routed, options.layers)
    layout = _with_tokens(facts, _with_widths(facts, layout), options)
    attention = {n: facts.attention(n) for n in by_site.get("q", by_site.get("k", ()))}
    recording = _reduced(Recording(layout, attention=attention), options.pool, options.project)
    if not options.features:
        return recording
    layout = recording.layout.with_features(feature_sets(facts, options, layout, numbers))
    return replace(recording, layout=layout, saes=options.features)


def _sites(
    facts: ModelFacts, options: CaptureOptions, routed: tuple[int, ...], has_deepstack: bool
) -> tuple[str, ...]:
    if options.sites is not None:
        asked = list(options.sites)
    else:
        is_reduced = options.pool is not None or options.project is not None
        # Layers chosen from a model's dense ones leave no router to record by default.
        with_router = facts.is_moe and bool(routed or not facts.rules) and not is_reduced
        with_stream = is_reduced or options.features is None
        asked = ["resid_post"] * with_stream + [*ROUTER] * with_router
    asked = with_logit_sites(asked, options.logit_tokens)
    # Without it, the additions would not add up to the stream.
    if has_deepstack and {"attn_out", "mlp_out"} <= set(asked):
        asked.append("deepstack")
    patterns = (name for name in asked if site_named(name).origin is Origin.MODULE)
    modules = [name for pattern in patterns for name in matching_sites(facts, pattern)]
    if len(modules) > MOST_MODULES:
        raise UsageError(
            f"sites names {len(modules):,} modules, and the limit is {MOST_MODULES}. Narrow it."
        )
    return (*(site for site in SITES if site in asked), *dict.fromkeys(modules))


def _with_routing(
    facts: ModelFacts, layout: Layout, routed: tuple[int, ...], asked: Layers
) -> Layout:
    if not routed:
        raise UsageError(
            f"layers={short(asked)} has no MoE layer to record routing from: "
            f"{list_moe_layers(facts)} Choose some of those, or pass moe_layers='all'."
        )
    shapes = {(facts.rules[layer].experts, facts.rules[layer].top_k) for layer in routed}
    if len(shapes) > 1:
        raise UnsupportedError(
            f"The MoE layers of {facts.model} differ in (experts, top k): {sorted(shapes)}. "
            "Choose layers of one kind with moe_layers=, and capture each kind on its own."
        )
    experts, top_k = shapes.pop()
    return replace(layout, moe_layers=routed, experts=experts, top_k=top_k)


def _with_widths(facts: ModelFacts, layout: Layout) -> Layout:
    widths: dict[str, int] = {}
    custom = []
    for name in layout.sites:
        if site_named(name).origin is Origin.MODULE:
            width = facts.width(name, None)
            custom.append(site := module_site(name, width, facts.hidden))
            widths |= {dim: width for dim in site.dims if dim != "hidden"}
        elif not {"head_dim", "neuron"}.isdisjoint(dims := SITES[name].vector_dims):
            layers = layout.layers_of(layout.site(name))
            if len(shapes := {facts.shape(name, layer) for layer in layers}) > 1:
                raise UnsupportedError(
                    f"The layers of {facts.model} differ in the shape of {name}: "
                    f"{sorted(shapes)}. Choose layers of one kind with layers=."
                )
            widths |= dict(zip(dims, shapes.pop(), strict=True))
    return replace(layout, widths=widths, custom=tuple(custom))


def _with_tokens(facts: ModelFacts, layout: Layout, options: CaptureOptions) -> Layout:
    dims = {dim for site in layout.each_site() if site.is_read_out for dim in site.dims}
    count = check_candidates(facts, options.candidates)
    if "candidate" in dims:
        layout = replace(layout, widths=layout.widths | {"candidate": count})
    elif count != CANDIDATES:
        raise UsageError(
            f"candidates={count} is given, but no site that has candidates is. Add 'lens' or "
            "'logprobs' to sites, or leave candidates out."
        )
    if "logit_token" not in dims:
        return layout
    if options.logit_tokens is None:
        raise UsageError("Logits are recorded for named tokens. Name them with logit_tokens=.")
    owner = f"the token ids of {facts.model} are"
    asked = integers(options.logit_tokens, "logit_tokens")
    ids = numbers_below(asked, facts.vocabulary_size, "logit_tokens", owner)
    return replace(layout, coordinates=layout.coordinates | {"logit_token": [*dict.fromkeys(ids)]})


def check_candidates(facts: ModelFacts, candidates: Any) -> int:
    return integer(candidates, "candidates", 1, min(MOST_CANDIDATES, facts.vocabulary_size))


def _moe_layers(facts: ModelFacts, asked: Layers | str, layers: tuple[int, ...]) -> tuple[int, ...]:
    if asked is None:
        return tuple(layer for layer in layers if layer in facts.rules)
    return resolve_moe_layers(facts, asked, "moe_layers")


def _reduced(recording: Recording, pool: str | None, project: Any) -> Recording:
    """``pool=`` and ``project=``: recording a summary of each site in the place of its rows."""
    if project is not None:
        recording = _projected(recording, project)
    if pool is None:
        return recording
    layout = recording.layout
    if others := [site.name for site in layout.each_site() if site.is_read_out or site.top_k]:
        raise UsageError(
            f"pool='mean' keeps one row a request, and {others[0]} cannot be averaged in the "
            "worker. Leave it out of sites, or record it in another capture."
        )
    means = {site.name: site.pooled() for site in layout.each_site()}
    return _renamed(recording, replace(layout, pooled=True), means)


def _projected(recording: Recording, project: Any) -> Recording:
    layout = recording.layout
    sites = [site for site in layout.each_site() if site.holds_activations]
    kinds = {(site.plain_layer_dim, site.vector_dims) for site in sites}
    if len(kinds) != 1:
        raise UsageError(
            "project= needs activation sites of one shape, and sites has "
            f"{', '.join(site.name for site in sites) or 'none'}. Capture each shape on its own."
        )
    layers, vector_dims = layout.plain_layers_of(sites[0]), sites[0].vector_dims
    shape = tuple(layout.sizes[name] for name in vector_dims)
    if is_model := isinstance(project, LinearScores):
        each = [project.in_layers(layers, math.prod(shape), site.name) for site in sites]
        names, directions = project.names, as_array(each[0], "project")
    else:
        names, directions = directions_by_layer(project, layers, shape, "project", sites[0].name)
    projections = {site.name: site.projected(is_model) for site in sites}
    layout = replace(layout, coordinates=layout.coordinates | {"direction": names})
    shared = directions[:1] if (directions == directions[0]).all() else directions
    return _renamed(replace(recording, directions=shared), layout, projections)


def _renamed(recording: Recording, layout: Layout, new: dict[str, Site]) -> Recording:
    names = tuple(new[old].name if old in new else old for old in layout.sites)
    custom = (*(site for site in layout.custom if site.name not in new), *new.values())
    return replace(recording, layout=replace(layout, sites=names, custom=custom), attention={})
