import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from lensvllm.analysis import shares
from lensvllm.errors import UsageError
from lensvllm.plan.routing import RoutingRule
from tests.support.traces import request, write_trace


def test_shares_match_the_hand_count_and_one_prompt_has_no_interval(small):
    result = small.experts.specialization("domain").sel(moe_layer=1, domain="x")
    assert result.specialization.values.tolist() == [0.75, 0.75, 0.5, 0]
    assert result.lift.values.tolist() == [1.5, 1.5, 1, 0]
    assert result.contrast.values.tolist() == [-0.25, 0.25, 0, 0]
    assert result.prompts == 1
    assert result.low.isnull().all()


@pytest.mark.parametrize("prompts", [3, 8, 40])
def test_intervals_cover_chance_as_often_as_stated_under_random_routing(tmp_path, prompts):
    rule = RoutingRule(32, 8)
    ids, _ = rule.choose(np.random.default_rng(0).standard_normal((prompts * 50, 40, 32)))
    requests = [request("a" * 50, prompt_index=i) for i in range(prompts)]
    trace = write_trace(tmp_path / "t", requests, {"expert_ids": ids}, rule=rule)
    result = trace.experts.specialization("generated")
    covered = (result.low <= result.chance) & (result.chance <= result.high)
    assert covered.mean() == pytest.approx(0.95, abs=0.025)


def test_contrast_intervals_cover_zero_as_often_as_stated_under_random_routing(tmp_path):
    rule = RoutingRule(32, 8)
    ids, _ = rule.choose(np.random.default_rng(0).standard_normal((24 * 50, 40, 32)))
    requests = [request("a" * 50, prompt_index=i) for i in range(24)]
    trace = write_trace(tmp_path / "t", requests, {"expert_ids": ids}, rule=rule)
    result = trace.label(domain=list("abc") * 8).experts.specialization("domain")
    covered = (result.contrast_low <= 0) & (result.contrast_high >= 0)
    assert covered.mean() == pytest.approx(0.95, abs=0.025)


def test_contrast_ignores_combinations_without_rows_and_needs_a_second_group(small):
    result = small.experts.specialization(["domain", "generated"]).sel(moe_layer=1, expert=0)
    assert_allclose(result.contrast, [[1 - 0.5, 0 - 1], [1 - 0.5, np.nan]])
    assert small.experts.specialization("special").contrast.isnull().all()


def test_prompts_are_resampled_and_not_their_tokens_or_samples(tmp_path):
    # Ten prompts, each of 5 samples of 20 tokens that all go to one expert.
    requests = [request("a" * 20, prompt_index=i // 5, sample=i % 5) for i in range(50)]
    ids = np.repeat(np.arange(10) % 2, 100).reshape(-1, 1, 1)
    trace = write_trace(tmp_path / "t", requests, {"expert_ids": ids}, rule=RoutingRule(2, 1))
    result = trace.experts.specialization("generated", resamples=20_000).isel(expert=0).squeeze()
    # A binomial of 10 has its 2.5% points at 2 and 8; Student's t for 9 degrees is 2.262.
    half = 0.3 * np.sqrt(10 / 9) * 2.262 / 1.960
    assert_allclose([result.low, result.high], [0.5 - half, 0.5 + half], atol=1e-3)
    assert result.prompts == 10


def test_bundling_many_prompts_keeps_the_shares_and_the_width(uniform, monkeypatch):
    exact = uniform.experts.specialization("generated")
    monkeypatch.setattr(shares, "MOST_BUNDLES", 20)
    bundled = uniform.experts.specialization("generated")
    assert_allclose(bundled.specialization, uniform.experts.utilization("generated"))
    assert bundled.prompts == 40
    assert (bundled.low != exact.low).any()
    assert_allclose((bundled.high - bundled.low).mean(), (exact.high - exact.low).mean(), 0.1)


def test_the_seed_fixes_the_intervals(uniform):
    first, again, other = (uniform.experts.specialization("domain", seed=s) for s in (0, 0, 1))
    xr.testing.assert_identical(first, again)
    assert (first.low != other.low).any()


def test_a_row_coordinate_can_split_prompts_between_groups(uniform):
    result = uniform.experts.specialization(["domain", "token_text"], resamples=50)
    assert_allclose(result.specialization, uniform.experts.utilization(["domain", "token_text"]))
    assert (result.prompts == 20).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs by="),
        ({"by": "domain", "confidence": 95}, "between 0 and 1"),
        ({"by": "domain", "resamples": 0}, "at least 20"),
        ({"by": "domain", "resamples": 10**9}, "fewer groups or resamples"),
    ],
)
def test_bad_arguments_say_what_to_do(uniform, options, message):
    with pytest.raises(UsageError, match=message):
        uniform.experts.specialization(**options)
