"""``batch_sensitivity`` names the cause that was planted in a real engine, and no other."""

import itertools
import math

import pytest
import torch

from lensvllm import LensError, LensWarning, batch_sensitivity
from lensvllm.engine.client.offline_llm.batcher import engine_traits, logprob_gap
from tests.support.fleet import MIXTRAL, MIXTRAL_035, MIXTRAL_HERE
from tests.support.releases import installed
from tests.support.truth import generate, greedy, token_prompt

SHORT, LONG = token_prompt(6), token_prompt(140)


def steady_head(llm, monkeypatch, nudge=lambda rows: 0):
    """Token 40 leads by 0.1 whatever the stream, less ``nudge(rows)``. Returns the model."""

    def compute_logits(rows):
        logits = torch.zeros(len(rows), 512) - torch.arange(512) / 512
        logits[:, 40], logits[:, 41] = 5, 4.9 + nudge(rows)
        return logits.to(rows.device)

    model = llm.apply_model(lambda model: model)[0]
    monkeypatch.setattr(model, "compute_logits", compute_logits)
    return model


def sensitivity(llm, prompt=SHORT, **options):
    """Captures ``embed`` alone, which no kernel's rounding reaches."""
    steady = {"batch_sizes": (1, 3), "params": greedy(3), "sites": "embed"}
    return batch_sensitivity(llm, prompt, **steady | options)


@pytest.mark.engine(MIXTRAL, MIXTRAL_035)
def test_batches_really_have_their_sizes_in_an_engine_that_steps_by_itself(llm):
    result = batch_sensitivity(llm, SHORT, (10, 1, 2), params=greedy(4))
    runs = result.runs
    assert runs.run.tolist() == ["cold"] * 3 + ["control"] + ["captured"] * 3 + ["captured control"]
    assert runs.together.tolist() == runs.batch_size.tolist() == [1, 2, 10, 10] * 2
    assert result.trace.steps.requests.tolist() == [n for n in (1, 2, 10, 10) for _ in range(4)]
    assert result.trace.requests.batch_size.tolist() == [1, 2, 2] + [10] * 20
    assert set(runs.output) == {generate(llm, SHORT, 4)[0].outputs[0].text}
    assert runs[["logprob_error", "error"]].max(axis=None) < 1e-4
    assert result.comparisons[10].pairs.request_b.tolist() == list(range(3, 13))
    assert "top_logprobs" in result.comparisons[10].errors
    assert "too short to come from the prefix cache" in repr(result)
    assert "<table" in result._repr_html_()


@pytest.mark.engine(MIXTRAL_HERE)
def test_no_difference_is_a_clear_answer(llm, monkeypatch):
    steady_head(llm, monkeypatch)
    result = sensitivity(llm, LONG, params=greedy(8))
    assert (result.causes, result.remedies, result.reproduced) == ((), (), None)
    assert result.summary.startswith("No difference: batches of 1, 3")
    assert "warm prefix cache gave the same" in result.summary
    cached = result.runs.groupby("run").cached_tokens.agg(set)
    assert cached.pop("warm") == {128}
    assert all(counts == {0} for counts in cached)


@pytest.mark.engine(MIXTRAL_HERE)
def test_drift_with_batch_size_is_traced_to_its_layer_and_its_changed_token(llm, monkeypatch):
    model = steady_head(llm, monkeypatch, lambda x: 0.2 * (len(x) > 2))
    attention = model.model.layers[2].self_attn
    with attention.register_forward_hook(lambda _, __, out: out * (1 + (len(out) % 18 == 0))):
        result = sensitivity(llm, sites="resid_post", layers=[1, 2], batch_sizes=(1, 2, 3))
    assert (result.causes, result.reproduced) == (("batch size",), True)
    cold = result.runs[result.runs.run == "cold"]
    assert cold.changed.tolist() == [0, 0, 3]
    assert (cold.position.iloc[-1], cold.gap.iloc[-1]) == (6, pytest.approx(0.1, abs=1e-5))
    error = result.comparisons[3].error.max("token")
    assert error.sel(layer=1) < 1e-4 < 0.01 < error.sel(layer=2)
    assert "in a batch of 3 the answer changed at position 6" in result.summary
    cure = "max_num_seqs=1" if installed()[1] else "VLLM_BATCH_INVARIANT=1"
    assert [cure in remedy for remedy in result.remedies] == [True]
    assert "against 3" in result.plot().layout.title.text


