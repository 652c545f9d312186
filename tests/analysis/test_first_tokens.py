"""A sum that outlying first tokens can decide warns, and the fix that it names is silent."""

import warnings

import numpy as np
import pytest

from lensvllm import LensWarning
from tests.support.traces import random_sites, request, write_trace

pytestmark = pytest.mark.filterwarnings("error::lensvllm.LensWarning")

ONES = np.ones(64)
SUMS = {
    "pool": lambda trace: trace.pool(),
    "pca": lambda trace: trace.activations.pca(1),
    "norms": lambda trace: trace.activations.norms(by="request"),
    "project": lambda trace: trace.activations.project(ONES, 1, by="request"),
    "layer_similarity": lambda trace: trace.activations.layer_similarity(center=True),
    "outlier_channels": lambda trace: trace.activations.outlier_channels(),
}


def with_sink(folder, times, length=20):
    """In layer 1 alone, first tokens are ``times`` as long as the others."""
    values = random_sites(3 * length, hidden=64)["resid_post"]
    values /= np.linalg.norm(values, axis=-1, keepdims=True)
    values[::length, 1] *= times
    requests = [request("a" * length, prompt_index=n) for n in range(3)]
    return write_trace(folder / f"{times}-{length}", requests, {"resid_post": values})


@pytest.mark.parametrize("name", SUMS)
def test_each_sum_warns_once_and_not_without_first_tokens_or_a_sink(name, tmp_path):
    trace = with_sink(tmp_path, 40)
    with pytest.warns(LensWarning, match="First tokens can decide .* layer 1, .* 40 times") as said:
        SUMS[name](trace)
    assert [warning.filename for warning in said] == [__file__]
    SUMS[name](trace.select(position=slice(1, None)))
    SUMS[name](with_sink(tmp_path, 3))


def test_what_does_not_add_long_vectors_to_short_ones_is_silent(tmp_path):
    trace = with_sink(tmp_path, 40)
    with warnings.catch_warnings(record=True, action="always") as said:
        trace.pool(how="last")
        trace.select(layer=[0, 2]).pool()
        trace.select(position=0).pool()
        trace.activations.norms(by="position")
        trace.activations.pca(1, normalize=True)
        trace.activations.project(ONES, by="request", cosine=True)
        trace.activations.layer_similarity()
    assert said == []


def test_long_requests_outweigh_a_first_token_in_a_mean_and_not_in_a_variance(tmp_path):
    trace = with_sink(tmp_path, 40, length=400)
    trace.pool()
    with pytest.warns(LensWarning, match="First tokens can decide the components"):
        trace.activations.pca(1)
