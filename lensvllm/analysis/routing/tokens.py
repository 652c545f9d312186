"""Which tokens an expert serves: by vocabulary entry, and single ones in their context."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis import arguments, top_k
from lensvllm.analysis.routing.counting import check_expert_ids, expert_dims, routing, visits
from lensvllm.analysis.rows.groups import By, CodedValues, Groups
from lensvllm.errors import UsageError
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import integer, integers
from lensvllm.plan.layers import Layers
from lensvllm.store.snapshot import Snapshot


def vocabulary_specialization(
    snapshot: Snapshot,
    layer: Layers = None,
    *,
    of: str = "input",
    n: int = 500,
    min_count: int = 5,
    token_ids: Any = None,
    by: By = None,
    layers: Layers = NOT_GIVEN,
) -> xr.DataArray:
    """(token_id, moe_layer, expert): the share of a token's rows that visit the expert.

    ``of`` is ``"input"`` or ``"next"``. It covers the ``n`` most frequent tokens with at
    least ``min_count`` rows, or the given ``token_ids``. Chance is k/E.

    >>> trace.experts.vocabulary_specialization(layer=-1, of="next")
    """
    layer = one_spelling(layer, layers)
    arguments.require(snapshot, "vocabulary_specialization()", "expert_ids")
    layout = snapshot.layout
    numbers = arguments.layer_numbers(snapshot, "moe_layer", layer)
    ids = top_k.token_ids(snapshot, of)
    n, min_count = integer(n, "n", 1), integer(min_count, "min_count", 1)
    chosen = _frequent(ids, n, min_count) if token_ids is None else _given(ids, token_ids)
    groups = Groups.of(snapshot, by)
    if "token_id" in groups.coords:
        raise UsageError("by='token_id' is not needed: the result already has that dimension.")
    column = CodedValues(False, pd.Index(chosen).get_indexer(ids), chosen)
    arguments.require_room(
        "vocabulary_specialization()",
        [len(chosen), len(numbers), layout.experts],
        "Give a smaller n=, or one layer=.",
    )
    groups = groups.split("token_id", column, [len(numbers), layout.experts])
    if not groups.tokens.any():
        raise UsageError(f"None of these tokens has a value for by={by!r}. Select labelled rows.")
    result = groups.array(
        groups.per_token(visits(snapshot, groups, layers=numbers)),
        expert_dims(snapshot, numbers),
        "vocabulary_specialization",
        f"The share of the rows with this {of} token that visit the expert",
        layout.top_k / layout.experts,
    )
    texts = np.array(snapshot.vocabulary.texts(chosen.tolist()), object)
    result.coords["token_string"] = ("token_id", texts)
    return result.squeeze("moe_layer") if arguments.is_integer(arguments.plain(layer)) else result


def top_tokens(
    snapshot: Snapshot,
    layer: int,
    expert: int,
    n: int = 10,
    *,
    of: str = "input",
    order: str = "evidence",
) -> pd.DataFrame:
    """The tokens that an expert serves most: ``visits`` of their ``tokens`` rows, a ``share``.

    ``order`` is ``"visits"``, ``"share"`` or ``"evidence"``, the lower end of the share's
    95% interval, which favours neither common tokens nor ones seen once.

    >>> trace.experts.top_tokens(layer=12, expert=7)
    """
    arguments.require(snapshot, "top_tokens()", "expert_ids")
    layer = arguments.layer_number(snapshot, "moe_layer", arguments.plain(layer))
    expert, layout = arguments.expert_number(snapshot, expert), snapshot.layout
    ids, check = (
        _in_layer(snapshot, "expert_ids", layer),
        partial(check_expert_ids, experts=layout.experts),
    )
    table = top_k.token_table(snapshot, partial(top_k.rows_with, expert, ids, check), n, of, order)
    table.attrs |= {
        "description": f"The {of} tokens that expert {expert} of layer {layer} serves most",
        "chance": layout.top_k / layout.experts,
    }
    return table


def examples(
    snapshot: Snapshot,
    layer: int,
    expert: int,
    n: int = 10,
    *,
    context: int = 8,
    distinct: str | None = None,
) -> pd.DataFrame:
    """The rows that give an expert the most weight, as ``before``, ``text`` and ``after``.

    ``context`` counts the tokens on each side. ``distinct`` keeps only the strongest row for
    each value of a name, such as ``"token_id"`` or ``"request"``.

    >>> trace.experts.examples(layer=12, expert=7, distinct="token_id")
    """
    arguments.require(snapshot, "examples()", "expert_ids", "expert_weights")
    layer = arguments.layer_number(snapshot, "moe_layer", arguments.plain(layer))
    expert = arguments.expert_number(snapshot, expert)
    ids, given = (_in_layer(snapshot, site, layer) for site in ("expert_ids", "expert_weights"))
    check = partial(check_expert_ids, experts=snapshot.layout.experts)
    weights, slots, means = top_k.weights_of(expert, ids, given, check)
    table = top_k.example_table(snapshot, weights, slots, n, context, distinct)
    table.attrs |= {
        "description": f"The tokens that give expert {expert} of layer {layer} the most weight",
        "chance": float(means.mean(dtype=np.float64)),
    }
    return table


def _in_layer(snapshot: Snapshot, site: str, layer: int) -> xr.Variable:
    return routing(snapshot, site, [layer])[:, 0]


def _frequent(ids: np.ndarray, n: int, min_count: int) -> np.ndarray:
    counts = np.bincount(ids[ids >= 0], minlength=1)
    chosen = np.argsort(-counts, kind="stable")[:n]
    if counts.max() < min_count:
        raise UsageError(
            f"No token occurs min_count={min_count} times: the most frequent one has "
            f"{counts.max()} rows. Lower min_count, or record more text."
        )
    return chosen[counts[chosen] >= min_count]


def _given(ids: np.ndarray, token_ids: Any) -> np.ndarray:
    asked = integers(token_ids, "token_ids")
    chosen = np.array(asked)
    if len(absent := chosen[~np.isin(chosen, ids) | (chosen < 0)]):
        raise UsageError(
            f"token_ids names {absent[:8].tolist()}, which no selected row has. Leave those out."
        )
    return pd.unique(chosen)
