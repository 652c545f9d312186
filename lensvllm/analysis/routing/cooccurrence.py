"""Experts that occur together: in one token, in successive layers, in consecutive tokens."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.routing.counting import check_expert_ids, expert_dims, routing
from lensvllm.analysis.rows.blockwise import sum_groups, sum_rows
from lensvllm.analysis.rows.groups import By, Groups, ratio
from lensvllm.errors import UsageError
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.layers import Layers, format_layers
from lensvllm.store.snapshot import Snapshot

_FEWER = "Give layer=, one layer or a few."


def coactivation(
    snapshot: Snapshot, layer: Layers = None, by: By = None, *, layers: Layers = NOT_GIVEN
) -> xr.DataArray:
    """(moe_layer, expert, other_expert): N(both) / N(expert); chance is (k - 1)/(E - 1).

    It is NaN on the diagonal and for an expert that no token visits.

    >>> trace.experts.coactivation(layer=12)
    """
    layer = one_spelling(layer, layers)
    arguments.require(snapshot, "coactivation()", "expert_ids")
    experts, chosen = snapshot.layout.experts, snapshot.layout.top_k
    numbers = arguments.layer_numbers(snapshot, "moe_layer", layer)
    arguments.require_room("coactivation()", [len(numbers), experts, experts], _FEWER)
    groups = Groups.of(snapshot, by, [len(numbers), experts, experts])
    work = partial(_pair_counts, experts, [(i, i) for i in range(len(numbers))], chosen)
    together = groups.sum(work, routing(snapshot, "expert_ids", numbers))
    shares = ratio(together, np.diagonal(together, axis1=2, axis2=3)[..., None])
    shares[..., range(experts), range(experts)] = np.nan
    result = groups.array(
        shares,
        {**expert_dims(snapshot, numbers), "other_expert": range(experts)},
        "coactivation",
        "Of the tokens that visit expert, the share that also visit other_expert",
        (chosen - 1) / max(experts - 1, 1),
    )
    return result.squeeze("moe_layer") if arguments.is_integer(arguments.plain(layer)) else result


def transitions(
    snapshot: Snapshot,
    layer: Layers = None,
    by: By = None,
    *,
    to: int | None = None,
    first: bool = False,
    layers: Layers = NOT_GIVEN,
) -> xr.DataArray:
    """(moe_layer, expert, next_expert): where an expert's tokens go next; chance is k/E.

    The next layer is the next recorded one, or ``to``. ``first`` follows only each token's
    heaviest expert; chance is then 1/E.

    >>> trace.experts.transitions(layer=12)
    """
    layer = one_spelling(layer, layers)
    arguments.require(snapshot, "transitions()", "expert_ids")
    experts, slots = snapshot.layout.experts, 1 if first else snapshot.layout.top_k
    sources, targets = _layer_pairs(snapshot, layer, to)
    arguments.require_room("transitions()", [len(sources), experts, experts], _FEWER)
    groups = Groups.of(snapshot, by, [len(sources), experts, experts])
    needed = sorted({*sources, *targets})
    places = [(needed.index(a), needed.index(b)) for a, b in zip(sources, targets, strict=True)]
    work = partial(_pair_counts, experts, places, slots)
    together = groups.sum(work, routing(snapshot, "expert_ids", needed))
    verb = "first choose" if first else "visit"
    result = groups.array(
        ratio(together * slots, together.sum(-1, keepdims=True)),
        {**expert_dims(snapshot, sources), "next_expert": range(experts)},
        "transitions",
        f"Of the tokens that {verb} expert, the share that {verb} next_expert in next_layer",
        slots / experts,
    ).assign_coords(next_layer=("moe_layer", targets))
    return result.squeeze("moe_layer") if arguments.is_integer(arguments.plain(layer)) else result


def repetition(snapshot: Snapshot, by: By = None) -> xr.Dataset:
    """(moe_layer): how often consecutive tokens share the ``first_expert``, or ``any_expert``.

    Chance is 1/E and 1 - C(E - k, k)/C(E, k).

    >>> trace.experts.repetition().to_dataframe()
    """
    arguments.require(snapshot, "repetition()", "expert_ids")
    layout, rows = snapshot.layout, snapshot.rows
    groups = Groups.of(snapshot, by, [2, len(layout.moe_layers)])
    # Neighbours in a selection need not be neighbours in the text.
    follows = (np.diff(rows["request"].values) == 0) & (np.diff(rows["position"].values) == 1)
    codes = np.where(follows & (np.diff(groups.codes) == 0), groups.codes[1:], -1)
    if not (codes >= 0).any():
        raise UsageError(
            "repetition() compares consecutive tokens of one request"
            f"{' and one group' * bool(groups.coords)}, and this trace has no two such rows. "
            "Select runs of tokens, or capture with tokens='all'."
        )
    pairs, ids = Groups(codes, groups.coords, groups.unlabelled), routing(snapshot, "expert_ids")
    # Reading runs of rows and dropping the odd pair is far quicker than reading around it.
    work = partial(_repeats, layout.experts)
    sums = sum_groups(work, codes + 1, pairs.count + 1, ids[:-1], ids[1:])[1:]
    shares, dims = pairs.per_token(sums), {"moe_layer": layout.moe_layers}
    experts, chosen = layout.experts, layout.top_k
    chance = {
        "first_expert": 1 / experts,
        "any_expert": 1 - math.comb(experts - chosen, chosen) / math.comb(experts, chosen),
    }
    meanings = ("the same first expert", "an expert in common")
    result = xr.Dataset(
        {
            name: pairs.array(
                shares[:, i],
                dims,
                name,
                f"The share of consecutive tokens with {meanings[i]}",
                level,
            )
            for i, (name, level) in enumerate(chance.items())
        }
    )
    meaning = "How often consecutive tokens of a request repeat an expert"
    return result.assign_attrs(result["first_expert"].attrs, description=meaning, chance=chance)


def _layer_pairs(snapshot: Snapshot, layer: Any, to: Any) -> tuple[list[int], list[int]]:
    recorded = snapshot.layout.moe_layers
    sources = arguments.layer_numbers(snapshot, "moe_layer", layer)
    if to is not None:
        target = arguments.layer_number(snapshot, "moe_layer", arguments.plain(to), "to")
        return sources, [target] * len(sources)
    sources = [source for source in sources if source != recorded[-1]]
    if not sources:
        raise UsageError(
            f"transitions() needs an MoE layer after layer {recorded[-1]}, and this trace has "
            f"{format_layers(recorded)}. Give an earlier layer=, or record more with moe_layers=."
        )
    return sources, [recorded[recorded.index(source) + 1] for source in sources]


def _pair_counts(
    experts: int,
    places: list[tuple[int, int]],
    slots: int,
    codes: np.ndarray,
    groups: int,
    ids: np.ndarray,
) -> np.ndarray:
    """(group, pair of layers, expert, expert): the rows that have both."""
    check_expert_ids(ids, experts)
    counts = np.empty((groups, len(places), experts, experts), np.int64)
    for i, (source, target) in enumerate(places):
        starts = (codes[:, None] * experts + ids[:, source, :slots]) * experts
        index = starts[:, :, None] + ids[:, target, None, :slots]
        flat = np.bincount(index.ravel(), minlength=groups * experts * experts)
        counts[:, i] = flat.reshape(groups, experts, experts)
    return counts


def _repeats(
    experts: int, codes: np.ndarray, groups: int, earlier: np.ndarray, later: np.ndarray
) -> np.ndarray:
    check_expert_ids(later, experts)
    # With the slot first, each comparison runs over contiguous memory.
    earlier, later = (np.ascontiguousarray(np.moveaxis(ids, -1, 0)) for ids in (earlier, later))
    common = np.zeros(later.shape[1:], bool)
    for slot in earlier:
        common |= (later == slot).any(0)
    return sum_rows(codes, groups, np.stack([earlier[0] == later[0], common], 1))
