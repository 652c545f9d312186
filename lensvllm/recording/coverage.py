"""Whether a block can stay in compiled code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from lensvllm.engine.client.stage_plans import why_not_compiled
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.protocol import StagePlan
from lensvllm.errors import warn
from lensvllm.interventions.classes import (
    Ablate,
    BiasRouter,
    Intervention,
    MaskExperts,
    Steer,
    SteerFeature,
)
from lensvllm.plan.layers import format_layers

_COMPILED = (Steer, Ablate, MaskExperts, BiasRouter, SteerFeature)
_stays_eager = ContextVar("stays_eager", default=False)


@contextmanager
def eager_blocks(when: bool = True) -> Iterator[None]:
    """For a job that compares its blocks: eager and compiled ones differ by rounding."""
    token = _stays_eager.set(when)
    try:
        yield
    finally:
        _stays_eager.reset(token)


def is_covered(
    facts: ModelFacts, plans: list[StagePlan], interventions: Sequence[Intervention], ranges: bool
) -> bool:
    """Where there are compiled taps that do not cover the block, this warns of the reason."""
    if facts.compiled_places is None or _stays_eager.get():
        return False
    taps = [tap for plan in plans for tap in plan.taps]
    missing = [tap for tap in taps if (tap.site, tap.layer) not in facts.compiled_places]
    if ranges:
        reason = "compiled taps do not see the inputs of linear layers."
    elif others := [one for one in interventions if not isinstance(one, _COMPILED)]:
        names = ", ".join(kind.__name__ for kind in _COMPILED)
        reason = f"compiled taps cannot apply a {type(others[0]).__name__}, only {names}."
    elif any(edit.features for plan in plans for edit in plan.edits):
        reason = "compiled taps cannot steer with an SAE that normalizes each row."
    elif never := next(filter(None, map(why_not_compiled, missing)), None):
        reason = never
    elif missing:
        site = missing[0].site
        layers = [tap.layer for tap in missing if tap.site == site and tap.layer is not None]
        where = f" in layers {format_layers(sorted(layers))}" if layers else ""
        fix = "Call compile_taps again with it, or name it in a server's --tap- flags."
        reason = f"the compiled taps lack {site}{where}. {fix}"
    else:
        return True
    warn(f"This block runs eagerly, because {reason}")
    return False
