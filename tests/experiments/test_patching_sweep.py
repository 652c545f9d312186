"""The patching sweep, against the same patches made by hand in Transformers."""

import itertools
import json
from importlib import import_module

import numpy as np
import pytest
import torch
import xarray as xr

from lensvllm import LensWarning, patching_sweep
from lensvllm.errors import UsageError
from lensvllm.experiments.patching.result import PatchingResult
from lensvllm.views.figures.static_svg import to_svg
from tests.support.cache import ROOT
from tests.support.engines import Engine
from tests.support.fleet import LLAMA, MIXTRAL, MIXTRAL_V2
from tests.support.scripts import run_notebook_on
from tests.support.truth import reference

CLEAN, CORRUPTED = [40, 41, 90, 43, 44, 45], [40, 41, 200, 43, 130, 45]
RIGHT, WRONG = 77, 301
module = import_module("lensvllm.experiments.patching.sweep")


def difference(logits):
    return logits[RIGHT] - logits[WRONG]


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, -1].double().numpy()


def by_hand(path, names, positions=range(6), metric=difference, is_input=False):
    """(module, position): the metric, with a module's clean output or input put in."""
    model, table = reference(path), []
    for name in names:
        kept, part = [], model.get_submodule(name)

        def tap(_, inputs, output=None, kept=kept):
            values = inputs if is_input else output
            values = values[0] if isinstance(values, tuple) else values
            if kept:
                values[0, kept[1]] = kept[0][0, kept[1]]
            else:
                kept += [values.clone(), None]

        with (part.register_forward_pre_hook if is_input else part.register_forward_hook)(tap):
            logits_of(model, CLEAN)
            for position in positions:
                kept[1] = position
                table.append(metric(logits_of(model, CORRUPTED)))
    return np.reshape(table, (len(names), -1))


def sweep(llm, clean=CLEAN, corrupted=CORRUPTED, answers=(RIGHT, WRONG), **options):
    return patching_sweep(llm, clean, corrupted, answers, progress=False, **options)


def assert_same(result, truth):
    assert np.ptp(truth) > 0.01, "the patches must matter"
    np.testing.assert_allclose(result.patched, truth, atol=1e-4)


def count_calls(llm, monkeypatch):
    sizes, generate = [], llm.generate

    def counted(prompts, *arguments, **options):
        sizes.append(len(prompts))
        return generate(prompts, *arguments, **options)

    monkeypatch.setattr(llm, "generate", counted)
    return sizes


@pytest.mark.engine(LLAMA, MIXTRAL, MIXTRAL_V2)
def test_every_cell_equals_the_patch_by_hand_and_all_share_one_call(llm, engine, monkeypatch):
    calls = count_calls(llm, monkeypatch)
    result = sweep(llm)
    assert_same(result, by_hand(engine.path, [f"model.layers.{n}" for n in range(4)]))
    assert calls == [2, 1, 4 * 4]
    clean, corrupted = (logits_of(reference(engine.path), ids) for ids in (CLEAN, CORRUPTED))
    assert result.clean == pytest.approx(difference(clean), abs=1e-4)
    assert result.corrupted == pytest.approx(difference(corrupted), abs=1e-4)
    assert result.patched.prediction == llm.get_tokenizer().decode([clean.argmax()])
    assert result.recovered.dims == ("layer", "position")
    np.testing.assert_allclose(result.recovered.sel(layer=3), [0, 0, 0, 0, 0, 1], atol=1e-3)


@pytest.mark.engine(LLAMA)
@pytest.mark.parametrize(
    ("site", "name", "is_input"),
    [("attn_out", "self_attn", False), ("mlp_out", "mlp", False), ("z", "self_attn.o_proj", True)],
)
def test_inner_sites_keep_their_labels_across_calls(llm, engine, monkeypatch, site, name, is_input):
    monkeypatch.setattr(module, "CELLS_PER_CALL", 3)
    result = sweep(llm, site=site, layers=[-2, 0], positions=[-1, 2, 0])
    names = [f"model.layers.{n}.{name}" for n in (0, 2)]
    assert_same(result, by_hand(engine.path, names, [0, 2, 5], is_input=is_input))
    assert result.patched.layer.values.tolist() == [0, 2]
    assert result.patched.position.values.tolist() == [0, 2, 5]
    decode = llm.get_tokenizer().decode
    assert result.patched.token_text.values[1] == decode([90])
    assert result.patched.corrupted_text.values[0] == decode([40])