@pytest.mark.engine(MIXTRAL_HERE)
def test_drift_of_compiled_code_is_said_not_to_reproduce(llm, monkeypatch):
    def nudge(rows):
        return 0.01 * len(rows) * (not model.model.do_not_compile)

    model = steady_head(llm, monkeypatch, nudge)
    on_a_gpu = {"can_be_invariant": True, "dtype": "bfloat16"}
    monkeypatch.setattr(
        "lensvllm.experiments.batch_sensitivity.engine_traits",
        lambda client: engine_traits(client) | on_a_gpu,
    )
    result = sensitivity(llm)
    assert (result.causes, result.reproduced) == (("batch size",), False)
    assert "no token changed" in result.summary
    assert "does not reproduce under capture, which runs eagerly" in result.summary
    wanted = ("enforce_eager=True", "VLLM_BATCH_INVARIANT=1", "dtype='float32'")
    assert all(words in remedy for words, remedy in zip(wanted, result.remedies, strict=True))


@pytest.mark.engine(MIXTRAL_HERE)
def test_drift_of_the_prefix_cache_is_told_from_that_of_the_batch(llm, monkeypatch):
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    look_up, hit = KVCacheManager.get_computed_blocks, [False]

    def note_hit(*arguments):
        found = look_up(*arguments)
        hit[0] = bool(found[1])
        return found

    monkeypatch.setattr(KVCacheManager, "get_computed_blocks", note_hit)
    steady_head(llm, monkeypatch, lambda _: 0.2 * hit[0])
    result = sensitivity(llm, LONG, params=greedy(8))
    assert (result.causes, result.reproduced) == (("prefix cache",), False)
    assert result.remedies[0] == "Build the LLM with enable_prefix_caching=False."
    assert len(result.remedies) == (1 if installed()[1] else 2)


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_control_keeps_unsteady_runs_from_being_blamed_on_the_batch(llm, monkeypatch):
    calls = itertools.count()
    steady_head(llm, monkeypatch, lambda _: next(calls) / 1e4)
    result = sensitivity(llm)
    assert result.causes == ("run to run",)
    assert "run twice, does not repeat" in result.summary


@pytest.mark.engine(MIXTRAL_HERE)
def test_sampling_is_told_from_drift_and_the_users_params_stay_as_they_are(llm, monkeypatch):
    steady_head(llm, monkeypatch)
    params = greedy(12, temperature=2.0)
    result = sensitivity(llm, params=params)
    assert result.causes == ("sampling",)
    assert result.remedies == ("Give SamplingParams a seed, or use temperature=0.",)
    assert (params.seed, params.logprobs) == (None, None)
    assert sensitivity(llm, params=greedy(3, temperature=2.0, seed=7)).causes == ()


def test_a_log_probability_that_is_nan_in_one_run_is_drift():
    steady, lost = {5: -0.5, 6: -1.0}, {5: -0.5, 6: math.nan}
    assert (logprob_gap(steady, lost), logprob_gap(lost, lost)) == (math.inf, 0)


@pytest.mark.engine(MIXTRAL)
def test_other_prompts_can_fill_the_batch_and_a_short_batch_is_reported(llm):
    others = ["Hi", [{"role": "user", "content": "Yo"}]]
    result = sensitivity(llm, others=others)
    assert result.trace.requests.prompt_tokens.nunique() == 3
    assert result.runs.together.max() == 3
    assert len(result.comparisons[3].pairs) == 1
    with pytest.warns(LensWarning, match="The batch of 3 did not really have that size"):
        result = sensitivity(llm, token_prompt(64), max_tokens=1)
    assert "no step held more than 1" in result.summary


@pytest.mark.engine(MIXTRAL)
def test_bad_input_is_refused_and_the_engine_lives(llm):
    cases = {
        "at most 32 requests": {"batch_sizes": (1, 33)},
        "two or more sizes": {"batch_sizes": 4},
        "list of integers": {"batch_sizes": (1, 2.5)},
        "has n=2": {"params": greedy(2, n=2, temperature=1.0)},
        "one vllm.SamplingParams": {"params": {"temperature": 0}},
        "max_tokens=0": {"max_tokens": 0},
        "A prompt is a text": {"prompt": ["two", "prompts"]},
        "prompt has 600 tokens": {"prompt": token_prompt(600)},
        "vLLM refuses these params": {"params": greedy(2, logit_bias={9999: 1.0})},
        "others must be a list": {"others": "Hi"},
        "others must be a list of": {"others": {"Hi": 1}},
        "There is no site": {"sites": "resid"},
    }
    for message, options in cases.items():
        with pytest.raises(LensError, match=message):
            sensitivity(llm, **options)
    assert len(generate(llm, SHORT, 2)[0].outputs[0].token_ids) == 2
