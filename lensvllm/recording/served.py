"""A recording as it is sent to a server, which plans it again from its own facts."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.server_messages import MOST_BODY_BYTES, Array, RecordingSpec
from lensvllm.errors import TooLargeError, UsageError
from lensvllm.plan.linear_models import LinearScores
from lensvllm.plan.recording import Recording
from lensvllm.recording.feature_planning import require_in_model
from lensvllm.recording.options import CANDIDATES, PLACED_ELSEWHERE, CaptureOptions
from lensvllm.recording.planning import plan_recording
from lensvllm.units import format_bytes


def recording_spec(recording: Recording) -> RecordingSpec:
    layout, directions = recording.layout, recording.directions
    names = layout.coordinates.get("direction", ())
    return RecordingSpec(
        sites=[site.source for site in layout.without_features().each_site()],
        layers=list(layout.layers),
        moe_layers=list(layout.moe_layers),
        tokens=layout.tokens,
        pooled=layout.pooled,
        candidates=layout.widths.get("candidate", CANDIDATES),
        logit_tokens=layout.coordinates.get("logit_token", []),
        direction_names=[name if type(name) is int else str(name) for name in names],
        directions=None if directions is None else Array.of(directions),
        has_bias=any(site.has_bias for site in layout.custom),
        features=list(layout.features),
    )


def recording_from(facts: ModelFacts, spec: RecordingSpec) -> Recording:
    directions = None
    project: Any = None
    if spec.directions:
        directions, names = spec.directions.to_numpy(), spec.direction_names
        if directions.dtype != np.float32 or directions.shape[1:-1] != (len(set(names)),):
            raise UsageError("The directions must be float32, as (layer, direction, width).")
        # Each layer gets its own copy on the device.
        layers = max(len(spec.layers), len(spec.moe_layers), len(directions))
        if (size := 4 * layers * math.prod(directions.shape[1:])) > MOST_BODY_BYTES:
            raise TooLargeError(
                f"The directions take {format_bytes(size)} over all layers, and a server takes "
                f"{format_bytes(MOST_BODY_BYTES)}. Project on fewer, or in fewer layers."
            )
        project = dict(zip(names, directions.swapaxes(0, 1), strict=False))
        if spec.has_bias:
            project = LinearScores(list(names), directions)
    options = CaptureOptions(
        spec.sites,
        spec.layers or None,
        spec.moe_layers or None,
        spec.tokens,
        "mean" if spec.pooled else None,
        project,
        spec.candidates,
        spec.logit_tokens or None,
        PLACED_ELSEWHERE if spec.features else None,
    )
    recording = plan_recording(facts, options)
    if spec.features:
        require_in_model(facts, spec.features)
        recording = replace(recording, layout=recording.layout.with_features(spec.features))
    if directions is None:
        return recording
    if len(spec.direction_names) != directions.shape[1]:
        raise UsageError("Each direction needs one name.")
    # Planning has scaled them to length 1 again, which moves their last bits.
    coordinates = recording.layout.coordinates | {"direction": spec.direction_names}
    layout = replace(recording.layout, coordinates=coordinates)
    return replace(recording, layout=layout, directions=directions)
