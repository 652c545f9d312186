"""Layers that mix tokens without attention, that have one block only, or several side by side."""

import numpy as np
import pytest
import torch
import xarray as xr

import lensvllm
from lensvllm import Ablate, LensError, Patch, Steer, capture, check, describe, intervene
from tests.engine.discovery.test_families import record_all
from tests.support.by_hand import logprob_gap
from tests.support.engines import Engine
from tests.support.treated import DONOR, LOGPROB_TOLERANCE, PROMPT, REPORTED, fed, vector
from tests.support.truth import (
    TOLERANCE,
    assert_adds_up,
    assert_matches,
    generate,
    reference,
    relative_error,
)

KINDS = {
    "nemotron_h": ["Mamba", "MLP", "attention", "MLP"],
    "granite4": ["Mamba + MoE", "attention + MoE"] * 2,
    "falcon_h1": ["attention + Mamba + MLP"] * 4,
    "lfm2": ["convolution + MLP", "attention + MLP"] * 2,
    "qwen3_5": ["linear attention + MLP", "attention + MLP"] * 2,
    "llama4": ["attention + MLP", "attention + MoE"] * 2,
}
NEMOTRON, GRANITE, FALCON, LFM2, _, LLAMA4 = ENGINES = [Engine(name) for name in KINDS]
_BY_HEAD = {"q": [1, 3], "k": [1, 3], "v": [1, 3], "z": [1, 3]}
OWN_AXES = {
    "nemotron_h": {site: [2] for site in _BY_HEAD}
    | {"attn_out": [0, 2], "mlp_in": [1, 3], "mlp_out": [1, 3], "mlp_hidden": [1, 3]},
    **dict.fromkeys(["granite4", "lfm2", "qwen3_5"], _BY_HEAD),
    "falcon_h1": {},
    "llama4": {"mlp_hidden": [0, 2]},
}


DIVIDED = [LFM2.but(pp=2), GRANITE.but(tp=2), LLAMA4.but(tp=2), Engine("qwen3_5", tp=2)]


@pytest.mark.engine(*ENGINES, matrix=[*DIVIDED, GRANITE.but(runner="0.35")])
def test_every_site_matches_in_the_layers_that_have_it(llm, engine):
    assert describe(llm).layers.kind.tolist() == KINDS[engine.model]
    trace, outputs = record_all(llm)
    rows = trace.dataset.compute()
    assert {"attn_out", "mlp_out", "z", "lens_probs"} <= set(rows)
    assert ("resid_mid" in rows) == (engine.model != "nemotron_h")
    assert ("shared_expert_out" in rows) == (engine.model in ("granite4", "llama4"))
    dims = {site: rows[site].dims[1] for site in rows if rows[site].ndim > 2}
    own = {site: dim for site, dim in dims.items() if dim not in ("layer", "moe_layer")}
    assert {site: rows[dim].values.tolist() for site, dim in own.items()} == OWN_AXES[engine.model]
    assert_matches(trace, outputs, engine.path)
    assert_adds_up(rows)


