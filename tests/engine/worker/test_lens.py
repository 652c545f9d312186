"""The lens, logprobs, logits and ``unembed`` give what vLLM itself and Transformers predict."""

import re

import numpy as np
import pytest
import torch

from lensvllm import LensError, Steer, capture, unembed
from lensvllm.plan.sites import GROUPS, SITES
from lensvllm.recording import trace_sink
from lensvllm.reference import reference_sites
from tests.engine.discovery.test_families import DEEPSEEK, LLAMA, UNSCALED
from tests.engine.discovery.test_sublayer_sites import DENSE_TP
from tests.recording.test_parallel import PP, TP
from tests.recording.test_scheduling import ADAPTED, POOLING, SPECULATING, TIGHT, metric
from tests.support.cache import ROOT
from tests.support.engines import Engine
from tests.support.fleet import GRANITE, LLAMAS, MIXTRAL, SMOLLM
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells
from tests.support.truth import (
    PROMPTS,
    TOLERANCE,
    assert_matches,
    assert_read_out,
    assert_values,
    generate,
    greedy,
    reference,
    token_prompt,
)

BOTH = ["lens", "logprobs"]


def assert_vllms_own(rows, steps, tolerance=TOLERANCE):
    """``steps`` has vLLM's logprobs of the token that follows each row."""
    last = rows.isel(layer=-1)
    own = [step[token] for step, token in zip(steps, rows.next_token_id.values, strict=True)]
    for ours in (rows.next_logprob, last.lens_logprob):
        np.testing.assert_allclose(ours, [one.logprob for one in own], atol=tolerance)
    best = [sorted(step, key=lambda token, s=step: -s[token].logprob)[:3] for step in steps]
    top = [[step[token].logprob for token in ids] for step, ids in zip(steps, best, strict=True)]
    for ours in (rows.top_logprobs, np.log(last.lens_probs)):
        np.testing.assert_allclose(ours, top, atol=tolerance)
    if tolerance == TOLERANCE:
        assert rows.top_token_ids.values.tolist() == last.lens_token_ids.values.tolist() == best
        assert last.lens_rank.values.tolist() == [one.rank - 1 for one in own]


def record_beside_vllms_own(llm, prompt, tokens, **options):
    with capture(llm, sites=BOTH, candidates=3, **options) as trace:
        (output,) = generate(llm, prompt, tokens, logprobs=3, prompt_logprobs=3, temperature=1.5)
    return trace, [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]


@pytest.mark.engine(
    *LLAMAS, MIXTRAL, TP, PP, DENSE_TP, UNSCALED, *map(Engine, ("granite_moe", "cohere", "gemma2"))
)
def test_the_last_layer_gives_vllms_own_logprobs(llm):
    trace, steps = record_beside_vllms_own(llm, token_prompt(9), 4)
    assert_vllms_own(trace[0].compute(), steps)


@pytest.mark.engine(DEEPSEEK.but(dtype="float16"))
def test_a_stream_that_vllm_rescales_is_read_as_vllm_reads_it(llm):
    trace, steps = record_beside_vllms_own(llm, token_prompt(9), 4)
    # Two steps of float16 at logits of this size.
    assert_vllms_own(trace[0].compute(), steps, tolerance=2 * 2**-7)


@pytest.mark.engine(GRANITE)
def test_real_granite_gives_vllms_own_logprobs_and_transformers_lens(llm, engine):
    trace, steps = record_beside_vllms_own(llm, "Paris is in", 1, layers=[12, -1])
    assert_vllms_own(trace[0].compute(), steps)
    assert_values(trace, engine.path)


@pytest.mark.engine(SPECULATING)
def test_rows_of_accepted_drafts_are_read_and_rejected_ones_are_not(llm, engine):
    before = metric(llm, "spec_decode_num_accepted_tokens")
    with capture(llm, sites=BOTH, tokens="sampling", logit_tokens=[71, 70]) as trace:
        generate(llm, ["the cat saw " * 5, PROMPTS[0]], 30, allowed_token_ids=[70, 71, 72])
    assert metric(llm, "spec_decode_num_accepted_tokens") > before
    assert_values(trace, engine.path)


