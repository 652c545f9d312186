"""Stores written from given arrays, for tests that need no engine."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from lensvllm import open_trace
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.request import Request
from lensvllm.store.writer import Writer

END = 256
BYTES = Vocabulary.from_pieces([bytes([i]) for i in range(256)] + [b"<|end|>"], special=[END])


def request(prompt, output="", prompt_index=0, **fields):
    """A request from token ids, or from text with one token a byte."""
    ids = [np.array(list(p.encode() if isinstance(p, str) else p), int) for p in (prompt, output)]
    return Request(*ids, prompt_index, **fields)


def row_count(item):
    return len(item.prompt_ids) + max(len(item.output_ids) - 1, 0)


def header(
    sites,
    *,
    layers=None,
    moe_layers=None,
    rule=None,
    vocabulary=BYTES,
    model="test/model",
    attributes=(),
    **more,
):
    """The header that fits ``sites``, a dict of (token, ...) arrays. Routing needs ``rule``.

    ``more`` has further fields of the layout.
    """
    routing = next((v for k, v in sites.items() if k.startswith(("expert", "router"))), None)
    stream = sites.get("resid_post", sites.get("embed"))
    if layers is None:
        layers = range(sites["resid_post"].shape[1] if "resid_post" in sites else 0)
    if moe_layers is None:
        moe_layers = range(0 if routing is None else routing.shape[1])
    layout = Layout(
        tuple(sites),
        hidden=8 if stream is None else stream.shape[-1],
        layers=tuple(layers),
        moe_layers=tuple(moe_layers),
        experts=rule.experts if rule else 0,
        top_k=rule.top_k if rule else 0,
    )
    layout = replace(layout, **more)
    sizes = {}
    for name, values in sites.items():
        sizes |= dict(zip(layout.site(name).dims, values.shape[1:], strict=True))
    layout = replace(layout, widths={d: n for d, n in sizes.items() if d not in layout.sizes})
    provenance = {"model": model, "dtype": "float32", **dict(attributes)}
    return Header(layout, provenance, vocabulary, dict.fromkeys(layout.moe_layers, rule))


def append_requests(writer, requests, sites, vocabulary=BYTES, layout=None):
    start = 0
    for item in requests:
        kept = range(row_count(item))
        if layout is not None:
            kept = layout.positions(len(item.prompt_ids), len(item.output_ids))
        count = len(kept)
        writer.append({name: values[start : start + count] for name, values in sites.items()})
        writer.append(item.columns(writer.next_request, kept, np.zeros(count), vocabulary))
        writer.seal()
        writer.next_request += 1
        start += count


def write_trace(store, requests, sites, mode="w-", **options):
    """Store ``sites``, which hold the kept rows of ``requests`` in order, and open the trace."""
    head = header(sites, **options)
    with closing(Writer(Location.parse(store), head, mode)) as writer:
        append_requests(writer, requests, sites, head.vocabulary, head.layout)
        writer.commit(complete=True)
    return open_trace(store)


def random_sites(rows, layers=3, hidden=8, rule=None, seed=0):
    """Normal activations, and with a ``rule`` uniformly random routing."""
    random = np.random.default_rng(seed)
    sites = {"resid_post": random.standard_normal((rows, layers, hidden), np.float32)}
    if rule:
        logits = random.standard_normal((rows, layers, rule.experts), np.float32)
        ids, weights = rule.choose(logits)
        sites |= {"router_logits": logits, "expert_ids": ids, "expert_weights": weights}
    return sites


def random_trace(store, prompts, rule=RoutingRule(8, 2), mode="w-", **options):  # noqa: B008
    """A trace of the given texts with ``random_sites``."""
    requests = [request(text, prompt_index=i) for i, text in enumerate(prompts)]
    sites = random_sites(sum(map(row_count, requests)), rule=rule, **options)
    return write_trace(store, requests, sites, mode, rule=rule)