def changed_by_hand(path, output, changes):
    """``changes`` maps the names of modules among the layers to what becomes of their output."""
    model, hooks = reference(path), []
    for name, change in changes.items():

        def hook(_, __, out, change=change):
            return (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

        hooks.append(model.model.layers.get_submodule(name).register_forward_hook(hook))
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([fed(output)]), use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return logprob_gap(output, output.outputs[0], logits.log_softmax(-1))


ADDED = vector(128)
CHANGES = {
    "nemotron_h": (
        [Ablate(None, "attn_out"), Steer(1, ADDED, site="mlp_out")],
        {"0.mixer": torch.zeros_like, "2.mixer": torch.zeros_like, "1.mixer": ADDED.add},
    ),
    "granite4": (
        [Ablate(0, "mlp_out"), Steer(2, ADDED, site="mlp_out")],
        dict.fromkeys(["0.block_sparse_moe", "0.shared_mlp"], torch.zeros_like)
        | {"2.block_sparse_moe": (ADDED / 0.6).add},
    ),
    "falcon_h1": (
        [Ablate(1, "attn_out")],
        dict.fromkeys(["1.mamba", "1.self_attn"], torch.zeros_like),
    ),
    "lfm2": ([Steer(2, ADDED, site="attn_out")], {"2.conv": ADDED.add}),
}


@pytest.mark.engine(NEMOTRON, GRANITE, FALCON, LFM2, matrix=DIVIDED[:2])
def test_a_change_reaches_the_whole_sum_and_a_filled_argument(llm, engine):
    given, changes = CHANGES[engine.model]
    with intervene(llm, given):
        (output,) = generate(llm, PROMPT, 3, **REPORTED)
    assert changed_by_hand(engine.path, output, changes) < LOGPROB_TOLERANCE
    assert changed_by_hand(engine.path, output, {}) > 25 * LOGPROB_TOLERANCE


@pytest.mark.long
@pytest.mark.engine(NEMOTRON.but(compiled=True), LFM2.but(compiled=True))
def test_compiled_taps_record_and_change_a_hybrid(llm, engine):
    (given, changes), sites = CHANGES[engine.model], ["attn_out", "mlp_out", "resid_post"]
    with lensvllm.compile_taps(llm, sites, progress=False):
        with capture(llm, sites=sites) as trace:
            outputs = generate(llm)
        with capture(llm, interventions=given) as changed:
            (output,) = generate(llm, PROMPT, 3, **REPORTED)
    assert not trace.steps.eager.any()
    assert not changed.steps.eager.any()
    assert_matches(trace, outputs, engine.path)
    assert changed_by_hand(engine.path, output, changes) < LOGPROB_TOLERANCE


@pytest.mark.engine(LLAMA4, matrix=[LLAMA4.but(tp=2)])
def test_llama_4_is_changed_in_the_channel_order_of_transformers(llm):
    with capture(llm, sites=["q", "k"], layers=0) as plain:
        generate(llm, PROMPT, 1)
    added = vector(4, 32)
    with capture(llm, sites="q", layers=0, interventions=Steer(0, added, site="q")) as steered:
        generate(llm, PROMPT, 1)
    np.testing.assert_allclose(steered.dataset.q, plain.dataset.q + added.numpy(), atol=1e-5)


@pytest.mark.engine(Engine("gemma4"))
def test_a_layers_own_embedding_is_not_taken_for_part_of_its_mlp(llm, engine):
    with pytest.raises(LensError, match="adds a third term"), capture(llm, sites="mlp_out"):
        pytest.fail("the block was entered")
    assert_matches(*record_all(llm), engine.path)


@pytest.mark.engine(NEMOTRON)
def test_a_dense_model_whose_config_speaks_of_experts_gets_the_dense_default(llm):
    assert llm.model_config.is_moe
    with capture(llm) as trace:
        generate(llm)
    assert list(trace.dataset) == ["resid_post"]
    assert "dense model" in describe(llm).sites.why_not["expert_ids"]


@pytest.mark.engine(NEMOTRON)
def test_a_layer_that_lacks_the_site_is_refused_with_the_cause(llm):
    assert "layers 1, 3: MLP" in describe(llm).facts["kinds"]
    assert describe(llm).layers.lacks[2] == "resid_mid, mlp_in, mlp_out, mlp_hidden"
    refused = {
        "in layer 0, it mixes tokens with Mamba, not with attention.* have it: 2": ("z", [0, 2]),
        "in layer 1, it has no token mixer.* have it: 0, 2": ("attn_out", 1),
        "it has no MLP": ("resid_mid", None),
    }
    for message, (site, layers) in refused.items():
        with pytest.raises(LensError, match=message), capture(llm, sites=site, layers=layers):
            pytest.fail("the block was entered")
        with pytest.raises(LensError, match=message), intervene(llm, Ablate(layers, site)):
            pytest.fail("the block was entered")


@pytest.mark.engine(NEMOTRON)
def test_a_site_on_its_own_axis_is_selected_saved_and_compared(llm, engine, tmp_path):
    sites = ["resid_post", "attn_out", "mlp_out", "q", "k"]
    with capture(llm, tmp_path / "a.zarr", sites=sites) as trace:
        generate(llm, [PROMPT, DONOR], 2)
    with capture(llm, sites=["mlp_out"]) as alone:
        generate(llm, [PROMPT, DONOR], 2)
    whole, formats = trace.dataset.compute(), [t.dataset.lensvllm_format for t in (trace, alone)]
    assert (alone.dataset.layer.values.tolist(), formats) == ([1, 3], [2, 1])
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "a.zarr").mlp_out.compute(), whole.mlp_out)

    last = whole.mlp_out.sel(mlp_layer=[3])
    for narrowed in (some := trace.select(layer=[0, 3]), some.save(tmp_path / "b.zarr")):
        assert list(narrowed.dataset) == ["resid_post", "attn_out", "mlp_out"]
        xr.testing.assert_equal(narrowed.dataset.mlp_out.compute(), last)
        np.testing.assert_array_equal(narrowed[1].mlp_out, last[last.request.values == 1])
        (batch,) = narrowed.batches("mlp_out", layer=3)
        np.testing.assert_array_equal(np.sort(batch["mlp_out"], 0), np.sort(last[:, 0], 0))
    with pytest.raises(LensError, match="Give layer="):
        trace.select(mlp_layer=3)
    with pytest.raises(LensError, match="that site in layers 1, 3"):
        trace.activations.norms("mlp_out", layer=2)

    assert lensvllm.compare(trace, alone).errors.mlp_out.max() == 0
    errors = lensvllm.compare(lensvllm.replay(engine.path, trace), trace).errors
    assert (errors.q.dims[1], errors.to_dataarray().max() < TOLERANCE) == ("attention_layer", True)
    result = check(llm, sites=sites)
    assert (result.ok, result.layers.attn_out.notna().tolist()) == (True, [True, False] * 2)


