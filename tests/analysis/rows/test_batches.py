import subprocess
import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from lensvllm.errors import UsageError
from lensvllm.store.shards import Grid
from tests.support.stores import numbered, shrink_files, text, values
from tests.support.traces import random_sites, request, write_trace

COUNT = 150
ROWS = [(n, p) for n in range(COUNT) for p in range(len(text(n)))]
WINDOW = 512 * 96
"""Memory for 512 rows of one layer, or 64 chunks."""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shrink_files(patch.setattr)
        trace = numbered(tmp_path_factory.mktemp("batches") / "t", range(COUNT))
    trace.label(parity=["even", "odd"] * (COUNT // 2))
    return trace.label_tokens(first=trace.dataset.position == 0)


def places(batches):
    pairs = (zip(b["request"].tolist(), b["position"].tolist(), strict=True) for b in batches)
    return [place for batch in pairs for place in batch]


@pytest.mark.parametrize("memory", [1, WINDOW, 1 << 30])
def test_each_row_comes_once_with_its_own_values_and_labels(corpus, memory):
    batches = corpus.batches("resid_post", layer=1, size=50, memory=memory)
    seen = list(batches)
    assert sorted(places(seen)) == ROWS
    assert [len(b["request"]) for b in seen] == [50] * (len(batches) - 1) + [len(ROWS) % 50]
    truth = [values(n)["resid_post"] for n in range(COUNT)]
    for batch in seen:
        at = places([batch])
        assert np.array_equal(batch["resid_post"], [truth[n][p, 1] for n, p in at])
        assert batch["token_id"].tolist() == [ord(text(n)[p]) for n, p in at]
        assert batch["parity"].tolist() == [("even", "odd")[n % 2] for n, _ in at]
        assert batch["first"].tolist() == [p == 0 for _, p in at]


def test_a_selection_yields_only_its_rows_and_layers(corpus):
    part = corpus.select(parity="odd", first=False, layer=2)
    seen = list(part.batches(size=64, memory=WINDOW))
    assert sorted(places(seen)) == [(n, p) for n, p in ROWS if n % 2 and p]
    assert np.array_equal(
        seen[3]["resid_post"], [values(n)["resid_post"][p, 2] for n, p in places(seen[3:4])]
    )


@pytest.mark.parametrize(
    ("site", "layer", "pick"), [("resid_post", [0, -1], [0, 2]), ("expert_ids", -1, 2)]
)
def test_routing_and_lists_of_layers_have_the_right_values(corpus, site, layer, pick):
    batch = next(iter(corpus.batches(site, layer=layer, size=20)))
    assert np.array_equal(batch[site], [values(n)[site][p, pick] for n, p in places([batch])])


def test_a_site_without_layers_takes_no_layer(tmp_path):
    embed = random_sites(9)["resid_post"][:, 0]
    trace = write_trace(tmp_path / "t", [request("x" * 9)], {"embed": embed})
    (batch,) = trace.batches("embed")
    assert np.array_equal(batch["embed"], embed[batch["position"]])
    with pytest.raises(UsageError, match="has no layers"):
        trace.batches("embed", layer=0)


def test_the_seed_decides_the_order(corpus):
    one, again, other = (places(corpus.batches(layer=0, seed=seed)) for seed in (1, 1, 2))
    assert one == again != other
    unseeded = corpus.batches(layer=0, seed=None)
    assert places(unseeded) == places(unseeded) != places(corpus.batches(layer=0, seed=None))


def test_every_batch_draws_on_the_whole_store_though_memory_holds_a_quarter(corpus):
    batches = list(corpus.batches(layer=0, size=64, memory=WINDOW))[:-1]
    # A perfect shuffle gives about 50 requests a batch; reading in order gives 5.
    assert min(len(set(batch["request"])) for batch in batches) > 25
    assert max(abs(batch["request"].mean() - COUNT / 2) for batch in batches) < COUNT / 6
    order = places(batches)
    neighbours = sum(b == (a[0], a[1] + 1) for a, b in pairwise(order))
    assert neighbours < len(order) / 100


def test_an_epoch_reads_each_chunk_about_once_in_bounded_memory(tmp_path, monkeypatch):
    row = random_sites(1, 1, 1024)["resid_post"]
    requests = [request("x" * 100, prompt_index=i) for i in range(256)]
    sites = {"resid_post": np.broadcast_to(row, (25_600, 1, 1024))}
    batches = write_trace(tmp_path / "t", requests, sites).batches(size=128, memory=16 << 20)
    decoded, decode = [], Grid.decode
    monkeypatch.setattr(Grid, "decode", lambda g, data: decoded.append(g.chunk) or decode(g, data))
    tracemalloc.start()
    assert sum(len(batch["resid_post"]) for batch in batches) == 25_600
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * (16 << 20)
    assert 100 <= decoded.count((256, 1, 1024)) <= 107


LOADER = """
import sys, lensvllm
batches = lensvllm.open_trace(sys.argv[1]).batches(layer=0, size=50, memory=20_000)
alone = sorted(batch["resid_post"].tolist() for batch in batches)
assert "torch" not in sys.modules
import torch
from torch.utils.data import DataLoader
for workers in (0, 3):
    loader = DataLoader(batches, batch_size=None, num_workers=workers)
    seen = list(loader)
    assert isinstance(seen[0]["resid_post"], torch.Tensor) and len(seen) == len(loader)
    assert sorted(batch["resid_post"].tolist() for batch in seen) == alone
    print(sum(len(batch["parity"]) for batch in seen))
"""


def test_a_data_loader_gives_the_same_batches_with_any_number_of_workers(corpus):
    counts = subprocess.check_output([sys.executable, "-c", LOADER, corpus.path], text=True)
    assert counts.split() == [str(len(ROWS))] * 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({}, "needs layer="),
        ({"layer": 7}, "was not recorded"),
        ({"site": "embed"}, "was not recorded"),
        ({"layer": 0, "size": 0}, "size=0"),
        ({"layer": 0, "seed": -1}, "seed=-1"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_batch(corpus, arguments, said):
    with pytest.raises(UsageError, match=said):
        corpus.batches(**arguments)
