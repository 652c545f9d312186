"""Experts computed again from vLLM's weights are those of Transformers, or are refused."""

import numpy as np
import pytest
import torch

from lensvllm import LensError, LensWarning, activation_ranges, capture, describe
from tests.support.engines import Engine
from tests.support.fleet import EP, PP, TP
from tests.support.ranges import assert_ranges, expert_calls
from tests.support.releases import installed
from tests.support.truth import generate, reference, token_prompt

MIXTRAL = Engine("mixtral")
FAMILIES = [Engine(name) for name in ("gpt_oss", "gemma4_moe", "deepseek_v3")]


def record(llm):
    with capture(llm, sites=["expert_ids", "expert_output_norm"]) as trace:
        generate(llm, [token_prompt(9), token_prompt(2, 1)], 3)
    return trace


def norm_errors(trace, path):
    """Against the norms of Transformers' own experts, each run alone with a weight of 1."""
    import torch

    errors = []
    for number, rows in enumerate(trace):
        calls = expert_calls(reference(path), trace.token_ids(number)[:-1].tolist()).values()
        ids, norms = rows.expert_ids.values, rows.expert_output_norm.values
        assert len(calls) == ids.shape[1]
        for layer, (experts, hidden, _) in enumerate(calls):
            for slot in range(ids.shape[2]):
                chosen = torch.from_numpy(ids[:, layer, slot, None].astype(np.int64))
                with torch.no_grad():
                    truth = experts(hidden.flatten(0, -2), chosen, torch.ones(chosen.shape))
                errors += list(abs(norms[:, layer, slot] / truth.norm(dim=-1).numpy() - 1))
    return np.array(errors)


def routed_experts(llm):
    from lensvllm.engine.worker import expert_math

    expert_math._proven.clear()
    layers = llm.apply_model(lambda model: model)[0].model.layers
    return [layer.block_sparse_moe.experts.routed_experts for layer in layers]


@pytest.mark.engine(MIXTRAL, *FAMILIES, TP, EP, PP)
def test_output_norms_are_those_of_transformers_experts(llm, engine):
    assert norm_errors(record(llm), engine.path).max() < 1e-4


@pytest.mark.engine(MIXTRAL)
def test_a_long_step_is_computed_a_few_rows_at_a_time(llm, engine, monkeypatch):
    from lensvllm.engine.worker import expert_math

    outputs, sizes = expert_math.ExpertMath.outputs, []
    monkeypatch.setattr(expert_math, "_VALUES_AT_ONCE", most := 4 * 2 * 128)
    monkeypatch.setattr(
        expert_math.ExpertMath,
        "outputs",
        lambda *given: (result := outputs(*given), sizes.append(result.numel()))[0],
    )
    assert norm_errors(record(llm), engine.path).max() < 1e-4
    assert max(sizes) == most


@pytest.mark.engine(MIXTRAL.but(dtype="bfloat16"), MIXTRAL.but(dtype="float16"))
def test_the_layout_is_proved_in_half_precision_too(llm, engine):
    assert np.median(norm_errors(record(llm), engine.path)) < 2e-2


def _unpacked(weight):
    experts, outputs, inputs = weight.shape
    if weight.is_cuda:
        return weight
    return weight.view(experts, outputs // 16, inputs, 16).mT.reshape(weight.shape)


def _paired(weight):
    experts, outputs, inputs = weight.shape
    pairs = weight.view(experts, outputs // 16, 16, inputs // 2, 2).transpose(2, 3)
    return pairs.reshape(weight.shape)


def _in_blocks(weight):
    gate, up = (half.split(32, 1) for half in weight.chunk(2, 1))
    return torch.cat([block for pair in zip(up, gate, strict=True) for block in pair], 1)


LAYOUTS = {
    "plain, as Triton": lambda first, down: (first, down),
    "up before gate, as FlashInfer": lambda first, down: (first.roll(first.shape[1] // 2, 1), down),
    "in pairs, as AMX": lambda first, down: (_paired(first), _paired(down)),
    "in blocks, as on Hopper": lambda first, down: (_in_blocks(first), down),
    "shuffled": lambda first, down: (first.flip(2), down),
}


def rearrange(llm, monkeypatch, layout):
    """Show lensvllm the weights as another back end keeps them. The kernel keeps its own."""
    for layer in routed_experts(llm):
        own = layer.w13_weight, layer.w2_weight
        shown = LAYOUTS[layout](*(_unpacked(weight.data) for weight in own))
        for name, weight in zip(("w13_weight", "w2_weight"), shown, strict=True):
            monkeypatch.setitem(layer._parameters, name, weight)
        kernel = layer.quant_method.moe_kernel

        def apply(original=kernel.apply, own=own, **given):
            return original(**given | {"w1": own[0], "w2": own[1]})

        monkeypatch.setattr(kernel, "apply", apply)


@pytest.mark.engine(MIXTRAL)
@pytest.mark.parametrize(
    "layout", [n for n in list(LAYOUTS)[:-1] if installed()[1] or "AMX" not in n]
)
def test_other_back_ends_layouts_are_found_from_the_kernels_output(
    llm, engine, monkeypatch, layout
):
    rearrange(llm, monkeypatch, layout)
    try:
        assert norm_errors(record(llm), engine.path).max() < 1e-4
    finally:
        routed_experts(llm)


@pytest.mark.engine(MIXTRAL)
def test_an_unknown_layout_is_refused_and_costs_only_the_down_projections(llm, engine, monkeypatch):
    rearrange(llm, monkeypatch, "shuffled")
    with pytest.raises(LensError, match=r"layer.*, the back end .* layout"):
        record(llm)
    assert not describe(llm).sites.available["expert_output_norm"]
    warning = r"no ranges for .*experts.w2 and 3 more: .* layout"
    with pytest.warns(LensWarning, match=warning), activation_ranges(llm) as ranges:
        outputs = generate(llm)
    assert list(ranges.missing) == [
        f"model.layers.{layer}.block_sparse_moe.experts.w2" for layer in range(4)
    ]
    with pytest.raises(LensError, match="layout"):
        ranges.absmax("layers.1.block_sparse_moe.experts.3.w2")
    assert "layers.1.block_sparse_moe.experts.w1" in ranges
    assert_ranges(ranges, outputs, engine.path, whole=False)


@pytest.mark.engine(MIXTRAL)
def test_what_cannot_be_computed_again_is_refused_with_its_reason(llm, monkeypatch):
    layer = routed_experts(llm)[2]
    describe(llm)
    # These stand-ins cannot run, so the model must not be examined again for them.
    monkeypatch.setattr("lensvllm.engine.worker.rpc_handlers._weights_changed", lambda state: False)
    for owner, name, value, reason in [
        (layer._parameters, "w2_weight", layer.w2_weight.to(torch.int8), "quantized"),
        (layer, "swiglu_limit", 7.0, "clamped silu"),
        (layer, "apply_router_weight_on_input", True, "scales an expert's input"),
        (layer.moe_config, "is_lora_enabled", True, "enable_lora"),
        (layer.moe_config.moe_parallel_config, "enable_eplb", True, "enable_eplb"),
    ]:
        with monkeypatch.context() as patches:
            patches.setitem(owner if isinstance(owner, dict) else vars(owner), name, value)
            with pytest.raises(LensError, match=rf"in layer 2, .*{reason}"):
                record(llm)
