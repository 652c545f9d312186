"""Whatever the scheduler does, each position is stored once, with the value it was given."""

import numpy as np
import pytest

from lensvllm import LensError, capture
from tests.support.checkpoints import checkpoint
from tests.support.engines import Engine
from tests.support.fleet import ADAPTED, MIXTRAL, MIXTRALS, POOLING
from tests.support.truth import (
    PROMPTS,
    assert_matches,
    assert_request_values,
    assert_rows,
    assert_values,
    generate,
    greedy,
    token_prompt,
)

TIGHT = Engine(
    "mixtral",
    options={"num_gpu_blocks_override": 6, "block_size": 128, "disable_log_stats": False},
)
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SPECULATING = Engine(
    "mixtral",
    options={"speculative_config": _NGRAM | {"prompt_lookup_min": 1}, "disable_log_stats": False},
)
DRAFTING = [
    Engine(
        model,
        options={
            "speculative_config": {"method": method, "model": draft, "num_speculative_tokens": 3},
            "disable_log_stats": False,
        },
    )
    for model, method, draft in [
        ("llama", "eagle", "llama_eagle"),
        ("mixtral", "draft_model", "llama_draft"),
    ]
]
OVERLAPPED = Engine("mixtral", runner="v2", options={"async_scheduling": True})


def metric(llm, name):
    return sum(m.value for m in llm.get_metrics() if m.name == f"vllm:{name}")


def unrepeated_token(tokens):
    """The place of a token, neither early nor last, that has not come before."""
    return next(i for i in range(2, len(tokens) - 2) if tokens[i] not in tokens[:i])


@pytest.mark.engine(*MIXTRALS)
def test_prompt_served_from_the_prefix_cache_still_has_every_row(llm, engine):
    prompt = token_prompt(300, seed=11)
    generate(llm, prompt, 1)
    hit = generate(llm, prompt, 1)[0].num_cached_tokens
    assert hit >= 256
    with capture(llm) as trace:
        outputs = generate(llm, [prompt, prompt], 2)
    assert [output.num_cached_tokens for output in outputs] == [0, 0]
    assert_matches(trace, outputs, engine.path)
    assert generate(llm, prompt, 1)[0].num_cached_tokens == hit


@pytest.mark.engine(MIXTRAL)
def test_a_captured_request_serves_no_one_from_the_prefix_cache(llm):
    prompt = token_prompt(300, seed=12)
    with capture(llm):
        generate(llm, prompt, 1)
    assert generate(llm, prompt, 1)[0].num_cached_tokens == 0


@pytest.mark.engine(*MIXTRALS)
def test_last_prompt_of_a_chunked_prefill_is_one_row(llm, engine):
    with capture(llm, tokens="last_prompt") as trace:
        generate(llm, token_prompt(200), 2)
    assert list(trace.steps.tokens) == [64, 64, 64, 8, 1]
    assert trace.dataset.position.values.tolist() == [199]
    assert_values(trace, engine.path)


@pytest.mark.engine(*MIXTRALS)
def test_one_new_token_leaves_only_the_prompts_rows(llm, engine):
    with capture(llm) as trace:
        outputs = generate(llm, [token_prompt(1), token_prompt(9)], 1)
    assert list(trace.requests.rows) == [1, 9]
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(*MIXTRALS)
def test_samples_and_duplicate_prompts_are_requests_of_their_own(llm, engine):
    params = [greedy(5, n=3, temperature=1, seed=1), greedy(9), greedy(2)]
    with capture(llm) as trace:
        outputs = llm.generate([PROMPTS[0]] * 3, params, use_tqdm=False)
    requests = trace.requests
    assert (list(requests.prompt_index), list(requests["sample"])) == (
        [0, 0, 0, 1, 2],
        [0, 1, 2, 0, 0],
    )
    assert list(requests.temperature) == [1, 1, 1, 0, 0]
    assert len(set(requests.output[:3])) > 1
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(*MIXTRALS, SPECULATING, OVERLAPPED)
def test_stop_tokens_and_stop_strings_leave_no_surplus_row(llm, engine):
    free = generate(llm, PROMPTS[0], 12)[0].outputs[0]
    cut = unrepeated_token(list(free.token_ids))
    stops = [{"stop_token_ids": [free.token_ids[cut]]}, {"stop": [free.text[3:6]]}, {}]
    with capture(llm) as trace:
        outputs = llm.generate([PROMPTS[0]] * 3, [greedy(12, **s) for s in stops], use_tqdm=False)
    assert list(trace.requests.finish_reason) == ["stop", "stop", "length"]
    assert trace.requests.output_tokens[0] == cut + 1
    if engine == OVERLAPPED:
        assert trace.steps.tokens.sum() > trace.dataset.sizes["token"]
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(MIXTRAL)
def test_end_of_sequence_is_the_last_rows_next_token(llm, engine):
    end = llm.get_tokenizer().eos_token_id
    with capture(llm) as trace:
        outputs = generate(llm, PROMPTS[0], 9, ignore_eos=False, min_tokens=3, logit_bias={end: 99})
    assert (trace.requests.finish_reason[0], trace.requests.output_tokens[0]) == ("stop", 4)
    assert trace[0].next_token_id[-1] == end
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(TIGHT, TIGHT.but(runner="v2"))
@pytest.mark.parametrize("tokens", ["all", "generated"])
def test_preempted_requests_have_each_position_once(llm, engine, tokens):
    before = metric(llm, "num_preemptions")
    with capture(llm, tokens=tokens) as trace:
        outputs = generate(llm, [token_prompt(124, seed) for seed in range(4)], 9)
    assert metric(llm, "num_preemptions") > before
    if tokens == "all":
        assert_rows(trace, outputs)
    else:
        assert trace.dataset.position.values.tolist() == list(range(124, 132)) * 4
    assert_values(trace, engine.path)


