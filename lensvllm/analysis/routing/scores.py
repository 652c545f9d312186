"""Measures of the router's own scores, recomputed from its logits by each layer's rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import xarray as xr

from lensvllm.analysis.arguments import require
from lensvllm.analysis.routing.counting import check_expert_ids, count_visits, routing
from lensvllm.analysis.rows.blockwise import sum_rows
from lensvllm.analysis.rows.groups import By, Groups
from lensvllm.analysis.rows.per_row import per_row
from lensvllm.errors import UsageError
from lensvllm.plan.layers import format_layers
from lensvllm.plan.routing import SCORINGS, RoutingRule
from lensvllm.store.snapshot import Snapshot

# The engine ranks in float32, so it cannot tell scores apart that are closer than this.
_TIE = 1e-6


def scores(snapshot: Snapshot, *, raw: bool = False) -> xr.DataArray:
    """Lazy (token, moe_layer, expert): the scores whose top k are ``expert_ids``.

    They follow the layer's own rule, with its bias added and -inf in the groups left out.
    ``raw`` leaves out bias and groups, and gives the scores that weights are taken from.

    >>> trace.experts.scores().sel(moe_layer=3).isel(token=0).compute()
    """
    rules = _rules(snapshot, "scores()")
    logits = snapshot.dataset["router_logits"]
    function = partial(_each_layer, RoutingRule.scores if raw else masked_ranking, rules)
    result = logits.copy(data=logits.data.map_blocks(function, meta=np.empty((0, 0, 0))))
    result.attrs = {
        "description": "The router's scores before any bias or groups"
        if raw
        else "What the router takes the top k of: scores plus bias, -inf where masked or left out",
        # Only a softmax fixes the scores' scale.
        "chance": 1 / rules[0].experts if {r.scoring for r in rules} == {"softmax"} else math.nan,
    }
    return result.rename("scores")


def entropy(snapshot: Snapshot, by: By = None) -> xr.DataArray:
    """Lazy (token, moe_layer): the entropy of the normalized scores, in nats, at most ln E.

    With ``by``, each group's mean.

    >>> trace.experts.entropy(by="domain")
    """
    meaning = "The entropy of the router's normalized scores over all experts, in nats"
    chance = math.log(max(snapshot.layout.experts, 1))
    function = partial(_each_layer, _entropy, _rules(snapshot, "entropy()"))
    return per_row(
        snapshot, snapshot.rows["router_logits"], function, by, "entropy", meaning, chance
    )


def margin(snapshot: Snapshot, by: By = None) -> xr.DataArray:
    """Lazy (token, moe_layer): the k-th score minus the next; 0 is a tie.

    With ``by``, each group's mean.

    >>> (trace.experts.margin() < 1e-3).mean("token").compute()
    """
    meaning = "The score of the last expert chosen minus that of the first one left out"
    function = partial(_each_layer, _margin, _rules(snapshot, "margin()"))
    return per_row(snapshot, snapshot.rows["router_logits"], function, by, "margin", meaning, 0.0)


def agreement(snapshot: Snapshot, by: By = None) -> xr.DataArray:
    """(moe_layer): the share of tokens for which ``scores()`` reproduces ``expert_ids``.

    >>> trace.experts.agreement().min()
    """
    require(snapshot, "agreement()", "expert_ids")
    rules, layout = _rules(snapshot, "agreement()"), snapshot.layout
    groups = Groups.of(snapshot, by, [len(rules)])
    inputs = routing(snapshot, "router_logits"), routing(snapshot, "expert_ids")
    return groups.array(
        groups.mean(partial(_each_layer, _agrees, rules), *inputs),
        {"moe_layer": layout.moe_layers},
        "agreement",
        "The share of tokens whose recorded experts are the top k of scores(), ties allowed",
        1 / math.comb(layout.experts, layout.top_k),
    )


def balance_loss(snapshot: Snapshot, by: By = None) -> xr.DataArray:
    """(moe_layer): the load-balance loss E * sum(f * P); chance is 1.

    f is the share of first choices, and P the mean of the scores normalized over all experts.

    >>> trace.experts.balance_loss().mean()
    """
    require(snapshot, "balance_loss()", "expert_ids")
    rules, layout = _rules(snapshot, "balance_loss()"), snapshot.layout
    groups = Groups.of(snapshot, by, [2, len(rules), layout.experts])
    inputs = routing(snapshot, "router_logits"), routing(snapshot, "expert_ids")
    means = groups.per_token(groups.sum(partial(_loss_terms, rules), *inputs))
    return groups.array(
        layout.experts * means.prod(1).sum(-1),
        {"moe_layer": layout.moe_layers},
        "balance_loss",
        "E times the sum over experts of (share of first choices) x (mean normalized score)",
        1.0,
    )


def _rules(snapshot: Snapshot, caller: str) -> list[RoutingRule]:
    require(snapshot, caller, "router_logits")
    layers, rules = snapshot.layout.moe_layers, snapshot.rules
    unknown = [n for n in layers if n not in rules or rules[n].scoring not in SCORINGS]
    if unknown:
        others = [n for n in layers if n not in unknown]
        raise UsageError(
            f"{caller} needs the formula that turns logits into scores, and it is unknown for MoE "
            f"layers {format_layers(unknown)} of this model. "
            + (f"Select the others with trace.select(moe_layer={others}). " if others else "")
            + "trace.dataset.router_logits has the raw values, and the measures of expert_ids, "
            "such as utilization(), need no formula."
        )
    return [rules[layer] for layer in layers]


def _each_layer(
    measure: Callable[..., np.ndarray], rules: Sequence[RoutingRule], *blocks: np.ndarray
) -> np.ndarray:
    layers = [measure(rule, *(block[:, i] for block in blocks)) for i, rule in enumerate(rules)]
    return np.stack(layers, 1)


def masked_ranking(rule: RoutingRule, logits: np.ndarray) -> np.ndarray:
    return np.where(rule.is_masked(logits), -np.inf, rule.ranking(logits))


def _probabilities(rule: RoutingRule, logits: np.ndarray) -> np.ndarray:
    raw = rule.scores(logits)
    return raw / raw.sum(-1, keepdims=True)


def _entropy(rule: RoutingRule, logits: np.ndarray) -> np.ndarray:
    shares = _probabilities(rule, logits)
    return -(shares * np.log(np.where(shares > 0, shares, 1))).sum(-1)


def _margin(rule: RoutingRule, logits: np.ndarray) -> np.ndarray:
    if rule.top_k == rule.experts:
        return np.full(len(logits), np.inf)
    ordered = np.sort(masked_ranking(rule, logits), -1)
    return ordered[:, -rule.top_k] - ordered[:, -rule.top_k - 1]


def _agrees(rule: RoutingRule, logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
    check_expert_ids(ids, rule.experts)
    ranking = rule.ranking(logits)
    needed = np.sort(ranking, -1)[:, -rule.top_k :]
    chosen = np.sort(np.take_along_axis(ranking, ids, -1), -1)
    return (chosen >= needed - _TIE * np.abs(needed)).all(-1)


def _loss_terms(
    rules: Sequence[RoutingRule],
    codes: np.ndarray,
    groups: int,
    logits: np.ndarray,
    ids: np.ndarray,
) -> np.ndarray:
    firsts = count_visits(rules[0].experts, codes, groups, ids[:, :, :1])
    shares = _each_layer(
        lambda rule, layer: sum_rows(codes, groups, _probabilities(rule, layer)), rules, logits
    )
    return np.stack([firsts, shares], 1)
