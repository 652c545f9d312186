"""Dividing what is to be recorded and changed between the pipeline stages."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lensvllm.engine.discovery.facts import ModelFacts
from lensvllm.engine.protocol import StagePlan, Tap
from lensvllm.errors import UnsupportedError
from lensvllm.plan.edits import Edit
from lensvllm.plan.recording import FINAL, Recording
from lensvllm.plan.sites import READ_OUT, SITES, Site
from lensvllm.spool.fields import INDEX, SPAN, Field

Place = tuple[str, int | None]
"""A site, and its layer if it has layers."""

_PAIR = ("expert_ids", "expert_weights")


def stage_plans(
    facts: ModelFacts, recording: Recording | None, edits: Sequence[Edit] = ()
) -> list[StagePlan]:
    is_read_out = recording and (recording.has_lens or recording.has_prediction)
    if is_read_out and any(edit.site == facts.final_norm for edit in edits):
        raise UnsupportedError(
            f"The lens, logprobs and logits are read out of resid_post, so they would miss a "
            f"change to {facts.final_norm}. Change resid_post of the last layer, or ask vLLM for "
            "logprobs in SamplingParams."
        )
    return [_plan(facts, stage, recording, edits) for stage in range(len(facts.stages))]


def _plan(
    facts: ModelFacts, stage: int, recording: Recording | None, edits: Sequence[Edit]
) -> StagePlan:
    slots: dict[Place, list[tuple[str, int]]] = defaultdict(list)
    fields, directions = [], {}
    for variable, source, layers in _spooled(facts, recording) if recording else ():
        assert recording is not None
        held = [i for i, layer in enumerate(layers) if facts.stage_of(source, layer) == stage]
        for slot, place in enumerate(held):
            slots[source, layers[place]].append((variable.name, slot))
        if not held:
            continue
        width = math.prod(recording.layout.sizes[dim] for dim in variable.vector_dims)
        dtype = _carrier(facts, variable, source, [layers[place] for place in held])
        fields.append(Field(variable.name, len(held), width, dtype))
        if "direction" in variable.dims and recording.directions is not None:
            shape = len(layers), *recording.directions.shape[1:]
            directions[variable.name] = np.broadcast_to(recording.directions, shape)[held]
    own_edits = [edit for edit in edits if facts.stage_of(edit.site, edit.layer) == stage]
    for edit in own_edits:
        # Forced experts are weighed by their logits, and a changed choice is made at the ids' tap.
        routing = ("router_logits", *_PAIR) if edit.site in ("router_logits", *_PAIR) else ()
        for site in routing or (edit.site,):
            if site != "router_logits" or not facts.problem(site, (edit.layer,)):
                slots[site, edit.layer] += []
    taps = [Tap(*place, facts.point(*place), filled) for place, filled in slots.items()]
    pooled = bool(recording and recording.layout.pooled)
    # The first stage always records, for it alone is sure to know the token ids.
    if fields or (recording and stage == 0):
        fields = [INDEX, *([SPAN] if pooled else []), *fields]
    ranks = [worker["rank"] for worker in facts.stages[stage]]
    return StagePlan(ranks, taps, tuple(fields), own_edits, directions, pooled)


def _spooled(
    facts: ModelFacts, recording: Recording
) -> list[tuple[Site, str, Sequence[int | None]]]:
    """Each field's variable, the site that fills it, and its layers."""
    layout = recording.layout
    sources = {name: site for name, site in recording.sources.items() if site not in READ_OUT}
    if any("slot" in layout.site(name).dims for name in sources):
        # Slots are ordered by weight, so nothing by slot can be stored without ids and weights.
        sources |= {site: site for site in _PAIR}
    if recording.has_lens:
        sources["resid_post"] = "resid_post"
    by_dim = {"layer": layout.layers, "moe_layer": layout.moe_layers, None: (None,)}
    spooled: list[tuple[Site, str, Sequence[int | None]]] = [
        (layout.site(name), site, by_dim[layout.site(name).layer_dim])
        for name, site in sources.items()
    ]
    if recording.has_prediction:
        spooled.append((FINAL, "resid_post", (facts.layer_count - 1,)))
    return spooled


def _carrier(facts: ModelFacts, variable: Site, source: str, layers: list[int | None]) -> str:
    """The model's own type where that holds the values exactly."""
    if variable.dtype.startswith("int"):
        return "int32"
    points = [facts.point(source, layer) for layer in layers]
    is_as_computed = (variable.name in SITES or variable is FINAL) and all(
        point is not None and point.scale == 1 for point in points
    )
    return facts.stream_dtype if is_as_computed else "float32"
