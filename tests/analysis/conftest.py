"""Two traces: one small enough to work by hand, and one with uniformly random routing."""

import numpy as np
import pytest

from lensvllm.analysis.rows import blockwise
from lensvllm.plan.routing import RoutingRule
from lensvllm.store import snapshot
from tests.support.traces import random_sites, request, row_count, write_trace

# Rows "a b a c | a b", MoE layers 1 and 3, top 2 of 4 experts.
IDS = [
    [[0, 1], [2, 3]],
    [[0, 2], [2, 0]],
    [[0, 1], [3, 2]],
    [[1, 2], [0, 1]],
    [[1, 0], [0, 1]],
    [[2, 0], [2, 3]],
]
FIRST_WEIGHTS = [0.75, 0.6, 0.9, 0.8, 0.7, 0.55]


@pytest.fixture(params=["one block", "blocks of 2"])
def any_blocks(request, monkeypatch):
    if request.param != "one block":
        monkeypatch.setattr(blockwise, "LONGEST_BLOCK", 2)
        monkeypatch.setattr(snapshot, "_LONGEST_BLOCK", 2)


@pytest.fixture(scope="session")
def _small(tmp_path_factory):
    first = np.array(FIRST_WEIGHTS)
    weights = np.repeat(np.stack([first, 1 - first], -1)[:, None], 2, 1)
    # The chosen two share 0.98 of the softmax, and the other two have 0.01 each.
    softmax = np.full((6, 2, 4), 0.01)
    np.put_along_axis(softmax, np.array(IDS), 0.98 * weights, -1)
    sites = {
        "router_logits": np.log(softmax),
        "expert_ids": np.array(IDS),
        "expert_weights": weights,
    }
    requests = [request("aba", "cd"), request("ab", prompt_index=1)]
    path = tmp_path_factory.mktemp("small") / "trace.zarr"
    trace = write_trace(path, requests, sites, rule=RoutingRule(4, 2), moe_layers=[1, 3])
    return trace.label(domain=["x", "y"])


@pytest.fixture
def small(_small, any_blocks):
    """Read-only. Request 0 is "aba" then "cd", with domain x; request 1 is "ab", with domain y."""
    return _small.select()


@pytest.fixture(scope="session")
def uniform(tmp_path_factory):
    """Read-only. 20,000 rows, so three blocks; 3 layers; top 4 of 16 experts; domains a and b."""
    random, rule = np.random.default_rng(1), RoutingRule(16, 4)
    requests = [request(random.integers(97, 107, 500), prompt_index=i) for i in range(40)]
    sites = random_sites(sum(map(row_count, requests)), hidden=16, rule=rule)
    path = tmp_path_factory.mktemp("uniform") / "trace.zarr"
    return write_trace(path, requests, sites, rule=rule).label(domain=["a", "b"] * 20)
