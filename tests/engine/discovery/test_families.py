"""Every family's structure is found, and what is not understood is refused."""

import numpy as np
import pytest

from lensvllm import LensError, capture, check, describe
from lensvllm.experiments.check import TOLERANCES
from lensvllm.plan.sites import READ_OUT, ROUTER, SITES, Origin
from lensvllm.reference import reference_sites
from tests.support.engines import Engine
from tests.support.recipes import RECIPES
from tests.support.releases import installed
from tests.support.truth import (
    assert_adds_up,
    assert_matches,
    assert_patterns,
    generate,
    reference,
    relative_error,
    token_prompt,
)

FAMILIES = [Engine(name) for name in RECIPES]
BACK_END = {"model_impl": "transformers"}
THROUGH_TRANSFORMERS = [
    *(Engine(name, options=BACK_END) for name in ("llama", "mixtral", "granite_moe")),
    *(Engine(name, runner="0.35") for name in ("qwen2", "qwen2_moe", "hunyuan_moe")),
]
LLAMA, MIXTRAL, DEEPSEEK = (Engine(name) for name in ("llama", "mixtral", "deepseek_v3"))


HALVED = [
    *(
        Engine(name, dtype=dtype)
        for name in ("mixtral", "cohere")
        for dtype in ("bfloat16", "float16")
    ),
    DEEPSEEK.but(dtype="float16"),
]
# vLLM runs GPTQ only on processors with AVX-512, so that one is in the matrix.
QUANTIZED = [Engine("llama_w8a8")]
# There vLLM itself leaves out logits_scaling; test_lens.py holds it to vLLM's own logprobs.
UNSCALED = Engine("granite_moe", options=BACK_END)

# The sites that each family lacks, with a part of the reason.
_DENSE = dict.fromkeys([*ROUTER, "shared_expert_out"], "dense model")
_SHARED = {"mlp_hidden": "mixture of experts"}
_MOE = _SHARED | {"shared_expert_out": "no shared expert"}
# In float32, a GPU runs these models with plain attention.
_LATENT = dict.fromkeys("qkvz", "latent attention (MLA)" if installed()[1] else "differ in size")
_PARALLEL = {"resid_mid": "side by side"}
LACKS = {
    **dict.fromkeys(["llama", "qwen2", "gemma2", "gemma3", "bloom", "gpt2", "llava"], _DENSE),
    **dict.fromkeys(["cohere", "gpt_neox"], _DENSE | _PARALLEL),
    "qwen3_moe": {"shared_expert_out": "no shared expert"},
    **dict.fromkeys(["mixtral", "olmoe", "granite_moe", "gpt_oss"], _MOE),
    **dict.fromkeys(["qwen2_moe", "hunyuan_moe"], _SHARED),
    "glm4_moe": {},
    **dict.fromkeys(["deepseek_v2", "deepseek_v3"], _LATENT),
    "gemma4_moe": _MOE,
    "llama_w8a8": _DENSE,
}


def assert_offers(llm, lacks):
    why_not = describe(llm).sites.why_not.drop("expert_output_norm")
    found = {site: why for site, why in why_not.items() if why}
    assert found.keys() == lacks.keys(), found
    assert all(lacks[site] in why for site, why in found.items()), found


def record_all(llm, but=()):
    sites = describe(llm).sites.drop(["expert_output_norm", *but])
    named = [70, 9] if "logits" in sites.index and sites.available["logits"] else None
    with capture(llm, sites=sites.index[sites.available], logit_tokens=named) as trace:
        outputs = generate(llm, [token_prompt(21), token_prompt(3, 1)], 4)
    return trace, outputs


def learn_again(llm):
    llm.collective_rpc(lambda outer: vars(outer.worker).pop("_lensvllm_state", None) and None)


def model_of(llm):
    learn_again(llm)
    return llm.apply_model(lambda model: model)[0]


@pytest.mark.engine(*FAMILIES, *THROUGH_TRANSFORMERS, Engine("llama_w8a8"))
def test_family_offers_the_sites_that_it_has(llm, engine):
    assert_offers(llm, LACKS[engine.model])


