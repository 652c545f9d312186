"""The load that recorded routing would put on the ranks of an expert-parallel deployment."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.routing.counting import count_visits, routing
from lensvllm.analysis.routing.expert_load import random_excess
from lensvllm.analysis.rows.groups import By, Groups, ratio
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import (
    choice,
    integer,
    is_integer,
    is_several,
    items,
    plain,
    short,
    warn_if_shuffled,
)
from lensvllm.plan.vectors import shape_of
from lensvllm.store.snapshot import Snapshot

_STRATEGIES = ("linear", "round_robin")
_GROUPS_AT_ONCE = 256


def rank_load(
    snapshot: Snapshot, ranks: int | None = None, placement: Any = None, by: By = None
) -> xr.DataArray:
    """(moe_layer, rank): the (token, expert) pairs that each expert-parallel rank would get.

    ``placement`` is ``"linear"`` (the default) or ``"round_robin"``, as in vLLM; each
    expert's rank, of shape (expert) or (moe_layer, expert); or a dict of each rank's experts,
    in which the copies of an expert share its load evenly.

    >>> trace.experts.rank_load(ranks=8, placement="round_robin")
    """
    groups, loads = _loads(snapshot, "rank_load()", ranks, placement, by)
    return groups.array(
        loads,
        {"moe_layer": snapshot.layout.moe_layers, "rank": range(loads.shape[-1])},
        "rank_load",
        "How many (token, expert) pairs the rank computes",
        groups.per_group(loads.mean((1, 2))),
    )


def balancedness(
    snapshot: Snapshot, ranks: int | None = None, placement: Any = None, by: By = None
) -> xr.DataArray:
    """The ranks' mean load over their largest, each summed over layers; chance tends to 1.

    Ranks wait for each other in every step, so ``by="step"`` is what an engine would feel.
    ``attrs["noise"]`` is about what random routing gives for this many tokens.

    >>> trace.experts.balancedness(ranks=8, by="step").mean()
    """
    groups, loads = _loads(snapshot, "balancedness()", ranks, placement, by)
    excess = random_excess(snapshot, loads.shape[-1], groups.tokens)
    return groups.array(
        ratio(loads.mean(-1).sum(-1), loads.max(-1).sum(-1)),
        {},
        "balancedness",
        "The ranks' mean load over their largest load, each summed over layers",
        1.0,
    ).assign_attrs(noise=groups.per_group(1 / (1 + excess)), ranks=loads.shape[-1])


def _loads(
    snapshot: Snapshot, caller: str, ranks: int | None, placement: Any, by: By
) -> tuple[Groups, np.ndarray]:
    arguments.require(snapshot, caller, "expert_ids")
    shares = _shares(snapshot, caller, ranks, placement)
    groups = Groups.of(snapshot, by, [len(shares), shares.shape[-1]])
    loads = groups.sum(partial(_block_loads, shares), routing(snapshot, "expert_ids"))
    return groups, loads.astype(np.int64) if np.isin(shares, (0, 1)).all() else loads


def _block_loads(shares: np.ndarray, codes: np.ndarray, groups: int, ids: np.ndarray) -> np.ndarray:
    """Experts are summed into ranks here, so that by='step' needs no table of every expert."""
    loads = []
    for first in range(0, groups, _GROUPS_AT_ONCE):
        count = min(_GROUPS_AT_ONCE, groups - first)
        own = slice(None) if count == groups else (codes >= first) & (codes < first + count)
        visits = count_visits(shares.shape[1], codes[own] - first, count, ids[own])
        loads.append((visits.swapaxes(0, 1) @ shares).swapaxes(0, 1))
    return np.concatenate(loads)


def _shares(snapshot: Snapshot, caller: str, ranks: int | None, placement: Any) -> np.ndarray:
    """(layer, expert, rank): the part of the expert's tokens that the rank computes."""
    layers, experts = snapshot.layout.shape("router_logits")
    if ranks is not None and integer(ranks, "ranks", 1) > experts:
        raise UsageError(f"ranks={ranks} is more than the {experts} experts. Give fewer.")
    if placement is None or isinstance(placement, str):
        placement = _by_strategy(
            caller, experts, ranks, "linear" if placement is None else placement
        )
    if isinstance(placement, Mapping):
        copies = _from_lists(placement, experts, ranks)
    else:
        homes = _homes(snapshot, placement, ranks or experts)
        copies = homes[..., None] == np.arange(ranks or homes.max() + 1)
    shares = copies / copies.sum(-1, keepdims=True)
    return np.broadcast_to(shares, (layers, experts, shares.shape[-1]))


def _by_strategy(caller: str, experts: int, ranks: int | None, strategy: str) -> np.ndarray:
    """Each expert's rank, as vLLM's ``expert_placement_strategy`` gives it."""
    choice(strategy, "placement", _STRATEGIES)
    if ranks is None:
        raise UsageError(f"{caller} needs the expert-parallel size, as in ranks=8, or placement=.")
    round_robin = np.arange(experts) % ranks
    return round_robin if strategy == "round_robin" else np.sort(round_robin)


def _homes(snapshot: Snapshot, placement: Any, ranks: int) -> np.ndarray:
    layers, experts = snapshot.layout.shape("router_logits")
    try:
        if isinstance(placement, xr.DataArray) and "moe_layer" in placement.dims:
            placement = placement.sel(moe_layer=list(snapshot.layout.moe_layers))
            placement = placement.transpose("moe_layer", ...)
        fits = shape_of(placement, "placement") in ((experts,), (layers, experts))
        homes = np.asarray(placement if fits else ())
    except (KeyError, ValueError):
        homes = np.empty(0)
    if homes.dtype.kind not in "iu":
        raise UsageError(
            f"placement= must be {' or '.join(map(repr, _STRATEGIES))}, each expert's rank as "
            f"integers of shape ({experts},) or ({layers}, {experts}), or a dict of each rank's "
            "experts."
        )
    if homes.min() < 0 or homes.max() >= ranks:
        raise UsageError(
            f"placement= names ranks {homes.min()} to {homes.max()}, and they must lie from 0 to "
            f"{ranks - 1}. Correct it, or ranks=."
        )
    warn_if_shuffled(placement, "placement")
    return homes


def _from_lists(placement: Mapping[Any, Any], experts: int, ranks: int | None) -> np.ndarray:
    """(expert, rank): how many copies of the expert the rank holds."""
    count = ranks or len(placement)
    arguments.require_room("placement=", [experts, count], "Name fewer ranks.")
    copies = np.zeros((experts, count))
    for rank, given in placement.items():
        if not is_integer(rank) or not 0 <= rank < count:
            raise UsageError(
                f"placement= names rank {short(rank)}; number the ranks 0 to {count - 1}."
            )
        # One number is refused, because {expert: rank} would be read the wrong way round.
        held = items(given, f"Rank {rank} of placement=", "a list") if is_several(given) else [-1]
        for expert in map(plain, held):
            if not is_integer(expert) or not 0 <= expert < experts:
                raise UsageError(
                    f"placement= gives rank {rank} {short(given)}. Give each rank a list of "
                    f"experts from 0 to {experts - 1}."
                )
            copies[expert, rank] += 1
    if len(homeless := np.flatnonzero(copies.sum(-1) == 0)):
        raise UsageError(f"placement= puts experts {homeless[:8].tolist()} on no rank. Place all.")
    return copies
