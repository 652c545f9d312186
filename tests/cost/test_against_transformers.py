"""Parameters and FLOPs agree with Transformers' own models, built from the same settings."""

import copy

import pytest

from lensvllm import estimate_cost
from lensvllm.cost.families import FAMILIES
from tests.cost import published
from tests.support.recipes import RECIPES

# No two sizes are equal, so that one cannot stand in for another.
SIZES = {"vocab_size": 136, "hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 6}
WIDE = SIZES | {"intermediate_size": 112, "pad_token_id": None}
GQA = WIDE | {"num_key_value_heads": 2}
HEAD = GQA | {"head_dim": 24}
BIASED = {"attention_bias": True}
WINDOW = {"sliding_window": 10}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 3}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
DEEPSEEK = EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1}
DEEPSEEK |= {"n_group": 1, "topk_group": 1}
LATENT = WIDE | DEEPSEEK | {"kv_lora_rank": 28, "num_key_value_heads": 6, "q_lora_rank": 44}
LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 14}
QWEN_MOE = GQA | EXPERTS | {"num_experts": 8}
MIXTRAL = GQA | {"num_local_experts": 8, "num_experts_per_tok": 3}
NEW_FALCON = SIZES | {"new_decoder_architecture": True, "num_kv_heads": 2}
GPT2 = {"vocab_size": 136, "n_embd": 96, "n_layer": 4, "n_head": 6, "n_positions": 50}
DELTA = HEAD | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
DELTA |= {"linear_key_head_dim": 10, "linear_value_head_dim": 14}
DELTA_MOE = DELTA | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 72}
GRANITE4 = MIXTRAL | {"layer_types": ["mamba", "attention"] * 2, "shared_intermediate_size": 72}
GRANITE4 |= {"mamba_n_heads": 12, "mamba_expand": 2, "mamba_d_state": 10, "mamba_n_groups": 2}
GRANITE4 |= {"mamba_d_conv": 3, "mamba_chunk_size": 8}
NEMOTRON = HEAD | {"mamba_num_heads": 4, "mamba_head_dim": 14, "ssm_state_size": 10, "n_groups": 2}
NEMOTRON |= {"conv_kernel": 3, "chunk_size": 8, "hybrid_override_pattern": "M-*-"}
NEMOTRON_MOE = NEMOTRON | EXPERTS | {"n_routed_experts": 8, "hybrid_override_pattern": "ME*-"}
NEMOTRON_MOE |= {"moe_shared_expert_intermediate_size": 72}
GEMMA4 = HEAD | WINDOW | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
SMALL_GEMMA4 = GEMMA4 | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 120}
SMALL_GEMMA4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
GEMMA4_MOE |= {"moe_intermediate_size": 40, "attention_k_eq_v": True}

CASES = [
    ("bloom", {"vocab_size": 136, "n_embed": 96, "n_layer": 4, "n_head": 6}),
    ("cohere", GQA),
    ("cohere", GQA | BIASED | {"use_qk_norm": True}),
    ("deepseek_v2", LATENT | {"q_lora_rank": None}),
    ("deepseek_v3", LATENT | BIASED),
    ("falcon", SIZES),
    ("falcon", SIZES | {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("falcon", NEW_FALCON),
    ("falcon", NEW_FALCON | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 112}),
    ("gemma", HEAD),
    ("gemma2", HEAD | WINDOW),
    ("gemma3_text", HEAD | WINDOW | {"sliding_window_pattern": 4}),
    ("gemma4_text", SMALL_GEMMA4),
    ("gemma4_text", GEMMA4_MOE | {"num_global_key_value_heads": 1}),
    ("glm", HEAD),
    ("glm4", HEAD),
    ("glm4_moe", HEAD | DEEPSEEK | BIASED | {"use_qk_norm": True}),
    ("gpt2", GPT2),
    ("gpt2", GPT2 | {"n_inner": 112, "tie_word_embeddings": False}),
    ("gpt_neox", WIDE),
    ("gpt_oss", MIXTRAL | HEAD | WINDOW),
    ("granite", GQA),
    ("granitemoe", MIXTRAL | {"tie_word_embeddings": True}),
    ("granitemoehybrid", GRANITE4 | {"mamba_proj_bias": True}),
    ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0}),
    ("hunyuan_v1_dense", HEAD | {"use_cla": False, "cla_share_factor": 2}),
    ("hunyuan_v1_moe", HEAD | {"num_experts": 8, "moe_topk": [3, 3, 3, 3]}),
    ("llama", WIDE),
    ("llama", HEAD | BIASED | {"mlp_bias": True, "tie_word_embeddings": True}),
    ("llama4_text", MIXTRAL | HEAD | {"intermediate_size_mlp": 72, "interleave_moe_layer_step": 2}),
    ("mistral", GQA | WINDOW),
    ("mixtral", MIXTRAL),
    ("nemotron_h", NEMOTRON | {"mlp_bias": True}),
    ("nemotron_h", NEMOTRON_MOE),
    ("nemotron_h", NEMOTRON_MOE | {"moe_latent_size": 52}),
    ("olmo2", GQA),
    ("olmoe", GQA | {"num_experts": 8, "num_experts_per_tok": 3}),
    ("phi3", GQA),
    ("qwen2", GQA | WINDOW),
    ("qwen2", GQA | QWEN_WINDOW),
    ("qwen2_moe", QWEN_MOE | QWEN_WINDOW | {"shared_expert_intermediate_size": 72}),
    ("qwen3", HEAD),
    ("qwen3_5_text", DELTA),
    ("qwen3_5_moe_text", DELTA_MOE),
    ("qwen3_next", DELTA_MOE | {"mlp_only_layers": [1], "full_attention_interval": 2}),
    ("qwen3_moe", QWEN_MOE | HEAD | {"mlp_only_layers": [1], "decoder_sparse_step": 2}),
]
BATCH, PROMPT, OUTPUT = 2, 8, 6
each_case = pytest.mark.parametrize(("kind", "settings"), CASES, ids=[kind for kind, _ in CASES])