@pytest.mark.engine(NEMOTRON)
def test_a_site_on_its_own_axis_is_drawn_projected_and_patched_from(llm, engine):
    sites = ["attn_out", "mlp_out", "q", "k"]
    with capture(llm, sites=sites) as trace:
        generate(llm, DONOR, 1)
    rows = trace.dataset.compute()
    assert trace.plot.norms(site="mlp_out").data[1].x.tolist() == [1, 3]
    assert trace.plot.attention().data
    assert "attention_layer" in repr(trace)
    with torch.no_grad():
        given = torch.tensor([DONOR["prompt_token_ids"]])
        (pattern,) = reference(engine.path)(input_ids=given, output_attentions=True).attentions
    np.testing.assert_allclose(trace.attention(0, 2), pattern[0], atol=TOLERANCE)

    directions = xr.DataArray(vector(4, 128), {"layer": range(4)}, ("layer", "hidden"))
    with capture(llm, sites=sites[:2], project=directions) as projected:
        generate(llm, DONOR, 1)
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    expected = xr.dot(rows.mlp_out, units.rename(layer="mlp_layer"), dim="hidden")
    np.testing.assert_allclose(projected.dataset.mlp_out_projection[..., 0], expected, atol=1e-4)

    changes = [Patch(trace, 3, "mlp_out"), Ablate(2, "attn_out", mean=trace)]
    with capture(llm, sites=sites[:2], interventions=changes) as patched:
        generate(llm, PROMPT, 1)
    found = patched.dataset.sel(mlp_layer=3, mixer_layer=2).compute()
    assert relative_error(found.mlp_out.values, rows.mlp_out.values[:, 1]).max() < 1e-6
    assert relative_error(found.attn_out.values, rows.attn_out.values[:, 1].mean(0)).max() < 1e-5
