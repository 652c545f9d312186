"""The main promise: every row is there, and equals what Transformers computes."""

import pytest

from lensvllm import capture
from tests.support.fleet import GRANITE, LLAMAS, MIXTRAL_HERE, MIXTRALS, SMOLLM
from tests.support.truth import PROMPTS, assert_matches, generate, greedy


@pytest.mark.engine(*MIXTRALS, MIXTRAL_HERE, GRANITE)
def test_moe_matches_transformers_on_an_engine_that_was_already_used(llm, engine):
    generate(llm, max_tokens=2)
    with capture(llm, sites=["embed", "resid_post", "router"]) as trace:
        outputs = generate(llm, max_tokens=16)
    assert len(trace.dataset.data_vars) == 5
    assert list(trace.requests.rows) == [len(o.prompt_token_ids) + 15 for o in outputs]
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(*LLAMAS, SMOLLM)
def test_dense_model_matches_transformers_on_an_engine_that_was_already_used(llm, engine):
    generate(llm, max_tokens=2)
    with capture(llm, sites=["embed", "resid_post"]) as trace:
        outputs = generate(llm, max_tokens=16)
    assert len(trace.dataset.data_vars) == 2
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(*MIXTRALS)
def test_requests_are_numbered_across_generate_and_chat_calls(llm, engine):
    with capture(llm) as trace:
        outputs = generate(llm, PROMPTS[:2], 3)
        assert len(trace) == 2
        outputs += llm.chat([{"role": "user", "content": "Hello"}], greedy(2), use_tqdm=False)
        outputs += generate(llm, PROMPTS[2], 1)
    assert list(trace.requests.prompt_index) == [0, 1, 2, 3]
    assert list(trace.requests.output) == [output.outputs[0].text for output in outputs]
    assert trace.requests.prompt[0] == PROMPTS[0]
    assert trace.complete
    assert_matches(trace, outputs, engine.path)
