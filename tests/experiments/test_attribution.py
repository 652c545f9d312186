"""Logit attribution, against the same sums by hand from Transformers' weights."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from lensvllm import Ablate, LensError, Steer, attribute
from lensvllm.engine.client import linear_maps
from lensvllm.views.figures.static_svg import to_svg
from tests.support.by_hand import by_hand
from tests.support.engines import Engine
from tests.support.fleet import EP, LLAMA, LLAMAS, MIXTRAL, PP, TP
from tests.support.treated import setting, vector
from tests.support.truth import reference

PROMPTS = [[40, 41, 90, 43, 44, 45], list(range(30, 130)), [200]]
ANSWERS = [(77, 301), (301, 5), (9, 77)]
CAPPED = Engine("gemma2", tp=2)


def child(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def frozen(norm, whole):
    """The norm without its bias, dividing by the length of ``whole``."""
    name, epsilon = type(norm).__name__, child(norm, "eps", "variance_epsilon")
    centre = (lambda v: v - v.mean(-1, keepdim=True)) if "LayerNorm" in name else lambda v: v
    gain = norm.weight + ("Gemma" in name or "Qwen3_5" in name)
    return lambda v: gain * centre(v) / (centre(whole).square().mean() + epsilon).sqrt()


@torch.no_grad()
def parts_by_hand(path, ids, answers):
    model, seen = reference(path), {}
    with ExitStack() as hooks:
        for module in model.modules():
            keep = lambda m, args, out: seen.update({m: (args, out)})  # noqa: E731
            hooks.enter_context(module.register_forward_hook(keep))
        model(input_ids=torch.tensor([ids]), use_cache=False)

    def last(tensor):
        tensor = tensor[0] if isinstance(tensor, tuple) else tensor
        return tensor.reshape(len(ids), -1)[-1]

    final, head = child(model.base_model, "norm", "ln_f"), model.get_output_embeddings()
    scale = getattr(model.config, "logit_scale", 1) / getattr(model.config, "logits_scaling", 1)
    logits, normed = last(seen[head][1]) * scale, frozen(final, last(seen[final][0]))
    along = (head.weight[answers[0]] - head.weight[answers[1]]) * scale
    layers = child(model.base_model, "layers", "h")
    found = {"total": logits[answers[0]] - logits[answers[1]]}
    found |= {"embed": normed(last(seen[layers[0]][0])) @ along}
    found |= {name: [] for name in ("attn", "mlp", "heads", "neurons", "experts")}

    def writer(layer, name):
        after = getattr(layer, name) if hasattr(layer, "post_feedforward_layernorm") else None
        through = frozen(after, last(seen[after][0])) if after else lambda v: v
        return lambda v: normed(through(v) * getattr(layer, "residual_multiplier", 1)) @ along

    def by_input(projection):
        weight = (
            projection.weight.T if isinstance(projection, torch.nn.Linear) else projection.weight
        )
        return last(seen[projection][0])[:, None] * weight

    for layer in layers:
        mixer, mlp = (
            child(layer, "self_attn", "attn", "linear_attn"),
            child(layer, "mlp", "block_sparse_moe"),
        )
        write = writer(layer, "post_attention_layernorm")
        found["attn"].append(write(last(seen[mixer][1])))
        if projection := child(mixer, "o_proj", "c_proj"):
            heads = model.config.num_attention_heads
            found["heads"].append(write(by_input(projection)).view(heads, -1).sum(1))
        write = writer(layer, "post_feedforward_layernorm")
        found["mlp"].append(write(last(seen[mlp][1])))
        if not hasattr(mlp, "experts"):
            found["neurons"].append(write(by_input(child(mlp, "down_proj", "c_proj"))))
            continue
        rows, chosen, weights = (one[-1:] for one in seen[mlp.experts][0])
        own = torch.zeros(len(mlp.experts.down_proj))
        for slot, expert in enumerate(chosen[0]):
            own[expert] = write(mlp.experts(rows, chosen[:, [slot]], weights[:, [slot]])[0])
        found["experts"].append(own)
    return {
        name: (torch.stack(values) if isinstance(values, list) else values).numpy()
        for name, values in found.items()
        if torch.is_tensor(values) or values
    }


def assert_by_hand(parts, path, atol=1e-4):
    for number, question in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        truth = parts_by_hand(path, *question)
        assert np.abs(truth["heads"]).max() > 100 * atol or atol > 1e-3
        for name, values in truth.items():
            np.testing.assert_allclose(
                getattr(parts, name)[number], values, atol=atol, err_msg=name
            )


FAMILIES = ("gpt2", "gemma3", "cohere", "granite_moe", "deepseek_v3", "qwen3_5")


@pytest.mark.engine(LLAMA, LLAMAS[2], MIXTRAL, TP, EP, PP, *map(Engine, FAMILIES))
def test_every_part_is_that_of_transformers(llm, engine, monkeypatch):
    monkeypatch.setattr(linear_maps, "PIECE_BYTES", 4 * 2 * 128 * 2)
    parts = attribute(llm, PROMPTS, answers=ANSWERS)
    assert_by_hand(parts, engine.path)
    assert parts.heads.dims == ("prompt", "layer", "head")
    # Only GPT-2 has biases on the way, and only these have shared experts or other mixers.
    assert (abs(parts.rest).max() > 1e-3) == (engine.model == "gpt2")
    assert (abs(parts.attn_rest).max() > 1e-3) == (engine.model in ("gpt2", "qwen3_5"))
    has_more = engine.model in ("gpt2", "qwen2_moe", "deepseek_v3")
    assert (abs(parts.mlp_rest).max() > 1e-3) == has_more


@pytest.mark.engine(Engine("mixtral", dtype="bfloat16"), Engine("cohere", dtype="float16"))
def test_half_precision_passes_its_own_checks(llm, engine):
    units = ["heads", "experts" if engine.model == "mixtral" else "neurons"]
    parts = attribute(llm, PROMPTS, ANSWERS, units=units)
    assert_by_hand(parts, engine.path, atol=0.15)


@pytest.mark.engine(CAPPED)
def test_a_soft_cap_is_refused_by_name_or_left_out(llm, engine):
    with pytest.raises(LensError, match=r"soft cap of .* uncapped=True"):
        attribute(llm, PROMPTS, ANSWERS)
    assert_by_hand(attribute(llm, PROMPTS, ANSWERS, uncapped=True), engine.path)
    with pytest.raises(LensError, match="soft cap"):
        attribute(llm, PROMPTS, ANSWERS)


@pytest.mark.engine(LLAMA)
def test_an_ablated_head_writes_nothing_and_a_steered_stream_is_refused(llm, engine):
    parts = attribute(llm, PROMPTS[0], ANSWERS[0], interventions=Ablate({2: [1]}, positions=-1))
    assert parts.heads.sel(layer=2, head=1) == 0
    logprobs = by_hand(engine.path, PROMPTS[0], [setting("z", 2, 0, [5], slice(32, 64))])[
        "logprobs"
    ]
    assert float(parts.total[0]) == pytest.approx(
        float(logprobs[-1, 77] - logprobs[-1, 301]), abs=1e-4
    )
    with pytest.raises(LensError, match="do not add up to its last stream"):
        attribute(llm, PROMPTS, ANSWERS, interventions=Steer(1, vector(128)))
    steer = Steer(1, vector(128), site="attn_out")
    parts = attribute(llm, PROMPTS, ANSWERS, interventions=steer)
    assert "No heads: in layer 1, they do not add up to attn_out" in repr(parts)
    with pytest.raises(LensError, match="in layer 1, they do not add up"):
        _ = parts.heads
    with pytest.raises(LensError, match="Cannot attribute to the heads"):
        attribute(llm, PROMPTS, ANSWERS, units="heads", interventions=steer)


@pytest.mark.engine(MIXTRAL)
def test_texts_chats_figures_and_refusals(llm):
    chat = [{"role": "user", "content": "The capital of France is"}]
    parts = attribute(llm, ["The capital of France is", chat], (" Paris", " Tokyo"))
    assert parts.total.right.values.tolist() == [" Paris"] * 2
    assert parts.total.prompt_text.values[1].endswith("assistant\n")
    assert (parts.experts != 0).sum("expert").values.tolist() == [[2] * 4] * 2
    np.testing.assert_allclose(parts.plot().data[0].z, parts.experts.mean("prompt"))
    best = parts.top(1).iloc[0]
    assert abs(best.logits) == max(
        abs(one.mean("prompt")).max() for one in (parts.heads, parts.experts)
    )
    assert all("write" in to_svg(parts.plot(units)) for units in ("heads", "layers"))
    with pytest.raises(LensError, match="it has no dense MLP"):
        parts.plot("neurons")
    for answers, said in (([(5, 6)] * 3, "3 pairs, and there are 2"), ((5, 5), "Both answers")):
        with pytest.raises(LensError, match=said):
            attribute(llm, ["a", "b"], answers)