@pytest.mark.engine(LLAMA)
def test_sites_without_layers_get_a_row_each(llm, engine):
    assert_same(sweep(llm, site="embed"), by_hand(engine.path, ["model.embed_tokens"]))
    result = sweep(llm, site="*.down_proj", positions=slice(-2, None))
    names = [f"model.layers.{n}.mlp.down_proj" for n in range(4)]
    assert result.patched["site"].values.tolist() == names
    assert_same(result, by_hand(engine.path, names, [4, 5]))
    assert names[0] in to_svg(result.plot())


@pytest.mark.engine(MIXTRAL)
def test_patched_router_logits_choose_and_weigh_the_experts(llm, engine):
    model, truth = reference(engine.path), []
    for layer in (0, 2):
        kept = []

        def tap(_, inputs, output, kept=kept):
            if not kept:
                kept += [output, None]
            else:
                for own, clean in zip(output, kept[0], strict=True):
                    own[kept[1]] = clean[kept[1]]

        with model.model.layers[layer].mlp.gate.register_forward_hook(tap):
            logits_of(model, CLEAN)
            for position in range(6):
                kept[1] = position
                truth.append(difference(logits_of(model, CORRUPTED)))
    result = sweep(llm, site="router_logits", layers=[0, 2])
    assert result.patched.dims == ("moe_layer", "position")
    assert_same(result, np.reshape(truth, (2, 6)))


@pytest.mark.engine(LLAMA)
def test_a_metric_of_ones_own_sees_the_whole_vocabulary(llm, engine, monkeypatch):
    monkeypatch.setattr("lensvllm.experiments.patching.metric._LOGITS_AT_ONCE", 512 * 3)

    def logprob(logits):
        return logits[RIGHT] - np.logaddexp.reduce(logits)

    result = sweep(llm, answers=None, metric=logprob, layers=1)
    assert_same(result, by_hand(engine.path, ["model.layers.1"], metric=logprob))
    assert "metric logprob" in repr(result)


@pytest.mark.engine(LLAMA)
def test_texts_give_what_their_token_ids_give(llm):
    encode = llm.get_tokenizer().encode
    texts = "The capital of France is", "The capital of Japan is", " Paris", " Tokyo"
    clean, corrupted, (right,), (wrong,) = map(encode, texts)
    by_text = sweep(llm, *texts[:2], texts[2:], layers=1)
    by_id = sweep(llm, {"prompt_token_ids": clean}, np.array(corrupted), [right, wrong], layers=1)
    xr.testing.assert_identical(by_text.patched, by_id.patched)
    assert "' Paris' minus ' Tokyo'" in by_text.summary


@pytest.mark.engine(LLAMA)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("answer", ["", "It is"])
def test_a_chat_gives_what_its_templated_text_gives_and_the_assistant_goes_on(llm, answer):
    chats, texts = [], []
    for country in ("France", "Japan"):
        chats.append([{"role": "user", "content": f"The capital of {country}"}])
        chats[-1] += [{"role": "assistant", "content": answer}] * bool(answer)
        opening = f"<|im_start|>user\nThe capital of {country}<|im_end|>\n"
        texts.append(f"{opening}<|im_start|>assistant\n{answer}")
    by_chat, by_text = (sweep(llm, *pair, layers=1).patched for pair in (chats, texts))
    xr.testing.assert_identical(by_chat, by_text)


