import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lensvllm.errors import UsageError
from lensvllm.plan.routing import RoutingRule
from tests.support.traces import request, write_trace


def one_token(path, rule, logits, ids):
    sites = {"router_logits": np.array([[logits]]), "expert_ids": np.array([[ids]])}
    return write_trace(path, [request("a")], sites, rule=rule).experts


def test_softmax_scores_entropy_and_margin_match_the_hand_values(small):
    row = {"token": 0, "moe_layer": 0}
    shares = [0.735, 0.245, 0.01, 0.01]
    assert_allclose(small.experts.scores()[row], shares, 1e-6)
    assert_allclose(small.experts.entropy()[row], -sum(p * math.log(p) for p in shares), 1e-6)
    seconds = 0.98 * np.array([0.25, 0.4, 0.1, 0.2, 0.3, 0.45])
    assert_allclose(small.experts.margin().sel(moe_layer=3), seconds - 0.01, 1e-5)


def test_measures_by_token_are_lazy_and_keep_the_rows_coordinates(small):
    for result in (small.experts.scores(), small.experts.entropy(), small.experts.margin()):
        assert result.chunks
        assert result.token_text.values.tolist() == list("abacab")


def test_bias_and_groups_decide_the_choice_but_not_the_raw_scores(tmp_path):
    sigmoids = np.array([0.9, 0.1, 0.2, 0.5, 0.4, 0.3])
    # The groups rate 0.9 + 0.2 and (0.3 + 0.4) + 0.5, so the best expert of all is left out.
    rule = RoutingRule(6, 2, "sigmoid", groups=2, top_groups=1, bias=(0, 0, 0, 0, 0, 0.4))
    experts = one_token(tmp_path / "t", rule, np.log(sigmoids / (1 - sigmoids)), [3, 5])
    assert_allclose(experts.scores().squeeze(), [-np.inf] * 3 + [0.5, 0.4, 0.7], 1e-6)
    assert_allclose(experts.scores(raw=True).squeeze(), sigmoids, 1e-6)
    assert_allclose(experts.margin(), 0.1, 1e-5)
    assert_allclose(experts.balance_loss(), 6 * 0.5 / 2.4, 1e-6)
    assert experts.agreement() == 1


@pytest.mark.parametrize(("ids", "agreement"), [([0, 1], 1), ([0, 2], 1), ([0, 3], 0), ([1, 2], 0)])
def test_agreement_allows_a_tie_and_nothing_else(tmp_path, ids, agreement):
    experts = one_token(tmp_path / "t", RoutingRule(4, 2), [2.0, 1.0, 1.0, 0.999], ids)
    assert experts.agreement() == agreement
    assert experts.margin() == 0


def test_the_top_scores_are_the_recorded_experts(uniform):
    part = uniform.select(moe_layer=[0, 2], domain="a")
    top = np.argsort(-part.experts.scores().values, -1)[..., :4]
    assert np.array_equal(top, part.dataset.expert_ids)


def test_balance_loss_matches_the_hand_value(small):
    # In domain y, layer 1, the first choices are experts 1 and 2.
    means = (0.98 * 0.7 + 0.01) / 2, (0.01 + 0.98 * 0.55) / 2
    loss = small.experts.balance_loss(by="domain").sel(domain="y", moe_layer=1)
    assert_allclose(loss, 4 * (0.5 * means[0] + 0.5 * means[1]), 1e-6)


def test_random_routing_has_a_balance_loss_of_one(uniform):
    loss = uniform.experts.balance_loss()
    assert_allclose(loss, loss.chance, atol=0.002)


def test_a_router_with_no_preference_is_at_the_chance_levels(tmp_path):
    experts = one_token(tmp_path / "t", RoutingRule(4, 2), [3.0] * 4, [0, 1])
    for result in (experts.scores(), experts.entropy(), experts.margin()):
        assert_allclose(result, result.chance)


def test_a_certain_router_has_no_entropy_and_one_with_no_rival_an_infinite_margin(tmp_path):
    experts = one_token(tmp_path / "t", RoutingRule(2, 2), [1e4, 0.0], [0, 1])
    assert experts.entropy() == 0
    assert experts.margin() == np.inf


@pytest.mark.parametrize("name", ["scores", "entropy", "margin", "balance_loss", "agreement"])
def test_an_unknown_rule_is_refused_and_not_taken_for_softmax(tmp_path, name):
    experts = one_token(tmp_path / "t", RoutingRule(2, 1, "unknown"), [1.0, 0.0], [0])
    with pytest.raises(UsageError, match="unknown for MoE layers 0"):
        getattr(experts, name)()
