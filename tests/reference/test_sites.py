import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lensvllm.errors import LensWarning, UnsupportedError, UsageError
from lensvllm.reference import load_model, reference_sites
from lensvllm.reference.loading import load_tokenizer
from tests.support.checkpoints import checkpoint
from tests.support.recipes import RECIPES

IDS = [17, 300, 42, 42, 511, 9, 260]
# name: (MoE layers, experts, slots)
ROUTED = {
    "mixtral": ([0, 1, 2, 3], 8, 2),
    "qwen2_moe": ([0, 1, 2, 3], 12, 4),
    "qwen3_moe": ([0, 2, 3], 8, 2),
    "olmoe": ([0, 1, 2, 3], 8, 2),
    "granite_moe": ([0, 1, 2, 3], 8, 2),
    "deepseek_v2": ([1, 2, 3], 16, 3),
    "deepseek_v3": ([1, 2, 3], 16, 3),
    "hunyuan_moe": ([0, 1, 2, 3], 8, 2),
    "gpt_oss": ([0, 1, 2, 3], 8, 2),
    "glm4_moe": ([1, 2, 3], 8, 2),
    "gemma4_moe": ([0, 1, 2, 3], 8, 2),
}


def weights_of(name):
    return load_file(checkpoint(name) / "model.safetensors")


def sites_of(name):
    return reference_sites(load_model(checkpoint(name)), IDS)


def rms_norm(x, weight, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("name", RECIPES)
def test_every_family_gives_its_streams_and_its_routers(name):
    import torch

    model = load_model(checkpoint(name))
    sites = reference_sites(model, IDS)
    with torch.no_grad():
        states = model(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    assert sites["resid_post"].shape == (len(IDS), 4, 128)
    np.testing.assert_array_equal(sites["embed"], states[0][0])
    # Transformers' last hidden state is already normed.
    np.testing.assert_array_equal(sites["resid_post"][:, :3], torch.stack(states[1:4], 2)[0])
    if name not in ROUTED:
        assert set(sites) == {"embed", "resid_post", "next_logprob"}
        return
    layers, experts, slots = ROUTED[name]
    assert sites["moe_layer"].tolist() == layers
    assert sites["router_logits"].shape == (len(IDS), len(layers), experts)
    assert sites["expert_ids"].shape == (len(IDS), len(layers), slots)
    assert (sites["router_logits"] < 0).any()
    assert (np.diff(sites["expert_weights"]) <= 0).all()


def test_last_layer_is_before_the_final_norm_and_logprobs_are_of_the_next_token():
    sites, weights = sites_of("llama"), weights_of("llama")
    normed = rms_norm(sites["resid_post"][:, -1], weights["model.norm.weight"], 1e-6)
    expected = np.log(softmax(normed @ weights["lm_head.weight"].T))[range(6), IDS[1:]]
    np.testing.assert_allclose(sites["next_logprob"], [*expected, np.nan], atol=1e-4)


def test_embed_includes_the_multiplier():
    table = weights_of("granite_moe")["model.embed_tokens.weight"]
    np.testing.assert_allclose(sites_of("granite_moe")["embed"], 3 * table[IDS], rtol=1e-6)


def test_mixtral_routing_of_the_first_token_matches_hand_computation():
    sites = sites_of("mixtral")
    w = {k.removeprefix("model.layers.0."): v for k, v in weights_of("mixtral").items()}
    x = w["model.embed_tokens.weight"][IDS[0]]
    # The first token attends to itself alone. Each of the 2 value heads serves 2 query heads.
    values = w["self_attn.v_proj.weight"] @ rms_norm(x, w["input_layernorm.weight"], 1e-5)
    x = x + w["self_attn.o_proj.weight"] @ values.reshape(2, 32).repeat(2, axis=0).ravel()
    x = rms_norm(x, w["post_attention_layernorm.weight"], 1e-5)
    logits = w["block_sparse_moe.gate.weight"] @ x
    best = np.argsort(-logits)[:2]
    np.testing.assert_allclose(sites["router_logits"][0, 0], logits, atol=1e-5)
    np.testing.assert_array_equal(sites["expert_ids"][0, 0], best)
    np.testing.assert_allclose(sites["expert_weights"][0, 0], softmax(logits[best]), atol=1e-5)


def test_deepseek_weights_carry_the_scaling_factor_and_ids_follow_the_bias():
    sites = sites_of("deepseek_v3")
    chosen = np.take_along_axis(1 / (1 + np.exp(-sites["router_logits"])), sites["expert_ids"], -1)
    expected = 2.5 * chosen / chosen.sum(-1, keepdims=True)
    np.testing.assert_allclose(sites["expert_weights"], expected, rtol=1e-5)
    assert (sites["expert_ids"] != np.argsort(-sites["router_logits"])[..., :3]).any()


def test_tied_experts_are_ordered_by_id():
    model = load_model(checkpoint("mixtral"))
    gate = model.model.layers[0].mlp.gate
    gate.weight.data.zero_()
    gate.top_k = 8
    for layer in model.model.layers[1:]:
        layer.mlp.gate.top_k = 8
    assert (reference_sites(model, IDS)["expert_ids"][:, 0] == np.arange(8)).all()


def test_no_hook_is_left_on_the_model():
    model = load_model(checkpoint("mixtral"))
    reference_sites(model, IDS)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_a_text_and_a_chat_give_what_their_tokens_give():
    model = load_model(checkpoint("llama"))
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    ids = load_tokenizer(checkpoint("llama")).encode(text)
    expected = reference_sites(model, ids)["resid_post"]
    for prompt in (text, [{"role": "user", "content": "Hi"}]):
        np.testing.assert_array_equal(reference_sites(model, prompt)["resid_post"], expected)
    with pytest.warns(LensWarning, match="two BOS"):
        reference_sites(model, "<|endoftext|>" * 2)


@pytest.mark.parametrize("ids", [[], [[1, 2]], [0.5], [512], [-1]])
def test_bad_token_ids_are_refused(ids):
    with pytest.raises(UsageError, match=r"[Tt]oken.id"):
        reference_sites(load_model(checkpoint("llama")), ids)


def test_model_whose_layers_cannot_be_found_is_refused():
    model = load_model(checkpoint("llama"))
    model.config.num_hidden_layers = 5
    with pytest.raises(UnsupportedError, match="0 lists of 5 layers"):
        reference_sites(model, IDS)


def test_checkpoint_with_a_missing_weight_is_refused(tmp_path):
    shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    weights = weights_of("llama")
    del weights["model.layers.2.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UnsupportedError, match="up_proj"):
        load_model(tmp_path)


def test_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="cannot load"):
        load_model(tmp_path)


def test_importing_the_package_does_not_import_torch():
    code = "import sys, lensvllm.reference; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
