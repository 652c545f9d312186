"""``replay`` computes the original's rows afresh, through vLLM or through Transformers."""

import numpy as np
import pandas as pd
import pytest
import torch

from lensvllm import LensError, LensWarning, Steer, capture, compare, open_trace, replay
from lensvllm.plan.tokens import TOKENS
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.reference import load_model
from tests.support.checkpoints import checkpoint
from tests.support.engines import Engine
from tests.support.fleet import LLAMA, MIXTRAL, MIXTRAL_035
from tests.support.traces import random_sites, request, write_trace
from tests.support.truth import assert_values, generate, reference, token_prompt

SITES = ["embed", "resid_post", "router", "logprobs"]


def record(llm, store=None, **options):
    """Sampled, so that a greedy continuation would not give the same tokens by itself."""
    with capture(llm, store, **{"sites": SITES, **options}) as trace:
        generate(llm, [token_prompt(7), token_prompt(3, 1)], 4, temperature=1.0, seed=1, n=2)
    return trace


def assert_lines_up(again, trace):
    pd.testing.assert_frame_equal(again.requests, trace.requests.astype({"rows": "int32"}))
    assert list(again.dataset.data_vars) == list(trace.dataset.data_vars)
    for name in set(trace.dataset.coords) - {"step"}:
        assert pd.Series(again.dataset[name]).equals(pd.Series(trace.dataset[name])), name
    found = compare(again, trace, tolerance=1e-4)
    assert found.identical, found
    assert found.errors.sizes["token"] == trace.dataset.sizes["token"]
    assert again.complete


@pytest.mark.engine(MIXTRAL, MIXTRAL_035)
def test_a_replay_has_the_originals_rows_split_and_labels(llm, engine, tmp_path):
    trace = record(llm).label(domain=["code", "math"]).label_tokens(part={(1, 8): "verb"})
    for number, model in enumerate((llm, engine.path)):
        again = replay(model, trace, tmp_path / f"{number}.zarr", progress=False)
        assert_lines_up(open_trace(again.path), trace)
        assert again.dataset.attrs["replay_of"] == trace.dataset.attrs["trace_id"]
        assert again.rules == trace.rules
        assert "4 requests" in repr(again)
        assert again.steps.tokens.sum() == (32 if model is llm else 0)


@pytest.mark.engine(MIXTRAL)
def test_every_choice_of_rows_and_every_reduction_is_replayed_as_recorded(llm, engine):
    directions = np.random.default_rng(0).standard_normal((3, 128))
    cases = [
        *({"tokens": tokens, "layers": [1, 3], "candidates": 2} for tokens in TOKENS[1:]),
        {"sites": ["resid_post", "embed"], "pool": "mean", "tokens": "sampling"},
        {"sites": "resid_post", "project": directions, "layers": [0, 2]},
    ]
    traces = [record(llm, **options) for options in cases]
    for trace in traces:
        assert_lines_up(replay(llm, trace, progress=False), trace)
    for trace in traces[-3:]:
        assert_lines_up(replay(reference(engine.path), trace, progress=False), trace)
    with pytest.raises(LensError, match="one mean a request"):
        compare(traces[-2], traces[0])
    with pytest.raises(LensError, match="different directions"):
        compare(traces[-1], record(llm, sites="resid_post", project=-directions))
    other = record(llm, sites="resid_post", pool="mean")
    with pytest.raises(LensError, match="means of different rows"):
        compare(traces[-2], other)
    last_and_sampling = compare(traces[4], traces[2], tolerance=1e-4)
    assert last_and_sampling.error.position.values.tolist() == [9, 9, 5, 5]


@pytest.mark.engine(MIXTRAL)
def test_a_selection_of_a_join_keeps_its_numbers_and_can_get_other_sites(
    llm, engine, tmp_path, monkeypatch
):
    monkeypatch.setattr("lensvllm.experiments.replay.on_vllm.ROUND_BYTES", 1)
    joined = open_trace([record(llm, tmp_path / name).path for name in "ab"])
    joined.label_tokens(part={(6, 4): "verb", (6, 0): "unselected"})
    some = joined.select(request=[1, 6], position=[2, 4], layer=[0, 2], moe_layer=3)
    for model in (llm, reference(engine.path)):
        assert_lines_up(replay(model, some, progress=False), some)
        sites = ["attn_out", "q", "lens", "*.1.self_attn.o_proj"]
        more = replay(model, some, sites=sites, layers=-1, tokens="all", progress=False)
        assert more.requests.rows.to_dict() == {1: 10, 6: 6}
        assert more.dataset.layer.values.tolist() == [3]
        assert "model.layers.1.self_attn.o_proj" in more.dataset
        assert more.select(part="verb").dataset.position.values.tolist() == [4]
        assert_values(more, engine.path)
        if model is llm:
            assert more.steps.tokens[more.dataset.step.values[[0, -1]]].tolist() == [10, 6]