@pytest.mark.engine(LLAMA)
def test_bad_arguments_are_refused_before_any_generation(llm, monkeypatch):
    calls = count_calls(llm, monkeypatch)
    monkeypatch.setattr(module, "MOST_CELLS", 23)
    for options, message in [
        ({"corrupted": CORRUPTED[:-1]}, "clean has 6 tokens and corrupted has 5.*From position 2"),
        ({"corrupted": CLEAN}, "the same tokens"),
        ({"clean": ""}, "clean is empty"),
        ({"clean": "\ud800"}, "not valid Unicode"),
        ({"clean": ["one", "two"]}, "2 clean prompts and 1 corrupted"),
        ({"clean": [5] * 512}, "at most 511"),
        ({"corrupted": [512] * 6}, "names 512"),
        ({"answers": (" Paris", " Zanzibar")}, r"answers\[1\] must be one token.*reads ' Zanz"),
        ({"answers": ([3, 4], 5)}, r"answers\[0\] must be one token"),
        ({"answers": ("", 5)}, r"answers\[0\] must be one token"),
        ({"answers": "ab"}, "must be a pair"),
        ({"answers": {RIGHT: 1, WRONG: 0}}, "must be a pair"),
        ({"answers": itertools.count()}, "must be a pair"),
        ({"clean": itertools.count()}, "clean has more than"),
        ({"clean": set(CLEAN)}, "not a set"),
        ({"clean": [{"role": "user", "content": 5}]}, "vLLM refuses the chat clean"),
        ({"clean": [{"role": "user", "content": [{"image_pil": None}]}]}, "holds an image"),
        ({"positions": {0: [3]}}, "must be an integer or a list"),
        ({"answers": (5, 5)}, "Both answers"),
        ({"answers": None}, "got neither"),
        ({"metric": difference}, "got both"),
        ({"answers": None, "metric": "kl"}, "must be a function"),
        ({"positions": 6}, "positions 0 to 5"),
        ({"positions": -7}, "positions 0 to 5"),
        ({"positions": "generated"}, "positions 0 to 5"),
        ({"layers": 4}, "layers=4 is out of range"),
        ({"site": "resid"}, "no site 'resid'"),
        ({"site": "logits"}, "cannot be changed"),
        ({"site": "router_logits"}, "dense model"),
        ({}, "limit of 23 cells"),
    ]:
        with pytest.raises(UsageError, match=message):
            sweep(llm, **options)
    assert calls == []


@pytest.mark.engine(LLAMA)
def test_a_useless_metric_is_refused_before_the_sweep(llm, monkeypatch):
    calls = count_calls(llm, monkeypatch)
    for metric, message in [
        (lambda logits: logits, "one finite number"),
        (lambda logits: np.nan, "one finite number"),
        (len, "is 512 on both prompts"),
    ]:
        with pytest.raises(UsageError, match=message):
            sweep(llm, answers=None, metric=metric)
    assert calls == [2, 2, 2]


@pytest.mark.engine(Engine("mixtral", dtype="bfloat16"))
def test_a_gap_of_a_few_rounding_steps_is_warned_of(llm):
    seen = []
    sweep(llm, answers=None, metric=lambda x: seen.append(x) or len(seen), layers=0, positions=0)
    # One logit of at least 1 that moves a little, against another that stays.
    moved, size = np.abs(seen[0] - seen[1]), np.abs(seen[0])
    wrong, right = np.argsort(np.where(size >= 1, moved, np.inf))[[0, 8]]
    with pytest.warns(LensWarning, match="In bfloat16, these logits move in steps"):
        sweep(llm, answers=(right, wrong), layers=0, positions=0)


def test_the_summary_and_figure_show_shares_and_keep_tokens_as_text():
    tokens = {"token_text": ["a", "<b>", "a"], "corrupted_text": ["a", "$x$", "a"]}
    about = {"model": "m", "site": "resid_post", "metric": "<i>", "prediction": "</pre>"}
    coordinates = {"layer": [3, 7], "position": [0, 1, 2]}
    coordinates |= {name: ("position", texts) for name, texts in tokens.items()}
    patched = xr.DataArray([[-1, 2, -2], [-1, 0, 3.0]], coordinates, ("layer", "position"))
    result = PatchingResult(patched.assign_attrs(about), clean=3, corrupted=-1)
    assert "100% at position 2, 'a' (layer 7)\n  75% at position 1, '<b>' (layer 3)" in repr(result)
    assert "<b>" not in result._repr_html_()
    figure = result.plot(theme="dark")
    np.testing.assert_array_equal(figure.data[0].z, [[0, 0.75, -0.25], [0, 0.25, 1]])
    assert figure.layout.xaxis.ticktext == ("a", "&lt;b&gt;/&#36;x&#36;", "a")
    assert "<i>" not in figure.layout.title.subtitle.text
    assert "&lt;b&gt;/$x$" in to_svg(figure)


@pytest.mark.engine(Engine("openai-community/gpt2"))
def test_the_notebook_finds_the_name_move_to_the_last_token_in_layers_7_and_8(llm, tmp_path):
    found = run_notebook_on("05_patching.ipynb", llm, tmp_path)
    stream = found["stream"].recovered
    assert (stream.sel(position=9, layer=range(6)) > 0.8).all()
    assert (stream.sel(position=13, layer=range(6)) < 0.2).all()
    assert (stream.sel(position=13, layer=range(8, 12)) > 0.8).all()
    assert found["attention"].recovered.sel(position=13).idxmax("layer") == 8
    saved = (ROOT / "notebooks" / "05_patching.ipynb").read_text()
    assert len(saved) < 300_000
    assert "image/svg+xml" in json.dumps(json.loads(saved)["cells"])