def build(kind, settings, device="meta"):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **copy.deepcopy(settings))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, **eager).eval()


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_every_family_that_transformers_has_is_a_case():
    from transformers import CONFIG_MAPPING

    assert {kind for kind, _ in CASES} == {kind for kind in FAMILIES if kind in CONFIG_MAPPING}


@each_case
def test_parameters_are_exactly_those_of_the_model_on_the_meta_device(kind, settings):
    model = build(kind, settings)
    routed = sum(size(part) for name, part in model.named_modules() if name.endswith(".experts"))
    # As a file has it, with defaults left out; and as a trace has it, with all of them.
    for config in (settings | {"model_type": kind}, model.config):
        cost = estimate_cost(config, input_len=1, output_len=1)
        assert cost.parameters == size(model)
        assert cost.active_parameters == size(model) - routed * 5 // 8


@pytest.mark.parametrize("name", ["MIXTRAL", "DEEPSEEK_V2", "BLOOM"])
def test_parameters_are_exact_at_full_size(name):
    settings = dict(config := getattr(published, name))
    model = build(settings.pop("model_type"), settings)
    assert estimate_cost(config, input_len=1, output_len=1).parameters == size(model)


def test_a_multimodal_model_counts_as_its_language_model_and_says_so():
    settings = RECIPES["llava"][1]
    cost = estimate_cost(settings | {"model_type": "llava"}, input_len=1, output_len=1)
    assert cost.parameters == size(build(*RECIPES["llama"]))
    assert "Only the language model" in repr(cost)


def unlike_vllm(model, by_module):
    """The FLOPs of recurrences, which Transformers chunks, and of Llama 4's idle experts."""

    def flops(name):
        return sum(by_module.get(f"{type(model).__name__}.{name}", {}).values())

    total = 0
    for name, module in model.named_modules():
        if hasattr(module, "conv1d"):
            projections = (f"{name}.{own}" for own, _ in module.named_children() if "proj" in own)
            total += flops(name) - sum(map(flops, projections))
        elif type(module).__name__ == "Llama4TextExperts":
            total += flops(name) * 5 // 8
    return total


@pytest.mark.parametrize(
    ("kind", "settings", "layers", "state", "channels", "passes"),
    [
        ("qwen3_5_text", DELTA, 3, 4 * 10 * 14, 96, 3),
        ("nemotron_h", NEMOTRON, 1, 4 * 14 * 10, 96, 2),
    ],
)
def test_a_recurrence_costs_the_same_at_every_position(
    kind, settings, layers, state, channels, passes
):
    config = settings | {"model_type": kind, "dtype": "bfloat16"}
    found = estimate_cost(config, batch=BATCH, input_len=PROMPT, output_len=OUTPUT).components
    found, rows = found.loc["recurrence"], BATCH * (OUTPUT - 1)
    # Nemotron-H keeps its state in float32. The convolution of width 3 keeps two rows.
    held = layers * (state * (4 if kind == "nemotron_h" else 2) + 2 * channels * 2)
    assert found.kv_cache_bytes == BATCH * held
    assert found.decode_bytes == 2 * rows * held + (OUTPUT - 1) * found.weight_bytes
    assert found.decode_flops == 2 * rows * layers * (passes * state + 3 * channels)


@each_case
def test_flops_are_those_that_torch_counts(kind, settings):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    model, cache, counted = build(kind, settings, "cpu"), None, []
    for rows in [PROMPT] + [1] * (OUTPUT - 1):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            ids = torch.randint(3, 100, (BATCH, rows))
            output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache = output.past_key_values
        # The table of rotary angles is a product here, and is looked up in vLLM.
        by_module = counter.get_flop_counts().items()
        angles = sum(sum(n.values()) for name, n in by_module if name.endswith("rotary_emb"))
        counted.append(counter.get_total_flops() - angles - unlike_vllm(model, dict(by_module)))

    config = settings | {"model_type": kind}
    cost = estimate_cost(config, batch=BATCH, input_len=PROMPT, output_len=OUTPUT)
    attention = cost.components.loc["attention"]
    # Eager attention computes the whole square, and then masks the future.
    masked = attention.prefill_flops * (PROMPT - 1) / (PROMPT + 1)
    recurrence = cost.components.loc["recurrence"]
    prefill_flops = cost.prefill_flops - recurrence.prefill_flops
    assert prefill_flops + masked == pytest.approx(counted[0], rel=1e-9)
    if "kv_lora_rank" not in settings:
        assert cost.decode_flops - recurrence.decode_flops == sum(counted[1:])
        return
    # Transformers expands every cached latent at every step; vLLM attends to them as they are.
    pairs, rows = BATCH * sum(range(PROMPT + 1, PROMPT + OUTPUT)), BATCH * (OUTPUT - 1)
    expanding = 2 * 4 * 28 * 6 * (12 + 14) * (pairs - rows)
    expanded, absorbed = (2 * 4 * 6 * width * pairs for width in (12 + 8 + 14, 28 + 8 + 28))
    assert attention.decode_flops == absorbed
    assert cost.decode_flops - absorbed + expanded + expanding == sum(counted[1:])