@pytest.mark.engine(MIXTRAL)
def test_another_model_is_compared_past_the_word_that_it_would_change(llm, engine):
    trace, other = record(llm), load_model(engine.path)
    with torch.no_grad():
        other.model.layers[2].self_attn.o_proj.weight *= 3
    for layer in other.model.layers:
        layer.self_attn.attention_dropout = 0.5
    found = compare(trace, replay(other.train(), trace, progress=False), tolerance=1e-4)
    assert other.model.layers[0].training
    assert (found.first_difference.layer, found.first_difference.site) == (2, "router_logits")
    assert found.changed_token is None
    assert found.error.sizes["token"] == 32
    assert set(found.flips.layer) == {2, 3}
    assert found.flips[["margin", "margin_b"]].notna().all(axis=None)
    assert "The likeliest next token differs" in found.summary


@pytest.mark.engine(Engine("deepseek_v3"))
def test_a_biased_router_gets_the_replaying_models_own_bias(llm, engine):
    trace, other = record(llm, sites=["router", "expert_output_norm"]), load_model(engine.path)
    other.model.layers[2].mlp.gate.e_score_correction_bias[0] += 1
    with pytest.warns(LensWarning, match="leaves out expert_output_norm"):
        again = replay(other, trace, progress=False)
    shifts = [np.subtract(again.rules[n].bias, trace.rules[n].bias).sum() for n in (1, 2, 3)]
    assert shifts == pytest.approx([0, 1, 0], abs=1e-5)
    assert (again.experts.agreement() == 1).all()


@pytest.mark.engine(LLAMA)
def test_a_replay_says_that_it_leaves_interventions_out(llm):
    steer = Steer(1, np.ones(128))
    trace = record(llm, sites="resid_post", interventions=[steer])
    with pytest.warns(LensWarning, match="4 of the requests first ran with interventions"):
        plain = replay(llm, trace, progress=False)
    assert compare(plain, trace, tolerance=1e-4).first_difference.layer == 1


@pytest.mark.engine(LLAMA)
def test_what_cannot_be_replayed_is_refused_and_the_original_stays(llm, engine, tmp_path):
    trace = record(llm, tmp_path / "a.zarr", sites="resid_post")

    def written(name, ids, vocabulary=trace.vocabulary):
        sites = random_sites(len(ids))
        return write_trace(tmp_path / name, [request(ids)], sites, vocabulary=vocabulary)

    foreign = written("foreign", [30], Vocabulary.from_pieces([b"other"] * 40))
    cases = [
        ("needs a Trace", (trace, llm), {}),
        ("needs a vllm.LLM, a Transformers model", (None, trace), {}),
        ("Replay it into another store", (llm, trace, trace.path), {"mode": "w"}),
        ("already holds a trace", (llm, trace, foreign.path), {}),
        ("cannot append", (llm, trace), {"mode": "a"}),
        ("not a selection of rows", (llm, trace), {"tokens": "every"}),
        ("dense model", (llm, trace), {"sites": "router"}),
        ("has no routers", (engine.path, trace), {"sites": "router"}),
        ("has layers 0 to 3", (reference(engine.path), trace), {"layers": 4}),
        ("max_model_len=601", (llm, written("long", [30] * 600)), {}),
        ("uses token 900", (llm, written("large", [900])), {}),
        ("token 30 is 'other' in one", (llm, foreign), {}),
        ("token 30 is 'other' in one", (checkpoint("llama"), foreign), {}),
    ]
    for message, arguments, options in cases:
        with pytest.raises(LensError, match=message):
            replay(*arguments, **options)
    assert_lines_up(replay(llm, open_trace(trace.path), foreign.path, mode="w"), trace)


@pytest.mark.engine(LLAMA)
def test_an_interrupted_replay_keeps_whole_labelled_requests(llm, engine, tmp_path):
    trace, model = record(llm, sites="resid_post").label(n=[5, 6, 7, 8]), load_model(engine.path)

    def interrupt(_, __, options):
        if options["input_ids"].shape[1] == 7:
            raise KeyboardInterrupt

    model.register_forward_pre_hook(interrupt, with_kwargs=True)
    with pytest.raises(KeyboardInterrupt):
        replay(model, trace, tmp_path / "b.zarr", progress=False)
    kept = open_trace(tmp_path / "b.zarr")
    assert (kept.complete, kept.requests.n.tolist()) == (False, [5, 6])
    assert compare(kept, trace, tolerance=1e-4).identical


@pytest.mark.engine(Engine("llava"))
def test_the_image_token_without_an_image_is_plain_text(llm, engine):
    with capture(llm) as trace:
        generate(llm, {"prompt_token_ids": [30, 3, 3, 3, 3, 40]}, 1)
    assert set(trace.dataset.modality.values) == {"text"}
    assert_values(replay(llm, trace), engine.path)