@pytest.mark.engine(TIGHT)
def test_preempted_requests_are_read_once(llm, engine):
    before = metric(llm, "num_preemptions")
    with capture(llm, sites="logprobs") as trace:
        outputs = generate(llm, [token_prompt(124, seed) for seed in range(4)], 9)
    assert metric(llm, "num_preemptions") > before
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(TP, PP)
def test_rows_are_read_in_pieces_while_other_requests_run(llm, engine, monkeypatch):
    monkeypatch.setattr("lensvllm.recording.block.SYNC_SECONDS", 0)
    monkeypatch.setattr("lensvllm.engine.client.unembed._PIECE_BYTES", 7 * 4 * 128)
    with capture(llm, sites=BOTH, layers=[0, 2]) as trace:
        params = [greedy(1), greedy(12)]
        outputs = llm.generate([token_prompt(9), token_prompt(3, 1)], params, use_tqdm=False)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(LLAMA)
def test_named_tokens_logits_are_stored_in_the_order_given(llm, engine, monkeypatch):
    monkeypatch.setattr("lensvllm.engine.worker.unembed._MOST_LOGITS", 3 * 512)
    with capture(llm, layers=0, logit_tokens=np.array([300, 5, 300])) as trace:
        outputs = generate(llm)
    assert set(trace.dataset.data_vars) == {"resid_post", "logits"}
    assert trace.dataset.logit_token.values.tolist() == [300, 5]
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(LLAMA)
def test_logprobs_follow_a_change_to_the_stream_and_refuse_one_that_they_would_miss(llm):
    push = np.linspace(-9, 9, 128)
    trace, steps = record_beside_vllms_own(
        llm, "Hi there", 2, interventions=Steer(None, push, site="model.layers.3")
    )
    assert_vllms_own(trace[0].compute(), steps)
    plain = record_beside_vllms_own(llm, "Hi there", 1)[0]
    assert abs(plain[0].next_logprob[0] - trace[0].next_logprob[0]) > 0.01
    with pytest.raises(LensError, match=r"miss a change to model\.norm"):
        record_beside_vllms_own(llm, "Hi", 1, interventions=Steer(None, push, site="model.norm"))


@pytest.mark.engine(LLAMA, DENSE_TP, PP)
def test_unembed_reads_a_traces_rows_as_transformers_does_and_keeps_their_labels(llm, engine):
    with capture(llm, sites="resid_post", layers=[1, 3]) as trace:
        generate(llm, PROMPTS[0], 1)
    rows = trace[0]
    read = unembed(llm, rows.resid_post.transpose("hidden", ...), candidates=2)
    truth = reference_sites(reference(engine.path), trace.token_ids(0), sites="lens", candidates=2)
    truth = {site: truth[f"lens_{site}"][:-1, [1, 3]] for site in ("token_ids", "probs", "entropy")}
    assert read.token_id.dims == ("position", "layer", "candidate")
    assert read.layer.values.tolist() == [1, 3]
    np.testing.assert_array_equal(read.input_token_id, rows.token_id)
    np.testing.assert_array_equal(read.token_id, truth["token_ids"])
    np.testing.assert_allclose(np.exp(read.logprob), truth["probs"], atol=TOLERANCE)
    np.testing.assert_allclose(read.entropy, truth["entropy"], atol=TOLERANCE)


@pytest.mark.engine(LLAMA)
def test_unembed_without_the_norm_is_the_head_alone(llm, engine):
    head = reference(engine.path).lm_head.weight
    (token,) = llm.get_tokenizer().encode(" the")
    read = unembed(llm, head[token], candidates=512, norm=False)
    expected = torch.log_softmax(head @ head[token], 0).detach().numpy()
    assert (read.token_id.dims, read.token_text[0].item()) == (("candidate",), " the")
    np.testing.assert_allclose(read.logprob, expected[read.token_id], atol=TOLERANCE)
    assert unembed(llm, head[:3].tolist()).sizes == {"vector": 3, "candidate": 5}