@pytest.mark.engine(*FAMILIES, *THROUGH_TRANSFORMERS)
def test_family_matches_transformers_at_every_site(llm, engine):
    # The reference cannot see BLOOM's heads; test_layer_sites.py works them out.
    but = {Engine("bloom"): "qkvz", UNSCALED: READ_OUT}.get(engine, ())
    trace, outputs = record_all(llm, but)
    rows = trace.dataset.compute()
    assert_matches(trace, outputs, engine.path)
    assert_adds_up(rows)
    if "q" in rows:
        assert_patterns(trace, engine.path)
    if llm.model_config.is_moe:
        # Gemma 4 weighs each expert by a learned factor, which no rule describes.
        unknown = {rule.scoring == "unknown" for rule in trace.rules.values()}
        assert unknown == {engine.model == "gemma4_moe"}
        for layer, rule in {} if any(unknown) else trace.rules.items():
            one = rows.sel(moe_layer=layer)
            ids, weights = rule.choose(one.router_logits.values)
            np.testing.assert_array_equal(np.sort(ids), np.sort(one.expert_ids))
            np.testing.assert_allclose(weights, one.expert_weights, rtol=1e-4)


@pytest.mark.engine(DEEPSEEK)
def test_biased_grouped_routing_stores_the_experts_used_not_the_top_logits(llm):
    rows = record_all(llm)[0].dataset.compute()
    top_logits = np.sort(np.argsort(rows.router_logits.values)[..., -3:])
    assert (top_logits != np.sort(rows.expert_ids)).any(-1).mean() > 0.2
    np.testing.assert_allclose(rows.expert_weights.sum("slot"), 2.5, rtol=1e-5)
    assert rows.moe_layer.values.tolist() == [1, 2, 3]
    assert "sigmoid scores, with a correction bias, within the best 2 of 4" in repr(describe(llm))


@pytest.mark.engine(DEEPSEEK)
def test_dense_first_layers_have_no_router(llm):
    with capture(llm, layers=0) as trace:
        pass
    assert list(trace.dataset.data_vars) == ["resid_post"]
    for options in ({"moe_layers": [0, 1]}, {"layers": 0, "sites": "router"}):
        with (
            pytest.raises(LensError, match=r"MoE layers of .* are 1 to 3"),
            capture(llm, **options),
        ):
            pass


@pytest.mark.engine(Engine("gpt_oss", options=BACK_END))
def test_experts_that_cannot_be_tapped_are_refused_not_left_out(llm, engine):
    with pytest.raises(LensError, match=r"fused MoE layer.* from embed, resid_post"), capture(llm):
        pytest.fail("the block was entered")
    assert_matches(*record_all(llm), engine.path)
    assert "Not compared: expert_ids, since its experts" in check(llm).summary


@pytest.mark.engine(Engine("glm4_moe", dtype="float16"))
def test_weights_whose_scale_vllm_drops_in_float16_are_refused(llm):
    with pytest.raises(LensError, match="dtype='bfloat16'"), capture(llm):
        pytest.fail("the block was entered")
    assert "vLLM's own log-probabilities differ" in check(llm).summary


@pytest.mark.engine(Engine("gpt2"))
def test_routers_of_gpt2_are_refused_before_any_generation(llm):
    with pytest.raises(LensError, match="dense model"), capture(llm, sites="router"):
        pytest.fail("the block was entered")
    assert "dense" in describe(llm).sites.why_not["expert_ids"]


@pytest.mark.engine(*HALVED)
def test_rounding_costs_no_site_and_rescales_none(llm, engine):
    assert_offers(llm, LACKS[engine.model])
    trace = record_all(llm)[0]
    rows = trace[0].compute()
    inner = [n for n, site in SITES.items() if site.origin in (Origin.ADDITION, Origin.INNER)]
    sites = [site for site in rows.data_vars if site in (*inner, "lens_probs", "top_logprobs")]
    truth = reference_sites(reference(engine.path), rows.token_id.values, sites=sites)
    # As in check(): rounding flips some experts, so the median token counts.
    tolerance = TOLERANCES[engine.dtype]
    for site in sites:
        own = rows.dense_layer.values if "dense_layer" in rows[site].dims else slice(None)
        errors = relative_error(rows[site].values, truth[site][:, own])
        assert np.median(errors, 0).max() < tolerance, site
    assert_adds_up(rows, tolerance)
    rules = trace.dataset.attrs.get("attention", {})
    assert len(rules) == 4 * ("q" in rows)
    assert not any(rule["problem"] for rule in rules.values())


@pytest.mark.engine(*HALVED, *QUANTIZED)
def test_half_precision_and_quantized_models_follow_transformers(llm):
    result = check(llm)
    assert result.ok, result
    assert result.layers.resid_post.notna().all()


