"""``check`` passes what is right and finds what is wrong; ``describe`` says what there is."""

import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from lensvllm import LensError, capture, check, describe
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.recording.assembly import Assembler
from lensvllm.reference import load_model
from tests.support.checkpoints import checkpoint
from tests.support.fleet import LLAMA, MIXTRAL, MIXTRAL_035
from tests.support.truth import generate


@pytest.mark.engine(MIXTRAL, MIXTRAL_035, LLAMA)
def test_a_faithful_engine_passes_layer_by_layer(llm, engine):
    result = check(llm, max_tokens=3)
    assert result
    assert 0 < result.error < 1e-4
    assert result.logprob_error < 1e-4
    assert result.layers.shape == (4, 4 if engine.model == "mixtral" else 1)
    assert "Passed" in repr(result)
    assert "<table" in result._repr_html_()


@pytest.mark.engine(MIXTRAL)
def test_a_model_that_computes_something_else_is_found_at_its_layer(llm, engine):
    other = load_model(engine.path)
    with torch.no_grad():
        other.model.layers[2].self_attn.o_proj.weight *= 1.1
    result = check(llm, reference=other)
    assert not result
    assert list(result.layers.resid_post > 1e-4) == [False, False, True, True]
    assert "part at layer 2. vLLM's own log-probabilities differ" in result.summary
    with pytest.raises(LensError, match="the engine's own model"):
        check(llm, reference=checkpoint("llama"))


@pytest.mark.engine(MIXTRAL)
@pytest.mark.parametrize("site", ["embed", "resid_post", "expert_ids", "expert_weights"])
def test_one_wrong_row_fails_the_check_and_is_laid_at_our_door(llm, monkeypatch, site):
    normalize = Assembler._normalize

    def spoil(self, values):
        normalize(self, values)
        values[site][-1, -1] = (values[site][-1, -1] + 1) % 8

    monkeypatch.setattr(Assembler, "_normalize", spoil)
    result = check(llm, "One prompt")
    assert not result
    assert "do not trust" in result.summary


@pytest.mark.engine(LLAMA)
def test_a_failure_where_triton_rounds_float32_names_the_setting(llm, engine):
    def summary(rounds, **options):
        facts = discover(Client(llm))
        facts = replace(facts, workers=[facts.workers[0] | {"rounds_float32": rounds}])
        with mock.patch("lensvllm.experiments.check.discover", return_value=facts):
            return check(llm, "Hi", max_tokens=1, **options).summary

    assert "TRITON_F32_DEFAULT=ieee" in summary(True, tolerance=0)
    assert "TRITON" not in summary(False, tolerance=0) + summary(True)


@pytest.mark.engine(LLAMA)
def test_rows_that_are_zero_on_both_sides_prove_nothing(llm, engine):
    describe(llm)
    other, blank = load_model(engine.path), [7, 7, 7, 7]
    (own,) = llm.apply_model(lambda model: model.model.embed_tokens.weight.data)
    kept = own[:8].clone()
    with torch.inference_mode():
        other.model.layers[2].self_attn.o_proj.weight *= 1.1
        # With every logit equal, token 0 is generated.
        own[:8] = other.model.embed_tokens.weight[:8] = 0
    try:
        nothing = check(llm, blank, max_tokens=2, reference=other)
        mixed = check(llm, [blank, [40, 41, 42]], max_tokens=1, reference=other)
    finally:
        with torch.inference_mode():
            own[:8] = kept
    assert not nothing
    assert "nothing could be compared" in repr(nothing)
    assert "FAILED: over 3 tokens" in mixed.summary


@pytest.mark.engine(LLAMA)
def test_texts_ids_chats_and_vllms_dicts_are_checked_and_nonsense_is_refused(llm, monkeypatch):
    chat = [{"role": "user", "content": "Hi"}]
    salted = {"prompt_token_ids": [40, 41], "cache_salt": "a"}
    rows = len(llm.chat(chat, use_tqdm=False)[0].prompt_token_ids)
    assert f"Passed: over {rows} tokens" in check(llm, chat, max_tokens=1).summary
    result = check(llm, [chat, "a", [40, 41, 42], salted], max_tokens=1)
    assert f"Passed: over {rows + 6} tokens" in result.summary
    monkeypatch.setattr(llm, "generate", lambda *_, **__: pytest.fail("it generated"))
    for name, value in [
        *(("tolerance", value) for value in (math.inf, math.nan, True, "0.1")),
        *(("max_tokens", value) for value in (0, 2.5, "2")),
        *(("prompts", value) for value in ([], {"a": "b"}, 5, itertools.repeat("a"))),
        ("reference", llm),
    ]:
        with pytest.raises(LensError, match=name):
            check(llm, **{name: value})


@pytest.mark.engine(LLAMA)
def test_a_reference_that_would_not_fit_in_memory_is_refused(llm, monkeypatch):
    import psutil

    nearly_full = psutil.virtual_memory()._replace(available=10**6)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: nearly_full)
    with pytest.raises(LensError, match=r"takes 2\.\d+ MB of memory, and 1 MB is free"):
        check(llm)


@pytest.mark.engine(MIXTRAL)
def test_describe_gives_the_bytes_that_a_capture_stores(llm):
    description = describe(llm)
    available = description.sites[description.sites.available]
    with capture(llm, sites=available.index, logit_tokens=0) as trace:
        assert describe(llm).sites.equals(description.sites)
        generate(llm)
    rows = trace.dataset
    sizes = {site: rows[site].nbytes // rows.sizes["token"] for site in rows.data_vars}
    assert available.bytes_per_token.to_dict() == sizes
    assert description.facts["routing"] == "top 2 of 8 by softmax scores, renormalized"
    assert description.facts["layers"] == "4, of width 128"
    assert "resid_post" in description._repr_html_()


@pytest.mark.engine(MIXTRAL)
def test_more_sites_are_checked_on_request_and_those_that_cannot_be_are_named(llm, monkeypatch):
    sites = ["attn_out", "k", "mlp_hidden", "expert_output_norm", "logprobs", "lens", "logits"]
    result = check(llm, "One prompt", max_tokens=2, sites=[*sites, "*.0.self_attn.o_proj"])
    assert result, result
    assert {"attn_out", "k", "lens_probs", "same_lens_token_ids"} < set(result.layers)
    omitted = [line.split()[2] for line in result.summary.splitlines()[1:]]
    assert omitted == ["mlp_hidden,", "expert_output_norm,", "lens_rank,"]
    normalize = Assembler._normalize

    def spoil(self, values):
        normalize(self, values)
        values["attn_out"][-1, 1] *= 1.01

    monkeypatch.setattr(Assembler, "_normalize", spoil)
    assert "part at layer 1" in check(llm, "One prompt", max_tokens=2, sites="attn_out").summary
