"""An intervention on experts gives what the same change by hand gives in Transformers."""

import numpy as np
import pytest
import torch

from lensvllm import (
    Ablate,
    BiasRouter,
    ForceRouting,
    LensError,
    MaskExperts,
    Patch,
    ScaleExperts,
    capture,
    intervene,
)
from tests.engine.discovery.test_families import (
    BACK_END,
    DEEPSEEK,
    MIXTRAL,
    learn_again,
    route_inside_the_kernel,
)
from tests.recording.test_parallel import EP, ONE, PP, TP
from tests.support.by_hand import Change, by_hand, weigh
from tests.support.engines import Engine
from tests.support.fleet import MIXTRALS
from tests.support.treated import DONOR, LENGTH, PROMPT, adding, assert_cases, setting
from tests.support.truth import generate, reference

MASK = [0, 1, 2, 5]


def donate(llm, path):
    with capture(llm, sites="router") as trace:
        generate(llm, DONOR, 1)
    return trace, by_hand(path, DONOR["prompt_token_ids"])


def logit_cases(source, donor):
    """What needs only the gate's logits to be changed."""
    count = source.rules[1].experts
    favour = torch.zeros(count).index_fill(0, torch.tensor([3, 6]), 3.0)
    return {
        "mask": (
            MaskExperts({1: MASK, -1: [7, 4]}),
            [Change("mask", 1, MASK), Change("mask", 3, [7, 4])],
        ),
        "mask while decoding": (
            MaskExperts({(1, 2): MASK}, positions="sampling"),
            [Change("mask", layer, MASK, slice(LENGTH - 1, None)) for layer in (1, 2)],
        ),
        "bias": (BiasRouter({2: [3, 6]}, 3), adding("router_logits", 2, favour)),
        "bias and mask": (
            [MaskExperts({2: [3, 0]}), BiasRouter({2: {3: 3, 6: 3}})],
            [Change("mask", 2, [3, 0]), adding("router_logits", 2, favour)],
        ),
        "patched logits": (
            Patch(source, 1, "router_logits"),
            setting("router_logits", 1, donor["router_logits", 1], slice(LENGTH)),
        ),
    }


def choice_cases(config, source, donor):
    rule, prompt = source.rules[1], slice(LENGTH)
    factors = torch.ones(rule.experts).index_fill(0, torch.tensor(MASK), 0.0)
    factors[7] = 2.5
    ids = [7, 0, 3, 5][: rule.top_k]
    table = [ids, [expert + 1 if expert < 7 else 2 for expert in ids]]

    def force(layer, forced, positions=None, weights=None):
        def choose(own, _, logits):
            chosen = torch.as_tensor(forced).expand_as(own)
            return chosen, weigh(config, logits, chosen) if weights is None else weights

        return Change("choice", layer, choose, positions)

    scale = ScaleExperts({1: {**dict.fromkeys(MASK, 0), 7: 2.5}})
    scaled = Change("choice", 1, lambda ids, weights, _: (ids, weights * factors[ids]))
    return {
        "scale": (scale, scaled),
        "given ids": (ForceRouting({2: ids}), force(2, ids)),
        "ids for each position": (
            ForceRouting({1: np.array(table)}, positions=[LENGTH, 1]),
            force(1, table, [LENGTH, 1]),
        ),
        "a trace's ids": (
            ForceRouting(source),
            [force(layer, donor["expert_ids", layer], prompt) for layer in source.rules],
        ),
        "a trace's weights too": (
            ForceRouting(source, 2, weights=True),
            force(2, donor["expert_ids", 2], prompt, donor["expert_weights", 2]),
        ),
        "forced experts are scaled": ([scale, ForceRouting({1: ids})], [force(1, ids), scaled]),
    }


@pytest.mark.engine(
    *MIXTRALS[:2],
    ONE,
    DEEPSEEK,
    Engine("deepseek_v2"),
    Engine("granite_moe"),
    Engine("mixtral", options=BACK_END),
    Engine("qwen2_moe", runner="0.35"),
    Engine("hunyuan_moe", runner="0.35"),
    TP,
    PP,
    EP,
)
def test_experts_are_changed_as_by_hand_and_recorded_after_the_change(llm, engine):
    source, donor = donate(llm, engine.path)
    cases = logit_cases(source, donor) | choice_cases(reference(engine.path).config, source, donor)
    assert_cases(llm, engine.path, cases, ["resid_post", "router"])


@pytest.mark.engine(ONE, TP)
def test_experts_are_changed_where_nothing_is_recorded(llm, engine):
    source, donor = donate(llm, engine.path)
    cases = logit_cases(source, donor) | choice_cases(reference(engine.path).config, source, donor)
    assert_cases(llm, engine.path, cases)