@pytest.mark.engine(LLAMA)
def test_bad_arguments_are_refused_and_the_engine_lives(llm):
    for options, message in [
        ({"sites": "lens", "candidates": 0}, "from 1 to 512"),
        ({"sites": "logprobs", "candidates": 513}, "from 1 to 512"),
        ({"sites": "lens", "candidates": 2.5}, "must be an integer"),
        ({"candidates": 3}, "Add 'lens' or 'logprobs'"),
        ({"sites": "logits"}, "Name them with logit_tokens="),
        ({"logit_tokens": " Paris, France"}, "must be one token"),
        ({"logit_tokens": [3, 512]}, "names 512"),
        ({"logit_tokens": -1}, "names -1"),
        ({"logit_tokens": []}, "is empty"),
        ({"sites": "lens", "pool": "mean"}, "cannot be averaged"),
    ]:
        with pytest.raises(LensError, match=message), capture(llm, **options):
            pytest.fail("the block was entered")
    for vectors, options, message in [
        (np.ones(127), {}, r"Give \(\.\.\., 128\)"),
        (np.ones((0, 128)), {}, "has shape"),
        (3.0, {}, "has shape"),
        (np.full(128, np.nan), {}, "NaN"),
        (np.full(128, 3e38), {"norm": False}, "overflow"),
        ("Paris", {}, "must be numbers"),
        (np.ones(128), {"candidates": 0}, "from 1 to 512"),
        (np.broadcast_to(1.0, (10**9, 128)), {}, "at most 1,048,576"),
    ]:
        with pytest.raises(LensError, match=message):
            unembed(llm, vectors, **options)
    assert len(generate(llm)) == 3


@pytest.mark.engine(ADAPTED, POOLING)
def test_an_engine_without_one_fixed_head_is_refused(llm, engine):
    message = "enable_lora" if engine == ADAPTED else "without its head"
    with pytest.raises(LensError, match=message), capture(llm, sites="logprobs"):
        pytest.fail("the block was entered")
    with pytest.raises(LensError, match=message):
        unembed(llm, np.ones(128))


@pytest.mark.engine(SMOLLM)
def test_the_manuals_page_runs_and_reads_the_words_that_transformers_does(llm, engine, tmp_path):
    page = run_cells(python_blocks("docs/reference/sites.md"), llm, tmp_path)
    assert np.linalg.norm(page["gap"]) < TOLERANCE * np.linalg.norm(page["row"].resid_post[-1])
    page = run_cells(python_blocks("docs/guides/inside.md"), llm, tmp_path)
    assert page["weights"].shape == (9, 14, 14)
    model, tokenizer = reference(engine.path), llm.get_tokenizer()
    drink, france, japan = (
        torch.tensor(reference_sites(model, tokenizer.encode(text))["resid_post"][-1])
        for text in (page["prompt"], "The capital of France is", "The capital of Japan is")
    )
    with torch.no_grad():
        lens, turn = (model.lm_head(model.model.norm(x)) for x in (drink, (japan - france)[-1]))
    best = page["lens"].lens_token_text.sel(candidate=0).isel(position=-1).values
    assert list(best) == [tokenizer.decode([token]) for token in lens.argmax(1)]
    mary, john = tokenizer.encode(" Mary John")
    assert_read_out("lead", page["lead"].values, lens[:, mary] - lens[:, john])
    assert list(page["words"]) == [tokenizer.decode([token]) for token in turn.topk(5).indices]


def test_the_manual_lists_every_site():
    page = (ROOT / "docs/reference/sites.md").read_text()
    assert [site for site in (*SITES, *GROUPS) if not re.search(f'`"?{site}"?`', page)] == []


@pytest.mark.engine(MIXTRAL)
def test_the_engine_waits_while_finished_requests_are_read_out(llm, engine, monkeypatch):

    read_out, paused = trace_sink.read_out, []

    def noting(*arguments):
        paused.append(llm.llm_engine.engine_core.call_utility("is_scheduler_paused"))
        return read_out(*arguments)

    monkeypatch.setattr(trace_sink, "read_out", noting)
    monkeypatch.setattr("lensvllm.recording.block.SYNC_SECONDS", 0)
    with capture(llm, sites="next_logprob", tokens="sampling") as trace:
        llm.generate(PROMPTS[:2], [greedy(1), greedy(40)], use_tqdm=False)
    assert paused == [True, False]
    assert_values(trace, engine.path)
