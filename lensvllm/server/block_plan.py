"""From what a notebook asks for to a block that the server can safely run."""

from __future__ import annotations

import hashlib
import hmac
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lensvllm.engine.client.stage_plans import stage_plans
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.protocol import Edit, StagePlan
from lensvllm.engine.server_messages import BlockSpec, TargetSpec
from lensvllm.errors import TooLargeError, UnsupportedError
from lensvllm.interventions.served import edits_from, factors_taken, target_from
from lensvllm.interventions.targets import Target
from lensvllm.plan.layout import Layout
from lensvllm.plan.tokens import candidate_positions
from lensvllm.recording.request_options import Offer
from lensvllm.recording.served import recording_from
from lensvllm.server.settings import Settings
from lensvllm.units import format_bytes

_COMPILED_KINDS = ("add", "add_normed", "set", "project_out", "mask")


@dataclass(frozen=True)
class BlockPlan:
    """What every API server must know of an open block. The engine cores keep it for them."""

    mark: str
    model_id: str
    secret_digest: bytes
    targets: list[tuple[int, str | None, TargetSpec]]
    """Of each intervention that changes anything: its number, its name, and its rows."""
    names: dict[str, bool]
    layout: dict[str, Any] | None
    prompt_row_bytes: int
    """What a prompt's token adds to the spools."""

    @cached_property
    def offer(self) -> Offer:
        return Offer(self.names, None if self.layout is None else Layout.from_dict(self.layout))

    @cached_property
    def rows(self) -> list[tuple[int, str | None, Target]]:
        return [(number, name, target_from(spec)) for number, name, spec in self.targets]

    def has_secret(self, secret: str) -> bool:
        return hmac.compare_digest(self.secret_digest, _digest(secret))


def plan_block(
    facts: ModelFacts, spec: BlockSpec, mark: str, secret: str, settings: Settings
) -> tuple[BlockPlan, list[StagePlan], dict[str, Any]]:
    """The plan, that of each pipeline stage, and the arguments of the workers' ``start``."""
    recording = recording_from(facts, spec.recording) if spec.recording else None
    edits = edits_from(facts, spec.interventions)
    stages = stage_plans(facts, recording, edits)
    size = max(sum(e.nbytes for e in one.encodings(one.ranks[0]).values()) for one in stages)
    if size > settings.max_sae_mb * 1e6:
        raise TooLargeError(
            f"The SAEs take {format_bytes(size)} in float32, and this server gives a block "
            f"{format_bytes(int(settings.max_sae_mb * 1e6))}. Start it with a higher --max-sae-mb, "
            "or capture the site and use trace.encode."
        )
    compiled = spec.compiled and _is_covered(facts, stages, edits)
    if not compiled and settings.no_eager_blocks:
        raise UnsupportedError(
            "This block would run eagerly and slow every user, which this server refuses "
            "(--no-eager-blocks). Keep to the compiled taps that describe(url) lists, and to "
            "Steer, SteerFeature, Ablate, MaskExperts and BiasRouter."
        )
    layout = recording.layout if recording else None
    has_prompts = layout and not layout.pooled and 1 in candidate_positions(layout.tokens, 3)
    row_bytes = sum(field.slots * field.row_bytes for stage in stages for field in stage.fields)
    plan = BlockPlan(
        mark,
        spec.model_id,
        _digest(secret),
        [(n, one.name, one.target) for n, one in enumerate(spec.interventions) if one.edits],
        factors_taken(spec.interventions),
        layout.to_dict() if layout else None,
        row_bytes if has_prompts else 0,
    )
    start = {
        "stages": [stage.to_dict() for stage in stages],
        "tokens": layout.tokens if layout else None,
        "hooks": [],
        "compiled": compiled,
        "has_scores": bool(layout and not layout.pooled and "direction" in layout.coordinates),
    }
    return plan, stages, start


def _is_covered(facts: ModelFacts, stages: list[StagePlan], edits: list[Edit]) -> bool:
    places = {(tap.site, tap.layer) for stage in stages for tap in stage.taps}
    is_tapped = facts.compiled_places is not None and places <= facts.compiled_places
    return is_tapped and all(edit.kind in _COMPILED_KINDS for edit in edits)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
