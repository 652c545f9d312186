"""Interventions as they are sent to a server, which trusts nothing in them.

An index out of range in a step would end the engine for all its users.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.sae_places import find_place
from lensvllm.engine.protocol import ADDED, Edit
from lensvllm.engine.server_messages import Array, EditSpec, InterventionSpec, Slice, TargetSpec
from lensvllm.errors import TooLargeError, UnsupportedError, UsageError
from lensvllm.interventions import resolve_experts
from lensvllm.interventions.classes import MaskExperts, ScaleExperts
from lensvllm.interventions.resolve_activations import Resolved, site_places
from lensvllm.interventions.targets import Share, Target
from lensvllm.plan.features import Encoding
from lensvllm.plan.positions import KINDS, check_positions
from lensvllm.sae.weights import SAEPlace

MOST_EDITS, MOST_RUNS = 1024, 1024
"""A worker goes through them in every step."""
_ANY_REQUEST = -1
_LARGEST = float(np.finfo(np.float32).max)


def intervention_spec(name: str | None, resolved: Resolved) -> InterventionSpec:
    target, share = resolved.target, _shared_rows(resolved.target)
    positions = target.positions
    assert not isinstance(positions, dict)
    return InterventionSpec(
        name,
        TargetSpec(
            target.name,
            Slice(positions.start, positions.stop, positions.step)
            if isinstance(positions, slice)
            else positions,
            share.first,
            share.count,
            None if share.positions is None else share.positions.tolist(),
        ),
        [
            EditSpec(
                cast(Any, e.kind),
                e.site,
                e.layer,
                None if e.values is None else Array.of(e.values),
                e.columns,
                cast(Any, e.bounds),
                e.features,
            )
            for e in resolved.edits
        ],
    )


def _shared_rows(target: Target) -> Share:
    try:
        if target.requests is None:
            return target.share_of(_ANY_REQUEST)
    except UsageError:
        pass
    raise UnsupportedError(
        f"This {target.name} tells requests apart by their numbers, and a server's come in no "
        "fixed order. Name the interventions, as in {'a': ..., 'b': ...}, and let each request "
        "choose. A source must have one request, or name one with source_requests=."
    )


def factors_taken(specs: list[InterventionSpec]) -> dict[str, bool]:
    """By name: whether a request can multiply what those interventions add."""
    names: dict[str, bool] = {}
    for spec in specs:
        if spec.name is not None:
            only_adds = all(edit.kind in ADDED for edit in spec.edits)
            names[spec.name] = names.get(spec.name, True) and only_adds
    return names


def target_from(spec: TargetSpec) -> Target:
    named, sources = spec.positions, spec.source_positions
    given = slice(named.start, named.stop, named.step) if isinstance(named, Slice) else named
    share = Share(spec.first, spec.count, None if sources is None else np.array(sources, np.int64))
    return Target(
        spec.kind, None, check_positions(given, "positions", kinds=KINDS), lambda request: share
    )


def edits_from(facts: ModelFacts, specs: list[InterventionSpec]) -> list[Edit]:
    runs = sum(_most_runs(spec.target) for spec in specs)
    if (count := sum(len(spec.edits) for spec in specs)) > MOST_EDITS or runs > MOST_RUNS:
        raise TooLargeError(
            f"These interventions make {count:,} changes, counting each layer, at {runs:,} runs of "
            f"positions. A server takes {MOST_EDITS:,} and {MOST_RUNS:,}. Give fewer."
        )
    edits: list[Edit] = []
    encodings: dict[str, Encoding] = {}
    for number, spec in enumerate(specs):
        target_from(target := spec.target)
        sources = target.source_positions
        _require(sources is None or target.count in (None, len(sources)), number, "positions")
        for one in spec.edits:
            values = None if one.values is None else one.values.to_numpy()
            bounds = None if one.bounds is None else list(one.bounds)
            edit = Edit(
                number, one.kind, one.site, one.layer, values, one.columns, bounds, one.features
            )
            edits.append(edit)
            _check_edit(facts, edit, target.first + max(target.count or 1, 1))
        _check_features(edits[len(edits) - len(spec.edits) :], number, encodings)
    return edits


def _check_features(edits: list[Edit], number: int, encodings: dict[str, Encoding]) -> None:
    """``encodings`` has those of earlier interventions, which may share an SAE."""
    if not any(edit.features or edit.kind in ("encode", "decode") for edit in edits):
        return
    is_pair = [(e.kind, bool(e.features)) for e in edits] == [("encode", True), ("decode", False)]
    _require(is_pair, number, "features")
    read, rows = edits[0].features, edits[1].values
    assert read is not None
    assert rows is not None
    is_known = read.ids and all(0 <= one < read.encoding.size for one in read.ids)
    is_same = read.sae[:1] == "#" and encodings.setdefault(read.sae, read.encoding) == read.encoding
    _require(is_known and is_same and len(rows) == len(read.ids) + 1, number, "features")


def _most_runs(target: TargetSpec) -> int:
    if target.source_positions is not None:
        return int((np.diff(target.source_positions) != 1).sum()) + 1
    return max(len(target.positions), 1) if isinstance(target.positions, list) else 1


def _check_edit(facts: ModelFacts, edit: Edit, rows_used: int) -> None:
    number, values, layer, columns = edit.intervention, edit.values, edit.layer, edit.columns
    is_listed = columns is None or (columns and columns == sorted(set(columns)))
    _require(is_listed and (columns is None or edit.kind in ("set", "mask")), number, "columns")
    ends = [end for end in edit.bounds or () if end is not None]
    is_bounded = ends and ends == sorted(ends) and all(abs(end) < _LARGEST for end in ends)
    _require(is_bounded if edit.kind == "clamp" else edit.bounds is None, number, "bounds")
    if edit.kind == "mask":
        _require(values is None and columns and edit.site == "router_logits", number, "mask")
        resolve_experts.resolve_mask(facts, number, MaskExperts({layer: columns}))  # type: ignore[dict-item]
        return
    if edit.kind == "encode":
        _require(values is None and edit.features, number, "features")
        assert edit.features is not None
        place, encoding = SAEPlace(edit.site, layer), edit.features.encoding
        _require(find_place(facts, place, encoding, "The SAE") == place, number, "site")
        return
    _require(values is not None and (values.dtype, values.ndim) == (np.float32, 2), number, "type")
    assert values is not None
    if not np.isfinite(values).all():
        raise UsageError(f"Intervention {number} holds NaN or an infinity. Give finite numbers.")
    rows, width = values.shape
    has_own_rows = edit.kind == "decode" or (edit.kind in ("set", "force") and rows >= rows_used)
    _require(
        rows == 1 or has_own_rows or (edit.kind == "project_out" and rows <= width), number, "rows"
    )
    if edit.kind in ("scale", "force"):
        _require(edit.site == "expert_ids" and layer in facts.rules, number, "site")
        assert layer is not None
        rule = facts.rules[layer]
        if edit.kind == "scale":
            _require(width == rule.experts, number, "width")
            scales = ScaleExperts({layer: dict(enumerate(values[0].tolist()))})
            resolve_experts.resolve_scale(facts, number, scales)
        else:
            ids = values[:, : rule.top_k]
            _require(width in (rule.top_k, 2 * rule.top_k), number, "width")
            _require(((ids == ids.round()) & (abs(ids) < rule.experts)).all(), number, "experts")
            resolve_experts.require_forceable(facts, layer, ids, has_weights=width > rule.top_k)
        return
    _require(site_places(facts, edit.site, layer) == [(edit.site, layer)], number, "site")
    _require(width == facts.width(edit.site, layer), number, "width")
    _require(columns is None or columns[-1] < width, number, "columns")


def _require(is_sound: object, number: int, what: str) -> None:
    if not is_sound:
        raise UsageError(
            f"Intervention {number} is malformed in its {what}. Send it with lensvllm.capture or "
            "lensvllm.intervene."
        )