@pytest.mark.engine(MIXTRAL.but(dtype="bfloat16"))
def test_a_minority_of_garbage_rows_fails_the_check_in_half_precision(llm, monkeypatch):
    def spoil(assembler, values):
        values["resid_post"].view(np.uint16)[::10] = 0

    monkeypatch.setattr("lensvllm.recording.assembly.Assembler._normalize", spoil)
    assert not check(llm)


@pytest.mark.engine(MIXTRAL.but(dtype="bfloat16"), MIXTRAL.but(dtype="float16"), *QUANTIZED)
def test_half_precision_and_quantized_rows_are_stored_bit_for_bit_as_plain_hooks_see_it(llm):
    model, seen = model_of(llm), []
    describe(llm)
    hook = model.model.layers[2].register_forward_hook(lambda _, __, out: seen.append(sum(out)))
    with hook, capture(llm, layers=2) as trace:
        generate(llm, token_prompt(9), 3)
    expected = np.concatenate([rows.float().cpu().numpy() for rows in seen])
    np.testing.assert_array_equal(trace.dataset.resid_post[:, 0], expected)


@pytest.mark.engine(LLAMA)
def test_a_stream_that_is_not_understood_is_refused(llm, monkeypatch):
    model = model_of(llm).model
    norm = model.norm.forward
    # An architecture that weighs the two halves of the stream its own way.
    weigh = lambda x, residual=None: norm(x) if residual is None else norm(3 * x, residual)  # noqa: E731
    monkeypatch.setattr(model.norm, "forward", weigh)
    try:
        with pytest.raises(LensError, match="not understood"), capture(llm):
            pytest.fail("the block was entered")
        assert describe(llm).sites.available.to_dict()["embed"]
        with pytest.raises(LensError, match="not understood"):
            check(llm)
    finally:
        learn_again(llm)


@pytest.mark.engine(LLAMA)
def test_each_layers_convention_is_learned_on_its_own(llm, engine, monkeypatch):
    layers = model_of(llm).model.layers
    first, second = layers[1].forward, layers[2].forward

    def already_added(*args):
        hidden, residual = first(*args)
        return hidden + residual, residual

    monkeypatch.setattr(layers[1], "forward", already_added)
    monkeypatch.setattr(layers[2], "forward", lambda at, hidden, _: second(at, hidden, None))
    try:
        assert_matches(*record_all(llm), engine.path)
    finally:
        learn_again(llm)


def route_inside_the_kernel(llm, monkeypatch):
    from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts

    # No such kernel runs on an x86 CPU, so vLLM's modular one is put behind their interface.
    for layer in model_of(llm).model.layers:
        experts = layer.block_sparse_moe.experts.routed_experts

        def fused(x, router_logits, experts=experts, **_):
            weights, ids = select_experts(x, router_logits, 2, False, True)
            with monkeypatch.context() as inner:
                inner.setattr(type(experts.quant_method), "is_monolithic", False)
                return experts.forward_modular(x=x, topk_weights=weights, topk_ids=ids)

        monkeypatch.setattr(experts, "forward_monolithic", fused)
        monkeypatch.setattr(type(experts.quant_method), "is_monolithic", True)


@pytest.mark.engine(MIXTRAL)
def test_ids_of_a_kernel_that_routes_internally_are_marked_recomputed(llm, engine, monkeypatch):
    route_inside_the_kernel(llm, monkeypatch)
    try:
        trace, outputs = record_all(llm)
    finally:
        learn_again(llm)
    assert all(rule.recomputed for rule in trace.rules.values())
    assert "recomputed" in repr(trace)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(LLAMA)
def test_a_last_layer_whose_mlp_adds_nothing_still_shows_its_stream(llm, engine, monkeypatch):
    describe(llm)
    (state,) = llm.collective_rpc(lambda worker: worker._lensvllm_state)
    monkeypatch.setattr(state, "model", None)
    (ours,) = llm.apply_model(lambda model: model.model.layers[-1].mlp)
    theirs = reference(engine.path).model.layers[-1].mlp

    def silence(module, arguments, output):
        return output * 0

    with ours.register_forward_hook(silence), theirs.register_forward_hook(silence):
        with capture(llm) as trace:
            outputs = generate(llm)
        assert_matches(trace, outputs, engine.path)
