"""Bad interventions are refused before any generation, and leave no file and a live engine."""

import numpy as np
import pytest
import torch
import xarray as xr

from lensvllm import (
    Ablate,
    BiasRouter,
    ForceRouting,
    Hook,
    LensError,
    MaskExperts,
    Patch,
    ScaleExperts,
    Steer,
    capture,
    intervene,
)
from tests.engine.discovery.test_families import DEEPSEEK, LLAMA, MIXTRAL
from tests.support.treated import PROMPT, REPORTED, assert_logprobs
from tests.support.truth import generate

ONES = np.ones(128)
BY_LAYER = xr.DataArray(np.ones((2, 128)), {"layer": [0, 1]}, ("layer", "hidden"))


def assert_refused(llm, refused, store):
    for given, message in refused:
        with pytest.raises(LensError, match=message), capture(llm, store, interventions=given):
            pytest.fail(f"the block was entered with {given}")
    assert not store.exists()
    assert len(generate(llm)) == 3


@pytest.mark.engine(MIXTRAL)
def test_bad_vectors_places_and_rows(llm, tmp_path):
    refused = [
        (Steer, "Steer'> is no intervention"),
        (["steer"], "'steer' is no intervention"),
        (Steer(1, np.ones(127)), r"shape \(127,\), and one row of resid_post has \(128,\)"),
        (Steer([1, 2], np.ones((3, 128))), r"or \(2, 128\) with one for each layer"),
        (Steer(1, "happy"), "must be numbers"),
        (Steer(1, ONES * np.nan), "NaN or an infinity"),
        (Steer(1, ONES, 1e39), "times its scale holds NaN or an infinity"),
        (Steer(1, ONES, "2"), "must be a finite number"),
        (Steer(1, 0 * ONES, match_norm=True), "length 0"),
        (Steer(2, BY_LAYER), "no vector for layer 2"),
        (Steer([0, 1], BY_LAYER.rename(layer="mood")), "for each 'mood', not for each layer"),
        (Steer(None, BY_LAYER, site="model.layers.2.self_attn"), "has a layer dimension"),
        (Steer(4, ONES), "has layers 0 to 3"),
        (Steer(ONES, 1), "must be an integer"),
        (Steer(1, ONES, site="resid_pre"), "'resid_post' of the layer before"),
        (Steer(1, ONES, site="embed"), "embed has no layers"),
        (Steer(1, ONES, site="expert_weights"), "cannot be changed directly"),
        (Steer(1, ONES, site="logits"), "cannot be changed directly"),
        (Steer(1, ONES, requests=-1), "count from 0"),
        (Steer(1, ONES, requests=[]), "requests is empty"),
        (Steer(1, ONES, requests=[True, False]), "must be an integer"),
        (Steer(1, ONES, positions="last"), "not known in time"),
        (Steer(1, ONES, positions=slice(None, None, -1)), "positive step"),
        (Ablate(1, head=4), "z has heads 0 to 3"),
        (Ablate(1, "k", head=2), "k has heads 0 to 1"),
        (Ablate(1, "attn_out", head=0), "goes with the sites q, k, v and z"),
        (Ablate(1, "z", neuron=0), "has heads, not neurons"),
        (Ablate(1, neuron=0), "the MLP is a mixture of experts"),
        (Ablate(1, direction=ONES, mean=ONES), "direction= alone"),
        (Ablate(1, direction=0 * ONES), "no direction"),
        (Hook("resid_post", print), "takes a function first"),
    ]
    assert_refused(llm, refused, tmp_path / "store")


