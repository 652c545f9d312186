"""Expert knock-out, against the same masks made by hand in Transformers."""

import itertools
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr

from lensvllm import LensWarning, capture, knock_out
from lensvllm.errors import UsageError
from lensvllm.experiments.knock_out import KnockOutResult
from lensvllm.views.figures.static_svg import to_svg
from tests.support.cache import ROOT
from tests.support.engines import Engine
from tests.support.fleet import LLAMA, MIXTRAL, MIXTRAL_HERE, MIXTRAL_V2
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells, run_notebook_on
from tests.support.truth import generate, greedy, reference, token_prompt

HELD_OUT = {
    "prose": ["The quick brown fox jumps.", "Rivers run down to the sea, and mountains rise."],
    "code": ["def add(a, b): return a + b", [60, 61], "x = [1, 2, 3]"],
}
SEARCHED = {
    "code": ["for (i = 0; i < n; i++) {}", "return f(x[0]) + g(y[1])"],
    "prose": ["Once upon a time there was a small model.", "The capital of Japan is Tokyo."],
    "unused": ["12345 67890", "9 8 7 6 5"],
}
run = partial(knock_out, progress=False)


def by_hand(path, prompts, mask, at=slice(1, None)):
    """Each prompt's mean loss with the mask; and its chosen experts, (layer, token, slot)."""
    model, losses, choices = reference(path), [], []

    def route(layer, gate, inputs, output):
        logits = output[0].clone()
        logits[at, mask.get(layer, [])] = -torch.inf
        weights, ids = logits.softmax(-1).topk(2)
        choices[-1].append(ids.numpy())
        return logits, weights / weights.sum(-1, keepdim=True), ids

    with ExitStack() as hooks, torch.no_grad():
        for number, layer in enumerate(model.model.layers):
            hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(route, number)))
        for ids in map(torch.tensor, prompts):
            choices.append([])
            logits = model(ids[None]).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).item())
    return np.array(losses), [np.array(one) for one in choices]


def encoded(llm, texts):
    encode = llm.get_tokenizer().encode
    return [encode(t) if isinstance(t, str) else t for some in texts.values() for t in some]


def searched_trace(llm):
    with capture(llm, sites="router", tokens="prompt") as trace:
        generate(llm, [text for some in SEARCHED.values() for text in some], 1)
    return trace.label(topic=[name for name, some in SEARCHED.items() for _ in some])


