"""Patterns of several requests and layers, and heads' scores, against Transformers' attention."""

import numpy as np
import pytest
import torch

from lensvllm import capture
from tests.support.fleet import LLAMA, MIXTRAL, TP
from tests.support.truth import generate, reference
from tests.views import cases

PROMPTS = [[50, 60, 70, 50, 60, 50, 80], [90, 90, 91]]
KEYS = {
    "previous_token": lambda ids, query, key: key == query - 1,
    "first_token": lambda ids, query, key: key == 0 < query,
    "duplicate_token": lambda ids, query, key: key < query and ids[key] == ids[query],
    "induction": lambda ids, query, key: key > 0 and ids[key - 1] == ids[query],
}


@pytest.mark.engine(LLAMA, MIXTRAL, TP)
def test_patterns_and_scores_are_those_of_transformers(llm, engine, monkeypatch):
    monkeypatch.setattr("lensvllm.analysis.activations.head_scores._CELLS_AT_ONCE", 4 * 7 * 3)
    with capture(llm, sites=["q", "k"]) as trace:
        generate(llm, [{"prompt_token_ids": ids} for ids in PROMPTS], 1)
    with torch.no_grad():
        runs = [
            reference(engine.path)(torch.tensor([ids]), output_attentions=True) for ids in PROMPTS
        ]
    truth = [torch.cat(run.attentions).numpy() for run in runs]
    found = trace.attention(None, [3, 1])
    assert found.dims == ("request", "layer", "head", "query", "key")
    np.testing.assert_allclose(found[0], truth[0][[1, 3]], atol=1e-4)
    np.testing.assert_allclose(found[1, :, :, :3, :3], truth[1][[1, 3]], atol=1e-4)
    assert found[1, :, :, 3:].isnull().all()
    last = trace.attention([0, 1], 2, head=1, positions=-1)
    assert (last.dims, last["query"].values.tolist()) == (("request", "query", "key"), [2, 6])
    np.testing.assert_allclose(last[1, 0, :3], truth[1][2, 1, 2], atol=1e-4)
    scores = trace.head_scores()
    for name, is_key in KEYS.items():
        sums = [
            weights[:, :, query, keys].sum(-1)
            for ids, weights in zip(PROMPTS, truth, strict=True)
            for query in range(len(ids))
            if (keys := [key for key in range(query + 1) if is_key(ids, query, key)])
        ]
        np.testing.assert_allclose(scores[name], np.mean(sums, 0), atol=1e-4, err_msg=name)


def test_an_even_head_scores_chance_and_a_previous_token_head_one(tmp_path):
    scores = cases.by_hand(tmp_path / "t", cases.INNER).head_scores()
    np.testing.assert_allclose(scores.previous_token.sel(head=1)[:2], 1, atol=1e-6)
    for values in scores.values():
        np.testing.assert_allclose(values.sel(head=0), values.chance, atol=1e-6)
