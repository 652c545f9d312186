import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose

from lensvllm.errors import UsageError


def test_coactivation_matches_the_hand_count_and_is_not_symmetric(small):
    expected = [[nan, 3 / 5, 2 / 5, 0], [3 / 4, nan, 1 / 4, 0], [2 / 3, 1 / 3, nan, 0], [nan] * 4]
    assert_allclose(small.experts.coactivation(layer=1), expected)
    assert_allclose(small.experts.coactivation().sel(moe_layer=1), expected)
    assert_allclose(small.experts.coactivation(3).sel(expert=3), [0, 0, 1, nan])


def test_transitions_match_the_hand_count_and_name_the_next_layer(small):
    result = small.experts.transitions(layer=1)
    assert result.next_layer == 3
    assert_allclose(result.sel(expert=0), [2 / 5, 1 / 5, 4 / 5, 3 / 5])
    assert_allclose(small.experts.transitions(1, first=True).sel(expert=0), [0, 0, 2 / 3, 1 / 3])
    assert_allclose(small.experts.transitions(3, to=1).sel(expert=1), [1 / 2, 1, 1 / 2, 0])


def test_repetition_matches_the_hand_count_and_never_spans_two_requests(small):
    result = small.experts.repetition()
    assert result.tokens == 4
    assert_allclose(result.first_expert, [2 / 4, 1 / 4])
    assert_allclose(result.any_expert, [1, 2 / 4])


def test_rows_that_only_a_selection_made_neighbours_are_not_consecutive(small):
    result = small.select(position=[0, 2, 3]).experts.repetition()
    assert result.tokens == 1
    assert result.any_expert.values.tolist() == [1, 0]
    with pytest.raises(UsageError, match="no two such rows"):
        small.select(position=[0, 2]).experts.repetition()


def test_successive_positions_of_two_requests_are_not_consecutive(small):
    with pytest.raises(UsageError, match="no two such rows"):
        small.select(where=np.isin(np.arange(6), [0, 5])).experts.repetition()


def test_a_pair_across_two_groups_counts_for_neither(small):
    result = small.experts.repetition(by="generated")
    assert result.tokens.values.tolist() == [3, 0]
    assert_allclose(result.first_expert.sel(moe_layer=1), [2 / 3, nan])


def test_random_routing_is_at_every_chance_level(uniform):
    experts, repetition = uniform.experts, uniform.experts.repetition()
    for result, chance in [
        (experts.coactivation(), 3 / 15),
        (experts.transitions(), 4 / 16),
        (experts.transitions(first=True), 1 / 16),
        (repetition.first_expert, 1 / 16),
        (repetition.any_expert, 1 - 495 / 1820),
    ]:
        assert result.chance == pytest.approx(chance)
        assert np.nanmax(abs(result - chance)) < 0.03


def test_the_last_layer_has_no_transitions(uniform):
    with pytest.raises(UsageError, match="Give an earlier layer"):
        uniform.experts.transitions(layer=-1)