@pytest.mark.engine(MIXTRAL, MIXTRAL_V2)
def test_every_loss_equals_that_of_the_same_mask_made_by_hand(llm, engine):
    given = {"code": {-2: [5, 1, 3], 0: [2], 1: []}, "other": {1: np.array([0, 7])}}
    result = run(llm, given, HELD_OUT, controls=1)
    assert result.masks == {"code": {0: [2], 2: [1, 3, 5]}, "other": {1: [0, 7]}}
    prompts, rows = encoded(llm, HELD_OUT), result.dataset
    plain, choices = by_hand(engine.path, prompts, {})
    np.testing.assert_allclose(rows.baseline, plain, atol=1e-4)
    assert rows.domain.values.tolist() == ["prose"] * 2 + ["code"] * 3
    tokens = np.array([len(ids) - 1 for ids in prompts])
    for name, mask in result.masks.items():
        own, (control,) = rows.sel(mask=name), result.random_masks[name]
        assert {n: len(set(ids)) for n, ids in control.items()} == {n: len(mask[n]) for n in mask}
        masked, random = (by_hand(engine.path, prompts, one)[0] for one in (mask, control))
        assert min(np.abs(masked - plain).max(), np.abs(masked - random).max()) > 0.01
        np.testing.assert_allclose(own.masked, masked, atol=1e-4)
        np.testing.assert_allclose(own.random[0], random, atol=1e-4)
        hits = [np.mean([np.isin(ids[n], mask[n]) for n in mask], (0, 2)) for ids in choices]
        np.testing.assert_allclose(own.displaced, [h[1:-1].sum() / (len(h) - 1) for h in hits])
        increase = np.average((masked - plain)[2:], weights=tokens[2:])
        assert result.table.increase[name, "code"] == pytest.approx(increase, abs=1e-4)


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("positions", "at"), [("all", slice(None)), (slice(-2, -1), -2)])
def test_positions_chooses_where_the_mask_and_its_controls_apply(llm, engine, positions, at):
    mask = {layer: [0, 1, 2, 3, 4] for layer in range(3)}
    result = run(llm, {"a": mask}, HELD_OUT, controls=1, positions=positions)
    found = result.dataset.masked[0], result.dataset.random[0, 0]
    for losses, one in zip(found, (mask, *result.random_masks["a"]), strict=True):
        truth = partial(by_hand, engine.path, encoded(llm, HELD_OUT), one)
        np.testing.assert_allclose(losses, truth(at)[0], atol=1e-4)
        assert np.abs(losses - truth()[0]).max() > 0.01


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_finished_chat_is_read_to_its_end_and_a_prompt_without_the_positions_is_counted(llm):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n"
    held_out = {"chat": chat, "text": text, "short": [60, 61, 62]}
    with pytest.warns(LensWarning, match="1 of the 3 held-out prompts have none") as caught:
        rows = run(llm, {"a": {0: [1, 2, 3]}}, held_out, controls=1, positions=slice(3, 30)).dataset
    assert len(caught) == 1
    assert rows.tokens[0] == rows.tokens[1]
    assert float(rows.masked[0, 0]) == pytest.approx(float(rows.masked[0, 1]), abs=1e-5)
    assert float(rows.masked[0, 2]) == pytest.approx(float(rows.baseline[2]), abs=1e-5)


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.filterwarnings("error")
def test_a_trace_gives_each_domain_its_experts_of_most_contrast(llm, engine):
    trace = searched_trace(llm).select(moe_layer=[1, 3])
    result = run(llm, trace, HELD_OUT, by="topic", per_layer=3, controls=2)
    choices = by_hand(engine.path, encoded(llm, SEARCHED), {})[1]
    assert list(result.masks) == ["prose", "code"]
    for layer in (1, 3):
        pairs = [np.concatenate([one[layer] for one in choices[n : n + 2]]) for n in (0, 2, 4)]
        shares = np.array([np.bincount(ids.ravel(), minlength=8) / len(ids) for ids in pairs])
        for own, name in enumerate(["code", "prose"]):
            contrast = shares[own] - np.delete(shares, own, 0).mean(0)
            assert list(result.masks[name]) == [1, 3]
            chosen = np.sort(contrast[result.masks[name][layer]])
            np.testing.assert_allclose(chosen, np.sort(contrast)[-3:])
    assert not result.dataset.in_trace.any()
    first, second = result.random_masks["code"]
    assert first != second
    assert result.random_masks["prose"] == [first, second]
    again = partial(run, llm, {"code": result.masks["code"]}, {"code": "Hi there"}, controls=1)
    assert again(seed=0).random_masks["code"] == [first]
    assert again(seed=1).random_masks["code"] != [first]


@pytest.mark.engine(MIXTRAL_HERE)
def test_held_out_text_that_the_trace_holds_is_named_even_inside_a_chat(llm):
    prose, code = HELD_OUT["prose"], HELD_OUT["code"]
    with capture(llm, sites="router", moe_layers=0) as trace:
        llm.chat([{"role": "user", "content": prose[1]}], greedy(1), use_tqdm=False)
        generate(llm, [{"prompt_token_ids": llm.get_tokenizer().encode(code[0])}, code[2]], 1)
    trace.label(domain=["prose", "code", "code"])
    with pytest.warns(LensWarning, match="2 of the 5 held-out prompts are in the trace"):
        result = run(llm, trace.select(request=[0, 1]), HELD_OUT, controls=1)
    assert result.dataset.in_trace.values.tolist() == [False, True, True, False, False]
    assert "2 of the 5" in result.summary


@pytest.mark.engine(Engine("deepseek_v3"))
def test_random_masks_leave_a_grouped_router_enough_experts(llm):
    # Two groups keep two experts each. Most masks of 11 leave the winning groups fewer than 3.
    mask = {1: [0, 1, 4, 5, 8, 9, 10, 11, 12, 13, 14]}
    result = run(llm, {"a": mask}, {"a": [token_prompt(9)]}, controls=2)
    assert [len(one[1]) for one in result.random_masks["a"]] == [11, 11]
    assert np.isfinite(result.dataset.random).all()


