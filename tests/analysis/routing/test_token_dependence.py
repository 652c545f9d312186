"""How much of routing the token explains, against an analysis of variance by hand."""

import numpy as np
import pandas as pd
import pytest

from lensvllm import LensError, capture
from lensvllm.plan.routing import RoutingRule
from lensvllm.reference import reference_sites
from tests.support.fleet import MIXTRAL_HERE, TP
from tests.support.traces import request, write_trace
from tests.support.truth import greedy, reference

RULE = RoutingRule(8, 2)


def routed(store, prompts, copies=1):
    """Layer 0 goes by the token, layer 1 by half, and layer 2 by nothing."""
    random, tokens = np.random.default_rng(1), np.concatenate(prompts)
    own, noise = random.normal(size=(256, 8))[tokens], random.normal(size=(len(tokens), 8))
    ids = np.tile(RULE.choose(np.stack([own, own + noise, noise], 1))[0], (copies, 1, 1))
    requests = [request(one, prompt_index=n) for n, one in enumerate(list(prompts) * copies)]
    return write_trace(store, requests, {"expert_ids": ids}, rule=RULE), ids


def by_hand(tokens, ids):
    table = pd.DataFrame(np.eye(ids.max() + 1)[ids].sum(1))[
        pd.Series(tokens).duplicated(keep=False)
    ]
    groups = table.groupby(tokens[table.index])
    within = ((table - groups.transform("mean")) ** 2).sum().sum() / (len(table) - groups.ngroups)
    return 1 - within / table.var().sum()


def test_it_is_one_by_token_zero_by_chance_and_blind_to_repeated_prompts(tmp_path, monkeypatch):
    prompts = np.random.default_rng(0).integers(0, 250, (20, 30))
    prompts[:, 0] = np.arange(20)
    trace, ids = routed(tmp_path / "once", prompts)
    found = trace.experts.token_dependence()
    truth = [by_hand(prompts.ravel(), ids[:, layer]) for layer in range(3)]
    np.testing.assert_allclose(found, truth)
    assert (found[0], found.chance) == (1, 0)
    assert abs(found[2]) < 0.05 < 0.15 < found[1] < 0.6
    monkeypatch.setattr("lensvllm.analysis.arguments.MOST_CELLS", 2000)
    np.testing.assert_allclose(
        routed(tmp_path / "thrice", prompts, 3)[0].experts.token_dependence(), truth
    )
    halves = trace.label(late=np.arange(20) >= 10).experts.token_dependence(by="late")
    assert float(halves[1, 1]) == pytest.approx(by_hand(prompts[10:].ravel(), ids[300:, 1]))


@pytest.mark.engine(MIXTRAL_HERE, TP)
def test_a_captured_measure_is_that_of_transformers_routing(llm, engine):
    prompts = np.random.default_rng(0).integers(40, 60, (6, 20))
    prompts[:, 0] = np.arange(40, 46)
    with capture(llm, sites="expert_ids", tokens="prompt") as trace:
        llm.generate([{"prompt_token_ids": ids} for ids in prompts.tolist()], greedy(1))
    model = reference(engine.path)
    ids = np.concatenate([reference_sites(model, one)["expert_ids"] for one in prompts])
    truth = [by_hand(prompts.ravel(), own) for own in ids.swapaxes(0, 1)]
    assert 0.05 < np.mean(truth) < 0.95
    np.testing.assert_allclose(trace.experts.token_dependence(), truth)


def test_without_a_token_in_two_contexts_it_is_refused(tmp_path):
    with pytest.raises(LensError, match="two contexts"):
        routed(tmp_path / "t", [[1, 2, 3]], 4)[0].experts.token_dependence()
