"""One request's attention patterns, from its recorded queries and keys."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.arguments import integers, numbers_below
from lensvllm.plan.attention import AttentionRule
from lensvllm.store.media import read_media
from lensvllm.store.snapshot import Snapshot

NEEDED = ("q", "k")
_BLOCK_CELLS = 1 << 20


def attention_layers(snapshot: Snapshot) -> tuple[int, ...]:
    return arguments.recorded_layers(snapshot, str(snapshot.layout.site("q").layer_dim))


def attention(
    snapshot: Snapshot, request: Any, layer: Any, head: Any = None, positions: slice | None = None
) -> xr.DataArray:
    """See ``Trace.attention``."""
    arguments.require(snapshot, "attention()", *NEEDED)
    is_one = [arguments.is_integer(arguments.plain(one)) for one in (request, layer)]
    if all(is_one):
        return one_pattern(snapshot, request, layer, head, positions)
    layers = arguments.layer_numbers(snapshot, str(snapshot.layout.site("q").layer_dim), layer)
    held = snapshot.requests_with_rows
    asked = held if request is None else integers(request, "request", most=1 << 14)
    requests = sorted({arguments.request_number(snapshot, one) for one in asked})
    own = [arguments.rows_of(snapshot, one, positions)["position"].values for one in requests]
    queries, heads = np.unique(np.concatenate(own)), head_numbers(snapshot, head)
    shape = len(requests), len(layers), len(heads), len(queries), queries[-1] + 1
    arguments.require_room("attention()", shape, "Ask for less, or use trace.head_scores().")
    weights, texts = np.full(shape, np.nan, np.float32), np.full((shape[0], shape[-1]), "", object)
    for row, number in enumerate(requests):
        for column, one in enumerate(layers):
            found = one_pattern(snapshot, number, one, heads, positions)
            keys = slice(found.sizes["key"])
            weights[row, column][:, queries.searchsorted(own[row]), keys] = found.values
        texts[row, keys] = found["key_text"].values
    dims = "request", "layer", "head", "query", "key"
    labels: dict[str, Any] = dict(
        zip(dims, (requests, layers, heads, queries, np.arange(shape[-1])), strict=True)
    )
    labels |= {
        "query_text": (("request", "query"), texts[:, queries]),
        "key_text": (("request", "key"), texts),
    }
    is_one.append(arguments.is_integer(arguments.plain(head)))
    alone = {dim: 0 for dim, is_alone in zip(dims, is_one, strict=False) if is_alone}
    return xr.DataArray(weights, labels, dims, "attention", found.attrs).isel(alone)


def one_pattern(
    snapshot: Snapshot, request: int, layer: int, head: Any, positions: slice | None
) -> xr.DataArray:
    request = arguments.request_number(snapshot, request)
    dim = str(snapshot.layout.site("q").layer_dim)
    layer = arguments.layer_number(snapshot, dim, arguments.plain(layer))
    rule, heads = _rule(snapshot, layer), head_numbers(snapshot, head)
    ids = snapshot.token_ids(request)
    if read_media(snapshot, [request]) != [[]]:
        raise UnsupportedError(
            f"Cannot compute the attention of request {request}: it holds image tokens or the "
            "like, which some models let see the tokens after them. Choose a request of text."
        )
    rows = arguments.rows_of(snapshot, request, positions)
    queries = rows["position"].values
    keys = np.arange(queries[-1] + 1)
    key_rows = _key_rows(snapshot, request, len(keys))
    sizes = snapshot.layout.sizes
    shared, own = np.unique(heads // (sizes["head"] // sizes["kv_head"]), return_inverse=True)
    asked, advice = f"attention({request}, {layer})", "Ask for less with head= or positions=."
    arguments.require_room(asked, [len(heads), len(queries), len(keys)], advice)
    arguments.require_room(asked, [len(keys), len(shared), sizes["head_dim"]], advice)
    q, stored = rows["q"].sel({dim: layer, "head": heads}).values, snapshot.stored
    k = stored.read("k", (key_rows, stored.manifest.layout.layer_axes[dim].index(layer), shared))
    weights = np.empty((len(heads), len(queries), len(keys)), np.float32)
    step = max(_BLOCK_CELLS // len(keys), 1)
    for place, number in enumerate(heads):
        alone = replace(rule, sinks=rule.sinks and [rule.sinks[number]])
        its_keys = k[:, [own[place]]].astype(np.float64)
        for at in range(0, len(queries), step):
            block = slice(at, at + step)
            # Activations that are not finite give NaN, which says enough.
            with np.errstate(invalid="ignore"):
                weights[place, block] = alone.pattern(q[block, [place]], its_keys, queries[block])
    texts = np.array(snapshot.vocabulary.texts(ids[keys].tolist()), object)
    meaning = "The weight that each query gives each key"
    found = xr.DataArray(
        weights,
        {"head": heads, "query": queries, "key": keys, "request": request, "layer": layer}
        | {"query_text": ("query", texts[queries]), "key_text": ("key", texts)},
        ("head", "query", "key"),
        "attention",
        {"description": meaning + "; a learned sink takes the rest" * bool(rule.sinks)}
        | {"chance": np.nan},
    )
    return found.isel(head=0) if arguments.is_integer(arguments.plain(head)) else found


def head_numbers(snapshot: Snapshot, head: Any) -> np.ndarray:
    """From ``None`` (all), a number or a sequence."""
    count = snapshot.layout.sizes["head"]
    if head is None:
        return np.arange(count)
    asked = integers(arguments.plain(head), "head")
    return np.unique(numbers_below(asked, count, "head", "the heads of this model are"))


def _rule(snapshot: Snapshot, layer: int) -> AttentionRule:
    model = snapshot.attributes.get("model")
    plain = snapshot.attributes.get("attention", {}).get(str(layer))
    known = {field.name for field in fields(AttentionRule)}
    if plain is None:
        problem = "this store does not say how the layer scores its keys"
    elif newer := [name for name, value in plain.items() if name not in known and value]:
        problem = f"its rule has {newer[0]!r}, which takes a later release of lensvllm"
    else:
        rule = AttentionRule(**{name: plain[name] for name in known & plain.keys()})
        if not (problem := rule.problem or ""):
            return rule
    raise UnsupportedError(
        f"Cannot compute the attention of layer {layer} of {model} from q and k: {problem}. "
        "trace.dataset still has both; for the pattern, use Transformers' eager attention."
    )


def _key_rows(snapshot: Snapshot, request: int, count: int) -> slice:
    """Where a request's first keys lie in the store. A query saw them whatever is selected now."""
    lengths = snapshot.all_requests["rows"]
    stop = int(lengths.loc[:request].sum())
    start = stop - int(lengths.loc[request])
    held = snapshot.stored.read("position", (slice(start, stop),))
    if len(missing := np.setdiff1d(np.arange(count), held)):
        tokens = snapshot.layout.tokens
        cause = (
            "it was saved from a selection. Use the trace that the selection was made from"
            if tokens in ("all", "prompt")
            else f"it was captured with tokens={tokens!r}. Capture again with tokens='all'"
        )
        raise UsageError(
            f"Attention needs the key of every earlier position, and this store lacks "
            f"{len(missing):,} of request {request}, from position {missing[0]}: {cause}."
        )
    return slice(start, start + count)
