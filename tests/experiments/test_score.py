"""Scores and steering sweeps, against Transformers with the same changes by hand."""

import numpy as np
import pytest
import torch
import xarray as xr

from lensvllm import LensError, LensWarning, Steer, capture, score, steering_sweep
from lensvllm.views.figures.static_svg import to_svg
from tests.support.by_hand import by_hand
from tests.support.fleet import LLAMA, MIXTRAL, SMOLLM, TP
from tests.support.treated import adding, vector
from tests.support.truth import generate, greedy

PROMPTS, COMPLETIONS = [[40, 41, 90], list(range(30, 110))], [[7, 8, 9, 10], [11]]
ADDED = vector(128)


def predictions(path, prompt, completion, changes=()):
    """(completion token, vocabulary)."""
    return by_hand(path, [*prompt, *completion], changes)["logprobs"][len(prompt) - 1 : -1]


def logprobs_of(path, prompt, completion, changes=()):
    return predictions(path, prompt, completion, changes)[
        range(len(completion)), completion
    ].numpy()


@pytest.mark.engine(LLAMA, MIXTRAL, TP)
def test_interventions_count_the_completion_as_generated(llm, engine):
    for positions, rows in (
        (None, None),
        (-1, lambda n: [n - 1]),
        ("generated", lambda n: slice(n, None)),
        ("prompt", slice),
    ):
        steers = [Steer(1, ADDED, positions=positions)] if rows else []
        found = score(llm, PROMPTS, COMPLETIONS, interventions=steers)
        for number, (prompt, completion) in enumerate(zip(PROMPTS, COMPLETIONS, strict=True)):
            changes = [adding("resid_post", 1, ADDED, rows(len(prompt)))] if rows else []
            truth = logprobs_of(engine.path, prompt, completion, changes)
            np.testing.assert_allclose(found.token_logprob[number, : len(truth)], truth, atol=1e-4)
            assert float(found.logprob[number]) == pytest.approx(truth.sum(), abs=2e-4)
    assert found.token_logprob[1, 1:].isnull().all()


@pytest.mark.engine(LLAMA)
def test_a_role_is_steered_as_it_is_while_generating(llm):
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "The cat sat"}]
    steer = Steer(1, ADDED, positions="user")
    with capture(llm, sites="next_logprob", interventions=steer) as trace:
        (output,) = llm.chat(chat, greedy(4, logprobs=0), use_tqdm=False)
    said = output.outputs[0]
    found = score(llm, chat, list(said.token_ids), steer)
    assert float(found.logprob[0]) == pytest.approx(said.cumulative_logprob, abs=1e-4)
    own = trace.select(generated=True).token_logprobs()
    np.testing.assert_allclose(own, found.token_logprob[0, :3], atol=1e-4)
    assert trace.token_logprobs().isnull().values.nonzero()[0].tolist() == [0]


@pytest.mark.engine(LLAMA)
def test_a_rows_own_logprob_needs_the_row_before_it(llm):
    with capture(llm, sites="next_logprob", tokens="generated") as trace:
        generate(llm, ["Hi", "Ho"], 3)
    with pytest.warns(LensWarning, match="2 tokens have NaN"):
        assert trace.token_logprobs().isnull().values.tolist() == [True, False] * 2


@pytest.mark.engine(LLAMA, matrix=[SMOLLM])
def test_texts_are_tokenized_as_they_would_be_in_one_piece(llm, engine):
    encode, start, ends = (
        llm.get_tokenizer().encode,
        "The capital of France is",
        [" Paris, and", " <b>"],
    )
    found = score(llm, start, ends)
    for number, end in enumerate(ends):
        truth = logprobs_of(engine.path, encode(start), encode(start + end)[len(encode(start)) :])
        assert float(found.logprob[number]) == pytest.approx(truth.sum(), abs=2e-4)
    assert found.logprob.completion.values.tolist() == ends
    assert "<b>" not in found._repr_html_().partition("<table")[2]
    assert "Paris" in to_svg(found.plot())
    with pytest.warns(LensWarning, match="would share a token"):
        assert score(llm, f"{start} ", "Paris").logprob.completion == "Paris"
    for completions, said in (
        (["a"] * 3, "2 prompts and 3 completions"),
        (["a", ""], r"completions\[1\] is empty"),
        ([[5] * 511], "With its completion"),
        ([{"role": "assistant", "content": "a"}], "is a chat"),
    ):
        with pytest.raises(LensError, match=said):
            score(llm, ["a", "b"], completions)


@pytest.mark.engine(LLAMA, MIXTRAL, TP)
def test_a_steering_sweep_gives_the_outputs_and_damage_of_transformers(llm, engine):
    vectors = xr.DataArray(vector(2, 128), {"layer": [2, 0]}, ("layer", "hidden"))
    found = steering_sweep(
        llm, PROMPTS, vectors, scales=[1, -0.5], positions="sampling", params=greedy(3)
    )
    assert (found.kl.layer.values.tolist(), found.kl.scale.values.tolist()) == (
        [0, 2],
        [-0.5, 0, 1],
    )

    def continued(prompt, changes):
        ids = []
        for _ in range(3):
            ids.append(int(by_hand(engine.path, prompt + ids, changes)["logprobs"][-1].argmax()))
        return ids

    for (number, layer, scale), line in found.table.iterrows():
        prompt = PROMPTS[number]
        added = torch.tensor(vectors.sel(layer=layer).values * float(scale))
        changes = [adding("resid_post", layer, added, slice(len(prompt) - 1, None))]
        plain, own = continued(prompt, []), continued(prompt, changes)
        # vLLM's text repeats a prompt that ends in the middle of a character, as these do.
        text = llm.get_tokenizer().decode(own, skip_special_tokens=True)
        assert line.output.strip("\ufffd").endswith(text.strip("\ufffd"))
        before, after = (predictions(engine.path, prompt, plain, some) for some in ([], changes))
        assert line.kl == pytest.approx(
            float((before.exp() * (before - after)).sum(1).mean()), abs=2e-4
        )
        assert line.loss == pytest.approx(-logprobs_of(engine.path, prompt, own).mean(), abs=2e-4)
        assert (line.kl > 0.01) == bool(scale)
    np.testing.assert_allclose(found.plot().data[1].y, found.kl.sel(layer=2).mean("prompt"))
    with pytest.raises(LensError, match="needs layers="):
        steering_sweep(llm, PROMPTS, ADDED)
