"""Dividing what is to be recorded and changed between the pipeline stages."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.sae_places import output_place
from lensvllm.engine.protocol import Edit, StagePlan, TappedSite
from lensvllm.errors import UnsupportedError
from lensvllm.plan.recording import FINAL, Recording
from lensvllm.plan.sites import ROUTER, SITES, Origin, Place, Site, site_named
from lensvllm.spool.fields import INDEX, SPAN, Field


def stage_plans(
    facts: ModelFacts, recording: Recording | None, edits: Sequence[Edit] = ()
) -> list[StagePlan]:
    missed = [edit.site for edit in edits if f"{facts.final_norm}.".startswith(f"{edit.site}.")]
    if missed and recording and recording.is_read_out:
        raise UnsupportedError(
            f"The lens, logprobs and logits are read out of resid_post, so they would miss a "
            f"change to {missed[0]}. Change resid_post of the last layer, or ask vLLM for "
            "logprobs in SamplingParams."
        )
    return [_plan(facts, stage, recording, edits) for stage in range(len(facts.stages))]


def tap_plans(facts: ModelFacts, recording: Recording) -> list[StagePlan]:
    """The taps to compile, so that blocks can record these sites and change them."""
    plans = []
    for plan in stage_plans(facts, recording):
        places: dict[Place, None] = {}
        for tap in plan.taps:
            if problem := why_not_compiled(tap):
                possible = ", ".join(name for name, site in SITES.items() if site.can_be_compiled)
                raise UnsupportedError(
                    f"{problem} Choose from {possible}, without that one. A block that needs it "
                    "runs eagerly."
                )
            places |= dict.fromkeys(_needed_to_change(facts, tap.site, tap.layer))
        taps = [TappedSite(*place, facts.point(*place)) for place in places]
        plans.append(StagePlan(plan.ranks, taps))
    return plans


def why_not_compiled(tap: TappedSite) -> str | None:
    """Why it cannot be a compiled tap, as a sentence."""
    if not site_named(tap.site).can_be_compiled:
        return f"{tap.site} cannot have a compiled tap."
    if tap.point and (tap.point.earlier or tap.point.is_shared):
        terms = "several modules' outputs" if tap.point.earlier else "tensor-parallel ranks' parts"
        return f"{tap} cannot have a compiled tap: in this engine it is a sum of {terms}."
    return None


def _needed_to_change(facts: ModelFacts, site: str, layer: int | None) -> list[Place]:
    # Forced experts are weighed by their logits, and a changed choice is made at the ids' tap.
    names = ROUTER if site in ROUTER else (site,)
    return [(n, layer) for n in names if n != "router_logits" or not facts.problem(n, (layer,))]


def _plan(
    facts: ModelFacts, stage: int, recording: Recording | None, edits: Sequence[Edit]
) -> StagePlan:
    slots: dict[Place, list[tuple[str, int]]] = defaultdict(list)
    fields, directions = [], {}
    for site, layers in _spooled(facts, recording) if recording else ():
        assert recording is not None
        held = [i for i, layer in enumerate(layers) if facts.stage_of(site.source, layer) == stage]
        for slot, place in enumerate(held):
            slots[site.source, layers[place]].append((site.name, slot))
        if not held:
            continue
        width = math.prod(recording.layout.sizes[dim] for dim in site.vector_dims)
        dtype = _carrier(facts, site, [layers[place] for place in held])
        fields.append(Field(site.name, len(held), width, dtype))
        if site.is_projected:
            assert recording.directions is not None
            every = recording.layout.plain_layers_of(site)
            by_layer = np.broadcast_to(
                recording.directions, (len(every), *recording.directions.shape[1:])
            )
            directions[site.name] = by_layer[[every.index(layers[place]) for place in held]]
    sets = recording.layout.features if recording else ()
    features = [one for one in sets if facts.stage_of(one.site, one.layer) == stage]
    for one in features:
        slots[one.site, one.layer].append((one.arrays.values, 0))
        if one.output_site:
            slots[output_place(one.output_site, one.layer)].append((one.arrays.error, 0))
        fields += [Field(s.name, 1, one.slots if s.dims else 1, s.dtype) for s in one.sites]
    own_edits = [edit for edit in edits if facts.stage_of(edit.site, edit.layer) == stage]
    for edit in own_edits:
        for needed in _needed_to_change(facts, edit.site, edit.layer):
            slots[needed] += []
    taps = [TappedSite(*place, facts.point(*place), filled) for place, filled in slots.items()]
    pooled = bool(recording and recording.layout.pooled)
    # The first stage always records, for it alone is sure to know the token ids.
    if fields or (recording and stage == 0):
        fields = [INDEX, *([SPAN] if pooled else []), *fields]
    ranks = [worker["rank"] for worker in facts.stages[stage]]
    return StagePlan(ranks, taps, tuple(fields), own_edits, directions, pooled, features)


def _spooled(facts: ModelFacts, recording: Recording) -> list[tuple[Site, Sequence[int | None]]]:
    """The site of each field, and its layers."""
    layout = recording.layout.without_features()
    sites = [site for site in layout.each_site() if not site.is_read_out]
    # A top k is sorted by its values, so no part of it can be stored without them and the ids.
    sites += [SITES[name] for site in sites if site.top_k for name in astuple(site.top_k)]
    if recording.has_lens:
        sites.append(SITES["resid_post"])
    spooled: list[tuple[Site, Sequence[int | None]]]
    spooled = [(site, layout.layers_of(site)) for site in dict.fromkeys(sites)]
    if recording.has_prediction:
        spooled.append((FINAL, (facts.layer_count - 1,)))
    return spooled


def _carrier(facts: ModelFacts, site: Site, layers: list[int | None]) -> str:
    """The model's own type where that holds the values exactly."""
    if site.dtype.startswith("int"):
        return "int32"
    if site.origin is Origin.MODULE or site.is_projected or site.is_pooled:
        return "float32"
    points = [facts.point(site.source, layer) for layer in layers]
    is_as_computed = all(point and point.scale == 1 and not point.earlier for point in points)
    return facts.stream_dtype if is_as_computed else "float32"
