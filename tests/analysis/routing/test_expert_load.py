import numpy as np
import pytest
from numpy.testing import assert_allclose

from lensvllm.errors import DamagedStoreError, UsageError
from lensvllm.plan.routing import RoutingRule
from tests.support.traces import random_trace, request, write_trace


def test_counts_match_the_hand_count_under_real_layer_numbers(small):
    counts = small.experts.counts()
    assert counts.dims == ("moe_layer", "expert")
    assert counts.dtype.kind == "i"
    assert counts.moe_layer.values.tolist() == [1, 3]
    assert counts.values.tolist() == [[5, 4, 3, 0], [3, 2, 4, 3]]
    assert counts.chance == 3


def test_weighted_counts_add_the_weights(small):
    counts = small.experts.counts(weighted=True).sel(moe_layer=1)
    assert_allclose(counts, [3.0, 1.85, 1.15, 0], 1e-6)
    assert_allclose(small.experts.utilization(weighted=True).sel(moe_layer=1), counts / 6, 1e-6)


def test_utilization_is_a_share_of_the_group_s_own_tokens(small):
    shares = small.experts.utilization(by="domain").sel(moe_layer=1)
    assert shares.values.tolist() == [[0.75, 0.75, 0.5, 0], [1, 0.5, 0.5, 0]]
    assert shares.tokens.values.tolist() == [4, 2]


def test_dead_and_overloaded_experts_are_listed(small):
    assert small.experts.dead()[["moe_layer", "expert"]].values.tolist() == [[1, 3]]
    assert small.experts.dead(below=0.7).expert.tolist() == [3, 1]
    busy = small.experts.overloaded(by="domain")
    assert busy[["domain", "moe_layer", "expert", "lift"]].values.tolist() == [["y", 1, 0, 2.0]]
    assert busy.attrs["chance"] == 0.5


def test_a_combination_without_rows_has_no_dead_experts(small):
    dead = small.experts.dead(by=["domain", "generated"])
    assert len(dead.query("domain == 'x' and generated")) == 4
    assert dead.query("domain == 'y' and generated").empty


def test_max_violation_matches_the_hand_count(small):
    assert_allclose(small.experts.max_violation(), [2 / 3, 1 / 3])


@pytest.mark.parametrize(("weighted", "chance"), [(False, 4 / 16), (True, 1 / 16)])
def test_random_routing_has_utilization_at_chance(uniform, weighted, chance):
    shares = uniform.experts.utilization(weighted=weighted)
    assert shares.chance == chance
    assert_allclose(shares, chance, rtol=0.06)


def test_random_routing_has_no_dead_or_overloaded_expert(uniform):
    assert uniform.experts.dead(below=0.9).empty
    assert uniform.experts.overloaded(above=1.1).empty


def test_random_routing_has_the_max_violation_that_noise_states(uniform):
    violation = uniform.experts.max_violation(by="request")
    assert violation.mean() == pytest.approx(violation.noise.mean(), rel=0.1)


def test_an_id_out_of_range_is_an_error_and_not_a_count_in_the_next_layer(tmp_path):
    sites = {"expert_ids": np.array([[[4], [0]]])}
    trace = write_trace(tmp_path / "t", [request("a")], sites, rule=RoutingRule(4, 1))
    with pytest.raises(DamagedStoreError, match="experts are 0 to 3"):
        trace.experts.counts()


def test_a_dense_model_is_told_what_to_use(tmp_path):
    with pytest.raises(UsageError, match=r"dense model has no experts: use trace\.activations"):
        random_trace(tmp_path / "t", ["ab"], rule=None).experts.utilization()


def test_an_unrecorded_site_is_named_with_the_capture_that_has_it(tmp_path):
    sites = {"expert_ids": np.zeros((1, 1, 1), int)}
    trace = write_trace(tmp_path / "t", [request("a")], sites, rule=RoutingRule(4, 1))
    with pytest.raises(UsageError, match=r"sites=\['expert_ids', 'expert_weights'\]"):
        trace.experts.counts(weighted=True)


def test_a_trace_without_rows_says_how_to_get_some(tmp_path):
    with pytest.raises(UsageError, match="needs rows"):
        random_trace(tmp_path / "t", []).experts.counts()


def test_a_second_name_in_place_of_weighted_is_refused(small):
    with pytest.raises(UsageError, match=r"by=\[\.\.\.\]"):
        small.experts.counts("domain", "role")
