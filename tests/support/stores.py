"""Stores whose every value follows from its request's number, so any state can be checked."""

from contextlib import closing
from functools import cache

import dask
import numpy as np

from lensvllm import open_trace
from lensvllm.plan.routing import RoutingRule
from lensvllm.store import array_writer, growing_chunks, schema
from lensvllm.store.location import Location
from lensvllm.store.writer import Writer
from tests.support.traces import append_requests, header, random_sites, request

RULE = RoutingRule(8, 2)
HEADER = header(random_sites(0, rule=RULE), rule=RULE)


def shrink_files(assign=setattr):
    """``resid_post`` gets chunks of 8 rows in files of 32, which grow in place."""
    sizes = {"CHUNK_BYTES": 256, "SHARD_BYTES": 4096, "_COLUMN_ROWS": 64, "_REQUEST_ROWS": 16}
    for name, size in sizes.items():
        assign(schema, name, size)
    assign(schema, "_WIDE_SHARD_ROWS", 1)
    assign(array_writer, "_SMALL_FILE", 600)
    assign(growing_chunks, "_SMALLEST_BLOCK", 32)


def text(number):
    return f"{number}:" + "x" * (number * 7 % 23)


@cache
def values(number):
    sites = random_sites(len(text(number)), rule=RULE, seed=number)
    return sites | {"expert_weights": sites["expert_weights"].astype(np.float32)}


def writer(store, mode="w-"):
    return closing(Writer(Location.parse(store), HEADER, mode))


def add(out, numbers):
    for number in numbers:
        append_requests(out, [request(text(number), prompt_index=number)], values(number))


def numbered(store, numbers, mode="w-"):
    with writer(store, mode) as out:
        add(out, numbers)
        out.commit(complete=True)
    return open_trace(store)


def assert_holds(trace, numbers):
    """Exactly these requests, each whole and exact."""
    texts = [text(number) for number in numbers]
    assert trace.requests.prompt.tolist() == texts
    if texts:
        assert trace.vocabulary.decode(trace.token_ids(trace.requests.index[-1])) == texts[-1]
        with dask.config.set(scheduler="synchronous"):
            assert_rows(trace.dataset, numbers)
        lengths = list(map(len, texts))
        assert np.array_equal(trace.dataset.request, np.repeat(trace.requests.index, lengths))
    assert trace.dataset.sizes["token"] == sum(map(len, texts))


def assert_rows(dataset, numbers):
    expected = [values(number) for number in numbers]
    assert "".join(dataset.token_text.values) == "".join(map(text, numbers))
    assert dataset.position.values.tolist() == [p for n in numbers for p in range(len(text(n)))]
    for site in expected[0]:
        truth = np.concatenate([sites[site] for sites in expected])
        assert np.array_equal(dataset[site].values, truth), site


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