@pytest.mark.engine(MIXTRAL)
def test_bad_experts(llm, tmp_path):
    refused = [
        (MaskExperts([3, 7]), "takes experts by layer"),
        (MaskExperts({1: [8]}), "names 8, and its experts are 0 to 7"),
        (MaskExperts({1: [-1]}), "names -1"),
        (MaskExperts({1: torch.arange(8) < 3}), "must be an integer"),
        (MaskExperts({4: [0]}), "has layers 0 to 3"),
        (MaskExperts({3: [0], -1: [1]}), "names layer 3 twice"),
        (MaskExperts({1: range(7)}), "as few as 1 experts"),
        (ScaleExperts({1: [0]}), "and one scale"),
        (ScaleExperts({1: {0: 2}}, 2), "and one scale"),
        (BiasRouter({1: [0]}, -np.inf), "must be a finite number"),
        (ForceRouting({1: [0]}), "uses 2 different experts"),
        (ForceRouting({1: {3}}), "uses 2 different experts"),
        (ForceRouting({1: [5, 5]}), "uses 2 different experts"),
        (ForceRouting({1: [[0, 1], [2]]}), "all of one length"),
        (ForceRouting({1: [0, 1]}, weights=True), "are for a source trace"),
    ]
    assert_refused(llm, refused, tmp_path / "store")


@pytest.mark.engine(MIXTRAL)
def test_bad_sources(llm, tmp_path, monkeypatch):
    with capture(llm, sites="resid_post", layers=1, tokens="sampling") as source:
        generate(llm, [PROMPT] * 2, 2)
    refused = [
        (Patch(source.dataset, 1), "from a Trace, not from a Dataset"),
        (Patch(source, 2), r"needs layer 2, and its source has \[1\]"),
        (Patch(source, 1, "mlp_out"), "Capture the source with sites='mlp_out'"),
        (Patch(source, 1, source_requests=2), "has no request 2"),
        (Patch(source, 1, source_requests=[0, 1], requests=[0]), "one for each"),
        (Patch(source, 1, source_requests=[0, 1], requests=[0, 0]), "names a request twice"),
        (Patch(source, 1, positions=0), "lacks position 0"),
        (Patch(source, 1, positions=slice(5, 10**12)), "lacks position 7"),
        (Ablate(2, mean=source), "no rows of resid_post in layer 2"),
        (ForceRouting(source), "needs expert_ids"),
    ]
    assert_refused(llm, refused, tmp_path / "store")
    monkeypatch.setattr("lensvllm.interventions.targets.MOST_PATCH_BYTES", 1000)
    assert_refused(llm, [(Patch(source, 1), "Take fewer requests")], tmp_path / "store")


@pytest.mark.engine(LLAMA, DEEPSEEK)
def test_a_dense_layer_has_no_experts(llm, tmp_path):
    assert_refused(llm, [(MaskExperts({0: [1]}), "dense (model|layer)")], tmp_path / "store")


@pytest.mark.engine(LLAMA)
def test_an_array_for_all_heads_out_of_order_is_refused(llm, tmp_path):
    given = Patch(np.ones((4, 32)), 1, head=[3, 2, 1, 0])
    assert_refused(llm, [(given, "ascending order")], tmp_path / "store")


@pytest.mark.engine(LLAMA)
def test_logprobs_that_would_miss_a_change_are_not_recorded(llm):
    given = Steer(None, ONES, site="model.norm")
    with (
        pytest.raises(LensError, match=r"would miss a change to model\.norm"),
        capture(llm, sites="logprobs", interventions=given),
    ):
        pytest.fail("the block was entered")


@pytest.mark.engine(MIXTRAL)
def test_blocks_do_not_nest(llm, engine):
    with intervene(llm), pytest.raises(LensError, match="interventions= you need"), capture(llm):
        pytest.fail("the block was entered")
    assert_logprobs(engine.path, generate(llm, PROMPT, 2, **REPORTED)[0], [])


@pytest.mark.engine(MIXTRAL.but(dtype="float16"))
def test_values_that_the_dtype_cannot_hold_are_an_error_and_reach_no_cache(llm):
    (caches,) = llm.collective_rpc(lambda outer: outer.worker.model_runner.kv_caches)
    with torch.inference_mode():
        torch._foreach_zero_(caches)
    with pytest.raises(LensError, match="Use a smaller scale"), intervene(llm, Steer(0, ONES, 1e5)):
        generate(llm, PROMPT, 2)
    assert all(cache.any() and cache.isfinite().all() for cache in caches)
