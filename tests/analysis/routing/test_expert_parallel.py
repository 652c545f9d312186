import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from lensvllm.errors import UsageError

# The experts' loads are 5, 4, 3, 0 in layer 1 and 3, 2, 4, 3 in layer 3.
BY_LAYER = xr.DataArray(
    [[0, 0, 0, 1], [1, 1, 1, 1], [0, 1, 1, 1]], {"moe_layer": [3, 2, 1]}, ("moe_layer", "expert")
)


@pytest.mark.parametrize(
    ("options", "loads"),
    [
        ({"ranks": 2}, [[9, 3], [5, 7]]),
        ({"ranks": 3}, [[9, 3, 0], [5, 4, 3]]),
        ({"ranks": 2, "placement": "round_robin"}, [[8, 4], [7, 5]]),
        ({"placement": [0, 1, 1, 0]}, [[5, 7], [6, 6]]),
        ({"placement": [[0, 1, 1, 1], [0, 0, 0, 1]]}, [[5, 7], [9, 3]]),
        ({"placement": BY_LAYER}, [[5, 7], [9, 3]]),
        ({"placement": {0: [0, 1], 1: [0, 2, 3]}}, [[6.5, 5.5], [3.5, 8.5]]),
    ],
)
def test_rank_loads_match_the_hand_count(small, options, loads):
    assert small.experts.rank_load(**options).values.tolist() == loads


def test_balancedness_sums_over_layers_before_it_divides(small):
    assert small.experts.balancedness(ranks=2) == (6 + 6) / (9 + 7)
    assert small.experts.balancedness(ranks=1) == 1


def test_random_routing_is_as_balanced_as_noise_states(uniform):
    assert uniform.experts.balancedness(4) > 0.99
    result = uniform.experts.balancedness(4, by="position")
    assert_allclose(1 - result.mean(), 1 - result.noise.mean(), 0.1)


def test_many_groups_in_one_block_keep_their_own_loads(uniform):
    loads = uniform.experts.rank_load(4, by="position")
    counts = uniform.experts.counts(by="position").values
    assert np.array_equal(loads, counts.reshape(500, 3, 4, 4).sum(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "as in ranks=8"),
        ({"ranks": 0}, "at least 1"),
        ({"ranks": 17}, "more than the 16 experts"),
        ({"ranks": 2, "placement": "roundrobin"}, "Did you mean 'round_robin'"),
        ({"placement": [0, 1]}, r"shape \(16,\) or \(3, 16\)"),
        ({"ranks": 2, "placement": [2] * 16}, "from 0 to 1"),
        ({"placement": {0: range(15)}}, r"experts \[15\] on no rank"),
        ({"placement": {0: 1}}, "a list of experts"),
        ({"placement": {1: range(16)}}, "number the ranks 0 to 0"),
    ],
)
def test_a_bad_placement_says_what_is_wrong(uniform, options, message):
    with pytest.raises(UsageError, match=message):
        uniform.experts.rank_load(**options)
