"""Patches that a model undoes in part, by adding image features to the stream in later layers."""

from __future__ import annotations

from collections.abc import Sequence

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.protocol import Edit
from lensvllm.interventions.classes import Intervention
from lensvllm.plan.layers import format_layers

_STREAMS = ("embed", "resid_mid", "resid_post")


def unpatched_additions(
    facts: ModelFacts, given: Sequence[Intervention], edits: list[Edit]
) -> dict[int, str]:
    """For each intervention that replaces the stream before such a layer, what to warn of."""
    replacing = [edit for edit in edits if edit.kind == "set"]
    last = {e.intervention: -1 for e in replacing if e.site in _STREAMS}
    if not last or not facts.deepstack_layers:
        return {}
    for edit in (edit for edit in replacing if edit.site in _STREAMS and edit.layer is not None):
        last[edit.intervention] = max(last[edit.intervention], edit.layer or 0)
    replaced = {edit.layer for edit in replacing if edit.site == "deepstack"}
    left = [layer for layer in facts.deepstack_layers if layer not in replaced]
    return {
        number: (
            f"{type(given[number]).__name__}, replaces the stream, but {facts.model} adds the "
            f"request's own image features to it again, before layers {format_layers(later)}. To "
            "replace those too, do the same at the site 'deepstack'."
        )
        for number, layer in last.items()
        if (later := [n for n in left if n > layer])
    }
