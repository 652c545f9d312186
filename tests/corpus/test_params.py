"""Sampling settings on their way into a store, and when ``collect`` holds them against it."""

import json

import numpy as np
import pytest

from lensvllm import LensWarning, capture, collect
from lensvllm.errors import UsageError
from tests.support.checkpoints import checkpoint
from tests.support.fleet import ADAPTED, LLAMA, LLAMAS, MIXTRAL, POOLING
from tests.support.truth import PROMPTS, assert_values, greedy

QUIET = {"layers": 1, "progress": False}


def choosing(*words):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    choice = StructuredOutputsParams(choice=list(words))
    return SamplingParams(temperature=0, max_tokens=8, structured_outputs=choice, bad_words=["z"])


@pytest.mark.engine(LLAMA, LLAMAS[2])
def test_collect_resumes_with_params_that_vllm_has_rewritten(llm, tmp_path):
    params = choosing("yes", 'n"o')
    collect(llm, ["a"], tmp_path / "t", params=params, **QUIET)
    root = json.loads((tmp_path / "t/zarr.json").read_text())["consolidated_metadata"]["metadata"]
    # Release 0.1.0 keeps the choice as it was given, too.
    assert root["corpus"]["attributes"]["params"]["structured_outputs"]["choice"] == ["yes", 'n"o']
    llm.generate("x", params, use_tqdm=False)
    assert params.structured_outputs.choice is None
    collect(llm, ["a", "b"], tmp_path / "t", params=params, **QUIET)
    trace = collect(llm, ["a", "b", "c"], tmp_path / "t", params=choosing("yes", 'n"o'), **QUIET)
    assert [output in ("yes", 'n"o') for output in trace.requests.output] == [True] * 3
    assert '"yes"' in json.loads(trace.requests.settings[0])["structured_outputs"]["grammar"]
    with pytest.raises(UsageError, match="Cannot resume"):
        collect(llm, ["a", "b", "c"], tmp_path / "t", params=choosing("yes", "no"), **QUIET)


@pytest.mark.engine(LLAMAS[1])
def test_collect_resumes_with_ids_that_vllm_has_made_an_array(llm, tmp_path):
    params, prompt = greedy(1, prompt_logprob_token_ids=[[5, 6], [7]]), [10, 11, 12]
    collect(llm, [prompt], tmp_path / "t", params=params, **QUIET)
    llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    assert isinstance(params.prompt_logprob_token_ids, np.ndarray)
    trace = collect(llm, [prompt] * 2, tmp_path / "t", params=params, **QUIET)
    stored = [json.loads(text)["prompt_logprob_token_ids"] for text in trace.requests.settings]
    assert stored == [[[5, 6], [7, -1]]] * 2


@pytest.mark.engine(LLAMA)
def test_settings_are_stored_exactly(llm, tmp_path):
    seeds = [2**63 - 1, -(2**63), -2, -1, None]
    params = [greedy(1, temperature=0.7, seed=seed) for seed in seeds]
    params.append(greedy(np.int64(2), logit_bias={np.int64(5): np.float32(0.5)}))
    with capture(llm, **QUIET) as trace:
        llm.generate(["a"] * 6, params, use_tqdm=False)
    settings = list(map(json.loads, trace.requests.settings))
    # vLLM itself reads a seed of -1 as none.
    assert trace.requests.seed.tolist() == [*seeds[:3], -1, -1, -1]
    assert [one["seed"] for one in settings] == [*seeds[:3], None, None, None]
    assert trace.requests.temperature[0] == 0.7
    assert (settings[5]["max_tokens"], settings[5]["logit_bias"]) == (2, {"5": 0.5})
    collected = collect(llm, ["a"], tmp_path / "t", params=params[5], **QUIET)
    assert json.loads(collected.requests.settings[0]) == settings[5]


@pytest.mark.engine(MIXTRAL, LLAMAS[1])
def test_a_number_that_a_store_cannot_hold_is_refused_and_the_engine_lives(llm, tmp_path):
    with capture(llm, **QUIET) as trace:
        for settings in ({"seed": 2**64 - 1}, {"seed": 2**63 - 1, "n": 2}, {"top_k": 2**63}):
            params = greedy(1, temperature=1, **settings)
            with pytest.raises(UsageError, match="cannot be stored"):
                llm.generate("a", params, use_tqdm=False)
        llm.generate("b", greedy(1, temperature=1, seed=2**63 - 2, n=2), use_tqdm=False)
    assert trace.requests.seed.tolist() == [2**63 - 2, 2**63 - 1]
    with pytest.raises(UsageError, match="cannot be stored"):
        collect(llm, ["a"], tmp_path / "t", params=greedy(1, seed=2**64 - 1), **QUIET)
    assert not (tmp_path / "t").exists()


@pytest.mark.engine(LLAMA)
def test_each_prompt_may_have_its_own_params(llm, tmp_path):
    params = [greedy(count) for count in (3, 1, 2)]
    collect(llm, ["a", "b"], tmp_path, params=params[:2], **QUIET)
    for wrong, said in (
        (params[::-1], "Cannot resume: prompt 0.*other params"),
        (params[:2], "params has 2 values, and there are 3 prompts"),
        ([*params[:2], greedy(1, temperature=1, n=2)], "must have one n"),
        ([*params[:2], None], "must be one vllm SamplingParams, or a list"),
        (params[0], "Cannot resume"),
    ):
        with pytest.raises(UsageError, match=said):
            collect(llm, ["a", "b", "c"], tmp_path, params=wrong, **QUIET)
    trace = collect(llm, iter("abc"), tmp_path, params=params, **QUIET)
    assert trace.requests.output_tokens.tolist() == [3, 1, 2]


@pytest.mark.engine(ADAPTED)
def test_collect_runs_each_prompt_with_its_adapter(llm, engine, tmp_path):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("tuned", 1, str(checkpoint("llama_lora")))
    collect(llm, PROMPTS[:1], tmp_path, lora_request=adapter, **QUIET)
    with pytest.raises(UsageError, match="another LoRA adapter"):
        collect(llm, PROMPTS[:2], tmp_path, **QUIET)
    trace = collect(llm, PROMPTS[:2], tmp_path, lora_request=[adapter, None], **QUIET)
    assert trace.requests.lora.tolist() == ["tuned", ""]
    assert_values(trace.select(request=0), str(checkpoint("llama_lora_merged")))
    assert_values(trace.select(request=1), engine.path)


@pytest.mark.engine(POOLING, matrix=[POOLING.but(runner="0.35")])
def test_collect_takes_a_pooling_engine(llm, engine, tmp_path):
    prompts = [*PROMPTS, [{"role": "user", "content": "Hi"}], [40] * 600]
    collect(llm, prompts[:2], tmp_path, **QUIET)
    with pytest.warns(LensWarning, match="Prompt 4 is left out"):
        trace = collect(llm, prompts, tmp_path, **QUIET)
    assert trace.requests.finish_reason.tolist() == ["pooled"] * 4
    assert trace.token_ids(0).tolist() == llm.embed(PROMPTS[0], use_tqdm=False)[0].prompt_token_ids
    assert_values(trace, engine.path)
    with pytest.raises(UsageError, match="must be one vllm PoolingParams"):
        collect(llm, prompts, None, params=greedy(1), **QUIET)
