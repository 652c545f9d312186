"""Which interventions undo the attention sink, because by default they change position 0 too."""

from __future__ import annotations

import numpy as np

from lensvllm.analysis.first_tokens import Ratios, warn_of_first_tokens
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.protocol import Edit
from lensvllm.interventions.classes import Intervention
from lensvllm.interventions.resolve_activations import Resolved


def check_attention_sink(facts: ModelFacts, given: Intervention, resolved: Resolved) -> bool:
    """Returns whether it warned. What names its positions, or copies a trace, is left alone."""
    if given.positions is not None or "source" in resolved.account:
        return False
    return warn_of_first_tokens(
        f"what this {type(given).__name__} does, since it changes position 0 too",
        {n: ratio for edit in resolved.edits for n, ratio in _undone(facts, edit).items()},
        "Spare them with positions=slice(1, None), or include them with positions='all'.",
    )


def _undone(facts: ModelFacts, edit: Edit) -> Ratios:
    if edit.layer is None:
        return {}
    values, experts = np.asarray(edit.values), facts.first_token_experts(edit.layer)
    match edit.kind, edit.site:
        case "add_normed", _:
            return facts.first_token_ratios(edit.site, [edit.layer]) if values.any() else {}
        case "clamp" | "decode", _:
            return facts.first_token_ratios(edit.site, [edit.layer])
        case "set", "mlp_out" | "mlp_hidden" | "router_logits":
            undoes = edit.columns is None
        case "mask", _:
            undoes = not set(experts).isdisjoint(edit.columns or ())
        case "scale", _:
            undoes = bool((values[0, experts] != 1).any())
        case "add", "router_logits":
            undoes = bool((values[0, experts] < values.max()).any())
        case "force", _:
            undoes = not set(experts) <= set(values[0].tolist())
        case _:
            undoes = False
    return facts.first_token_ratios("mlp_out", [edit.layer]) if undoes else {}
