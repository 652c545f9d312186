"""The reference's sites inside layers, and its lens, against cases worked from the weights."""

import numpy as np
import pytest

from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.reference import reference_sites
from tests.reference.test_sites import IDS, rms_norm, softmax, weights_of
from tests.support.checkpoints import checkpoint
from tests.support.truth import reference


def sites_of(name, *sites, **options):
    return reference_sites(reference(str(checkpoint(name))), IDS, sites=sites, **options)


def first_layer(name):
    return {k.removeprefix("model.layers.0."): v for k, v in weights_of(name).items()}


def silu(x):
    return x / (1 + np.exp(-x))


def test_a_llama_layer_matches_hand_computation():
    name = "model.layers.0.self_attn.k_proj"
    inner = "attn_out", "resid_mid", "mlp_out", "q", "k", "v", "z", "mlp_hidden"
    sites, w = sites_of("llama", *inner, name), first_layer("llama")
    x = rms_norm(sites["embed"], w["input_layernorm.weight"], 1e-6)
    q, k, v = ((x @ w[f"self_attn.{n}_proj.weight"].T).reshape(7, -1, 32) for n in "qkv")
    np.testing.assert_allclose(sites[name], k.reshape(7, 64), atol=1e-4)
    turn = np.exp(1j * np.arange(7)[:, None, None] * 10000 ** (-np.arange(16) / 16))
    q, k = ((t[..., :16] + 1j * t[..., 16:]) * turn for t in (q, k))
    q, k = (np.concatenate([t.real, t.imag], -1) for t in (q, k))
    scores = np.einsum("qhd,khd->hqk", q, k.repeat(2, 1)) / 32**0.5
    z = np.einsum("hqk,khd->qhd", softmax(np.where(np.tri(7), scores, -np.inf)), v.repeat(2, 1))
    added = z.reshape(7, 128) @ w["self_attn.o_proj.weight"].T
    x = rms_norm(sites["embed"] + added, w["post_attention_layernorm.weight"], 1e-6)
    neurons = silu(x @ w["mlp.gate_proj.weight"].T) * (x @ w["mlp.up_proj.weight"].T)
    mlp = neurons @ w["mlp.down_proj.weight"].T
    expected = added, sites["embed"] + added, mlp, q, k, v, z, neurons
    for site, values in zip(inner, expected, strict=True):
        np.testing.assert_allclose(sites[site][:, 0], values, atol=1e-4, err_msg=site)


def test_the_shared_experts_output_includes_its_gate():
    sites, w = sites_of("qwen2_moe", "shared_expert_out", "resid_mid"), first_layer("qwen2_moe")
    x = rms_norm(sites["resid_mid"][:, 0], w["post_attention_layernorm.weight"], 1e-6)
    gate, up, down = (w[f"mlp.shared_expert.{n}_proj.weight"].T for n in ("gate", "up", "down"))
    share = 1 / (1 + np.exp(-x @ w["mlp.shared_expert_gate.weight"].T))
    expected = share * ((silu(x @ gate) * (x @ up)) @ down)
    np.testing.assert_allclose(sites["shared_expert_out"][:, 0], expected, atol=1e-4)


def test_the_lens_of_a_middle_layer_goes_through_the_final_norm_and_the_soft_cap():
    sites = sites_of("gemma2", "lens", "logprobs", candidates=3, logit_tokens=[9, 4])
    w = weights_of("gemma2")
    normed = rms_norm(sites["resid_post"][:, 1], 1 + w["model.norm.weight"], 1e-6)
    logits = 3 * np.tanh(normed @ w["model.embed_tokens.weight"].T / 3)
    probs, best = softmax(logits), np.argsort(-logits)[:, :3]
    own = probs[range(6), IDS[1:]]
    expected = {
        "lens_logits": logits[:, [9, 4]],
        "lens_token_ids": best,
        "lens_probs": np.take_along_axis(probs, best, 1),
        "lens_entropy": -(probs * np.log(probs)).sum(1),
        "lens_logprob": [*np.log(own), np.nan],
        "lens_rank": [*(probs[:6] > own[:, None]).sum(1), -1],
    }
    for site, values in expected.items():
        np.testing.assert_allclose(sites[site][:, 1], values, atol=1e-4, err_msg=site)
    np.testing.assert_allclose(sites["next_logprob"], sites_of("gemma2")["next_logprob"], atol=1e-5)
    np.testing.assert_allclose(sites["logits"], sites["lens_logits"][:, -1], atol=1e-5)


def test_layers_without_a_dense_mlp_hold_nan():
    is_absent = np.isnan(sites_of("qwen3_moe", "mlp_hidden")["mlp_hidden"])
    assert is_absent.mean((0, 2)).tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "site"),
    [
        ("gpt_neox", "resid_mid"),
        ("mixtral", "mlp_hidden"),
        ("mixtral", "shared_expert_out"),
        ("llama", "router"),
    ],
)
def test_a_site_that_the_model_lacks_is_refused(name, site):
    with pytest.raises(UnsupportedError, match=site):
        sites_of(name, site)


@pytest.mark.parametrize(
    ("site", "options", "message"),
    [
        ("atn_out", {}, "attn_out"),
        ("model.layers.0.mlpp", {}, "has no module"),
        ("logits", {}, "logit_tokens="),
        ("logits", {"logit_tokens": 512}, "0 to 511"),
        ("lens", {"candidates": 0}, "from 1 to 512"),
    ],
)
def test_bad_arguments_are_refused_and_leave_no_hook(site, options, message):
    with pytest.raises(UsageError, match=message):
        sites_of("llama", site, **options)
    modules = reference(str(checkpoint("llama"))).modules()
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in modules)
