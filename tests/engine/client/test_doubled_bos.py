"""Every block and job warns once of prompts that begin with two BOS tokens, and of no others."""

import warnings

import pytest

import lensvllm
from tests.support.fleet import MIXTRAL_HERE
from tests.support.truth import generate


def in_block(block):
    def run(llm, prompts, store):
        with block(llm):
            generate(llm, prompts, 1)

    return run


CALLS = {
    "capture": in_block(lensvllm.capture),
    "intervene": in_block(lensvllm.intervene),
    "activation_ranges": in_block(lensvllm.activation_ranges),
    "collect": lambda llm, prompts, store: lensvllm.collect(llm, prompts, store, progress=False),
    "check": lambda llm, prompts, _: lensvllm.check(llm, prompts, max_tokens=1),
    "patching_sweep": lambda llm, prompts, _: lensvllm.patching_sweep(
        llm, *prompts, (77, 78), layers=0, progress=False
    ),
    "knock_out": lambda llm, prompts, _: lensvllm.knock_out(
        llm, {"a": {0: [1]}}, {"a": prompts}, controls=1, progress=False
    ),
    "batch_sensitivity": lambda llm, prompts, _: lensvllm.batch_sensitivity(
        llm, prompts[0], (1, 2), max_tokens=1, sites="embed"
    ),
}


def warned(name, llm, count, store):
    prompts = ["<|endoftext|>" * count + f"The capital of {one} is" for one in ("France", "Japan")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        CALLS[name](llm, prompts, store)
    return [one for one in caught if one.category is lensvllm.LensWarning]


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.parametrize("name", CALLS)
def test_two_bos_tokens_give_one_warning_at_the_users_line(llm, name, tmp_path):
    (warning,) = warned(name, llm, 2, tmp_path / "store")
    assert "two BOS tokens (id 0)" in str(warning.message)
    assert "/tests/" in warning.filename


@pytest.mark.engine(MIXTRAL_HERE)
def test_one_bos_token_gives_none(llm):
    assert warned("capture", llm, 1, None) == []
