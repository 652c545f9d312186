"""Routing rules, against cases worked by hand."""

import numpy as np
import pytest

from lensvllm.plan.routing import RoutingRule, heaviest_first


def test_bias_and_groups_choose_the_experts_but_do_not_weigh_them():
    scores = np.array([0.9, 0.1, 0.6, 0.5, 0.3, 0.2])
    # With the bias the groups rate 1.0, 1.1 and 1.2, so the best single expert is out.
    rule = RoutingRule(6, 2, "sigmoid", True, 2.5, 3, 2, bias=(0, 0, 0, 0, 0, 0.7))
    ids, weights = rule.choose(np.log(scores / (1 - scores)))
    assert ids.tolist() == [2, 5]
    assert weights == pytest.approx([2.5 * 0.6 / 0.8, 2.5 * 0.2 / 0.8])


def test_equal_weights_are_ordered_by_id():
    ids, weights = heaviest_first(np.array([7, 2, 5]), np.array([0.25, 0.25, 0.5]))
    assert (ids.tolist(), weights.tolist()) == ([5, 2, 7], [0.5, 0.25, 0.25])