@pytest.mark.engine(MIXTRAL_HERE)
def test_bad_arguments_are_refused_before_any_generation(llm, monkeypatch):
    trace = searched_trace(llm)
    monkeypatch.setattr(llm, "generate", lambda *_, **__: pytest.fail("it generated"))
    for options, message in [
        ({"experts": {1: [2]}}, "each domain's experts by layer"),
        ({"experts": {"code": {1: []}}}, "names no expert"),
        ({"experts": {"code": {1: [8]}}}, "names 8"),
        ({"experts": {"code": {4: [0]}}}, "out of range"),
        ({"per_layer": 7}, "Mask fewer"),
        ({"per_layer": 0}, "per_layer=0"),
        ({"by": "domain"}, "no label"),
        ({"by": ["topic", "generated"]}, "one label"),
        ({"experts": trace.select(topic="code")}, "one value of topic"),
        ({"held_out": {"Code": ["a b c"]}}, "Use the same names"),
        ({"held_out": ["a b c"]}, "must be a dict"),
        ({"held_out": {"code": []}}, "has no prompts"),
        ({"held_out": {"code": ["a b c", "a"]}}, r"held_out\['code'\]\[1\] has one token"),
        ({"held_out": {"code": [None]}}, "A prompt is a text"),
        ({"held_out": {"code": {"a b c": 1}}}, "A prompt is a text"),
        ({"held_out": {"code": itertools.repeat("a b c")}}, "more than 100,000"),
        ({"held_out": {1: "a b c", "1": "d e f"}}, "the same as text"),
        ({"held_out": {"code": [[60, 61]]}}, "no mask could change the loss"),
        ({"positions": "generated"}, "no mask could change the loss"),
        ({"positions": {0: [1]}}, "must be an integer or a list"),
        ({"controls": 0}, "controls=0"),
        ({"controls": 10**9}, "the limit is 1,000"),
        ({"seed": -1}, "seed=-1"),
    ]:
        with pytest.raises(UsageError, match=message):
            run(llm, **{"experts": trace, "held_out": HELD_OUT, "by": "topic"} | options)


@pytest.mark.engine(LLAMA)
def test_a_dense_model_is_refused(llm):
    with pytest.raises(UsageError, match="dense model"):
        run(llm, {"code": {1: [2]}}, HELD_OUT)


def test_the_table_summary_and_figure_follow_a_case_worked_by_hand():
    name = "<b>$x$"
    rows = xr.Dataset(
        {
            "baseline": ("prompt", [2.0, 6.0, 1.0]),
            "masked": (("mask", "prompt"), [[3.0, 11.0, 1.5]]),
            "random": (("mask", "control", "prompt"), [[[2, 6, 1], [3, 7, 1], [9, 13, 0.0]]]),
            "displaced": (("mask", "prompt"), [[0.4, 0.8, 0.1]]),
        },
        {
            "mask": [name],
            "domain": ("prompt", [name, name, "other"]),
            "tokens": ("prompt", [30, 10, 5]),
            "in_trace": ("prompt", [False] * 3),
        },
        {"model": "m"},
    )
    result = KnockOutResult(rows, {name: {0: [1, 2], 1: [3]}}, {})
    # The prompts' weighted residuals are -0.75 and 0.75, so the error is sqrt(2 * 2 * 0.75^2).
    np.testing.assert_allclose(
        result.table, [[3, 2, 1.5, 1, 0, 7, 0.5], [1, 0.5, np.nan, 0, -1, 0, 0.1]]
    )
    assert result.summary == (
        f"Masking 3 {name} experts changes the loss on {name} by +2 ± 1.5 nats a token, and on "
        "other domains by at most +0.5. That is more than 2 of 3 random masks "
        "(median +1, from +0 to +7)."
    )
    assert "<b>" not in result._repr_html_()
    figure = result.plot()
    marks = {trace.name: list(trace.x) for trace in figure.data if trace.name}
    assert marks == {"Random mask": [0, 1, 7, 0, 0, -1], "Own domain": [2], "Other domain": [0.5]}
    assert [0.5, 3.5] in [list(trace.x) for trace in figure.data]
    assert not any("<b>" in text or "$" in text for text in figure.layout.yaxis.ticktext)
    assert "other text without &lt;b&gt;$x$ experts" in to_svg(figure)


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_notebook_runs(llm, tmp_path):
    found = run_notebook_on("06_knock_out.ipynb", llm, tmp_path, CONTROLS=1, SINK_LAYER=3)
    assert found["result"].table.shape == (9, 7)
    assert not found["result"].dataset.in_trace.any()
    saved = (ROOT / "notebooks" / "06_knock_out.ipynb").read_text()
    assert len(saved) < 300_000
    assert "image/svg+xml" in saved


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_manual_runs(llm, tmp_path):
    found = run_cells(python_blocks("docs/guides/experiments.md"), llm, tmp_path, {"llm": llm})
    assert found["sweep"].recovered.sel(layer=3)[-1] == pytest.approx(1, abs=1e-3)
    assert list(found["result"].masks) == ["code", "prose"]
    assert float(found["parts"].total[0]) == pytest.approx(found["sweep"].clean, abs=1e-4)