@pytest.mark.engine(DEEPSEEK)
def test_a_correction_bias_lifts_no_masked_expert(llm, engine):
    bias = reference(engine.path).model.layers[2].mlp.gate.e_score_correction_bias
    favourites = bias.topk(5).indices.tolist()
    # With every score near 0, the bias alone chooses.
    lower, lowered = BiasRouter({2: range(16)}, -14), adding("router_logits", 2, torch.tensor(-14))
    cases = {
        "bias alone": (lower, lowered),
        "masked": ([lower, MaskExperts({2: favourites})], [lowered, Change("mask", 2, favourites)]),
    }
    trace = assert_cases(llm, engine.path, cases, ["router"])
    with capture(llm, interventions=Patch(trace, 2, "router_logits", source_requests=2)) as again:
        generate(llm, DONOR, 1)
    for rows, is_used in [(trace[1], True), (trace[2], False), (again[0], False)]:
        assert np.isin(rows.expert_ids.sel(moe_layer=2), favourites).any() == is_used
    rows = trace[2].sel(moe_layer=2)
    ids, _ = trace.rules[2].choose(rows.router_logits.values)
    np.testing.assert_array_equal(np.sort(ids), np.sort(rows.expert_ids))


@pytest.mark.engine(DEEPSEEK)
def test_a_mask_that_may_starve_the_winning_groups_is_refused(llm):
    starving = MaskExperts({1: [e for e in range(16) if e % 4]})
    with pytest.raises(LensError, match="as few as 2 experts"), intervene(llm, starving):
        pytest.fail("the block was entered")


@pytest.mark.engine(MIXTRAL)
@pytest.mark.parametrize(
    "other", [ForceRouting({1: [0, 7]}), MaskExperts({1: [3, 4, 6]}), Ablate(1, "router_logits")]
)
def test_a_masked_expert_that_is_used_after_all_is_an_error(llm, other):
    with (
        pytest.raises(LensError, match="Layer 1 used an expert that MaskExperts forbids"),
        intervene(llm, MaskExperts({1: MASK}), other, BiasRouter({1: [0]}, 1)),
    ):
        generate(llm)


@pytest.mark.engine(Engine("hunyuan_moe", runner="0.35"))
def test_a_gate_that_routes_by_itself_is_not_changed_as_a_module(llm):
    gate = Ablate(None, "model.layers.1.mlp.gate*")
    with pytest.raises(LensError, match="Change the site router_logits"), intervene(llm, gate):
        pytest.fail("the block was entered")


@pytest.mark.engine(Engine("gemma4_moe"))
def test_under_an_unknown_rule_only_what_needs_no_rule_is_allowed(llm):
    with capture(llm, interventions=MaskExperts({1: MASK})) as source:
        generate(llm, PROMPT, 1)
    assert not np.isin(source.dataset.expert_ids.sel(moe_layer=1), MASK).any()
    with pytest.raises(LensError, match="weights=True"), intervene(llm, ForceRouting(source)):
        pytest.fail("the block was entered")
    with capture(llm, interventions=ForceRouting(source, weights=True)) as again:
        generate(llm, PROMPT, 1)
    np.testing.assert_allclose(again.dataset.resid_post, source.dataset.resid_post, atol=1e-4)


def routes_internally(name):
    """Whether vLLM's first choice of a kernel for MXFP4 does, under that ``moe_backend``."""
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    return mxfp4.backend_to_kernel_cls(mxfp4.map_mxfp4_backend(name)[0])[0].is_monolithic()


@pytest.mark.engine(MIXTRAL)
def test_a_kernel_that_routes_internally_takes_changed_logits_only(llm, engine, monkeypatch):
    route_inside_the_kernel(llm, monkeypatch)
    try:
        source, donor = donate(llm, engine.path)
        assert source.rules[1].recomputed
        assert_cases(llm, engine.path, logit_cases(source, donor), ["resid_post", "router"])
        for refused in (ScaleExperts({1: [0]}, 0), ForceRouting(source)):
            with pytest.raises(LensError, match="routes internally"), intervene(llm, refused):
                pytest.fail("the block was entered")
        for quantization, kernel in ((None, "triton"), ("gpt_oss_mxfp4", "marlin")):
            monkeypatch.setattr(llm.model_config, "quantization", quantization)
            with pytest.raises(LensError, match=f"'{kernel}'"), intervene(llm, refused):
                pytest.fail("the block was entered")
        assert [routes_internally(name) for name in ("triton", "marlin")] == [True, False]
    finally:
        learn_again(llm)