@pytest.mark.engine(SPECULATING, matrix=DRAFTING)
@pytest.mark.parametrize("tokens", ["all", "last"])
def test_speculation_leaves_accepted_tokens_only(llm, engine, tokens):
    names = "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"
    before = np.array([metric(llm, name) for name in names])
    with capture(llm, tokens=tokens) as trace:
        # With so few tokens to choose from, even a random model repeats itself.
        outputs = generate(llm, ["the cat saw " * 5, *PROMPTS], 40, allowed_token_ids=[0, 71, 72])
    accepted, drafted = np.array([metric(llm, name) for name in names]) - before
    assert 0 < accepted < drafted
    if tokens == "all":
        assert_rows(trace, outputs)
    assert_values(trace, engine.path)


@pytest.mark.engine(MIXTRAL)
def test_a_call_rejected_halfway_leaves_no_request_and_no_gap(llm, engine):
    with capture(llm) as trace:
        outputs = generate(llm, PROMPTS[:1])
        with pytest.raises(Exception, match="maximum"):
            generate(llm, [*PROMPTS, token_prompt(600), PROMPTS[0]], n=2, temperature=1)
        outputs += generate(llm, PROMPTS[1:])
    assert list(trace.requests.prompt_index) == [0, 1, 2]
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(MIXTRAL)
def test_stepping_by_hand_with_deltas_and_an_abort(llm, engine):
    from vllm.sampling_params import RequestOutputKind

    stepper, tokens = llm.llm_engine, []
    with capture(llm) as trace:
        stepper.add_request("dropped", token_prompt(5), greedy(400))
        stepper.add_request("kept", token_prompt(7), greedy(6, output_kind=RequestOutputKind.DELTA))
        while len(tokens) < 6:
            new = (out.outputs[0].token_ids for out in stepper.step() if out.request_id == "kept")
            tokens += [token for ids in new for token in ids]
        stepper.abort_request(["dropped"])
        assert list(trace.requests.prompt_index) == [1]
    assert trace.token_ids(0)[7:].tolist() == tokens
    assert_values(trace, engine.path)


@pytest.mark.engine(ADAPTED)
def test_lora_requests_hold_the_adapted_models_rows(llm, engine):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("tuned", 1, str(checkpoint("llama_lora")))
    with capture(llm) as trace:
        # In one batch, vLLM's CPU back end would apply the adapter to both.
        outputs = llm.generate(PROMPTS[0], greedy(4), lora_request=adapter, use_tqdm=False)
        outputs += generate(llm, PROMPTS[0])
    assert list(trace.requests.lora) == ["tuned", ""]
    assert_rows(trace, outputs)
    assert not np.allclose(*(trace[i].resid_post[0] for i in (0, 1)), rtol=1e-2)
    for i, path in enumerate([str(checkpoint("llama_lora_merged")), engine.path]):
        assert_request_values(trace[i].compute(), trace.token_ids(i), path)


@pytest.mark.engine(ADAPTED)
def test_beam_search_and_prompt_embeddings_are_refused_by_name(llm, engine):
    import torch
    from vllm.sampling_params import BeamSearchParams

    embedded = {"prompt_embeds": torch.ones(3, llm.model_config.get_hidden_size())}
    with capture(llm) as trace:
        with pytest.raises(LensError, match="beam search"):
            llm.beam_search([{"prompt": "Hi"}], BeamSearchParams(beam_width=2, max_tokens=2))
        with pytest.raises(LensError, match="prompt embeddings"):
            generate(llm, [PROMPTS[0], embedded])
        outputs = generate(llm)
    assert_matches(trace, outputs, engine.path)
    assert len(generate(llm, [embedded])) == 1


@pytest.mark.engine(POOLING, POOLING.but(runner="v2"))
def test_pooling_calls_have_a_row_for_every_prompt_token(llm, engine):
    with capture(llm) as trace:
        outputs = llm.embed(PROMPTS, use_tqdm=False)
    assert set(trace.requests.finish_reason) == {"pooled"}
    assert list(trace.requests.output_tokens) == [0, 0, 0]
    assert_matches(trace, outputs, engine.path)
