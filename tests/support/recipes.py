"""The tiny checkpoints: for each name, a Transformers model type and its configuration."""

VOCABULARY = 512

_DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_MOE = _DENSE | {"intermediate_size": 128, "num_experts_per_tok": 2}
_QWEN_MOE = _MOE | {"num_experts": 8, "moe_intermediate_size": 64}
# vLLM's CPU kernel for latent attention takes only the real model's head sizes.
_DEEPSEEK = _MOE | {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
}
_GEMMA3 = _DENSE | {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "tie_word_embeddings": True,
}
_WITHOUT_GQA = {key: value for key, value in _DENSE.items() if key != "num_key_value_heads"}

RECIPES = {
    "llama": ("llama", _DENSE),
    "mixtral": ("mixtral", _MOE | {"num_local_experts": 8}),
    "qwen2_moe": (
        "qwen2_moe",
        _QWEN_MOE
        | {"num_experts": 12, "num_experts_per_tok": 4, "num_key_value_heads": 4}
        | {"shared_expert_intermediate_size": 256, "norm_topk_prob": False},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _QWEN_MOE | {"head_dim": 32, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
    "olmoe": ("olmoe", _MOE | {"num_experts": 8, "num_key_value_heads": 4}),
    "granite_moe": (
        "granitemoe",
        _MOE
        | {"num_local_experts": 8, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
        | {"attention_multiplier": 0.125, "logits_scaling": 2.0},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        _DEEPSEEK
        | {"q_lora_rank": None, "n_shared_experts": 2, "routed_scaling_factor": 1.5}
        | {"topk_method": "group_limited_greedy", "norm_topk_prob": False},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        _DEEPSEEK
        | {"q_lora_rank": 64, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
        | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True},
    ),
    "hunyuan_moe": (
        "hunyuan_v1_moe",
        _DENSE
        | {"intermediate_size": 128, "head_dim": 32, "num_experts": 8, "moe_topk": 2}
        | {"use_qk_norm": True, "use_mixed_mlp_moe": True, "num_shared_expert": 1},
    ),
    "gpt_oss": (
        "gpt_oss",
        _MOE
        | {"num_local_experts": 8, "head_dim": 64, "sliding_window": 16}
        | {"max_position_embeddings": 131072},
    ),
    "glm4_moe": (
        "glm4_moe",
        _MOE
        | {"head_dim": 32, "n_routed_experts": 8, "moe_intermediate_size": 64}
        | {"routed_scaling_factor": 2.5},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _DENSE
        | {"head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
        | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 0, "enable_moe_block": True, "num_experts": 8}
        | {"top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "qwen2": ("qwen2", _DENSE),
    "gemma3": ("gemma3_text", _GEMMA3),
    # Caps so low that they bend most scores and logits; and one head of keys, for two ranks.
    "gemma2": (
        "gemma2",
        _GEMMA3
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
        | {"query_pre_attn_scalar": 16, "num_key_value_heads": 1},
    ),
    "bloom": (
        "bloom",
        {"vocab_size": VOCABULARY, "hidden_size": 128, "n_layer": 4, "n_head": 4}
        | {"bos_token_id": 0, "eos_token_id": 2},
    ),
    "cohere": ("cohere", _DENSE | {"tie_word_embeddings": True, "logit_scale": 0.25}),
    "gpt2": (
        "gpt2",
        {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 4, "n_head": 4}
        | {"bos_token_id": 0, "eos_token_id": 2},
    ),
    "gpt_neox": ("gpt_neox", _WITHOUT_GQA),
    "llava": (
        "llava",
        {
            "text_config": _DENSE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
            "vision_config": {"model_type": "clip_vision_model", "hidden_size": 64}
            | {"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
            | {"image_size": 28, "patch_size": 14},
            "image_token_index": 3,
            "image_seq_length": 4,
            "tie_word_embeddings": False,
        },
    ),
}

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_chunk_size": 16}
_ALTERNATING = {"layer_types": ["linear_attention", "full_attention"] * 2}
LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, **_ALTERNATING}

# Checkpoints for one test file each, so the tests of every family leave them out.
EXTRA_RECIPES = {
    # One for each way of building a layer. The sweep has the other families.
    "nemotron_h": (
        "nemotron_h",
        {key: value for key, value in _DENSE.items() if key != "num_hidden_layers"}
        | {"hybrid_override_pattern": "M-*-", "head_dim": 32, "n_groups": 2}
        | {"mamba_num_heads": 4, "mamba_head_dim": 64, "ssm_state_size": 32, "chunk_size": 16},
    ),
    "granite4": (
        "granitemoehybrid",
        _MOE
        | _MAMBA
        | _ALTERNATING
        | {"shared_intermediate_size": 64, "residual_multiplier": 0.6}
        | {"attention_multiplier": 0.125, "position_embedding_type": "nope"},
    ),
    "falcon_h1": (
        "falcon_h1",
        _DENSE
        | _MAMBA
        | {
            "mamba_d_ssm": 256,
            "head_dim": 32,
            "mamba_rms_norm": True,
            "mamba_norm_before_gate": False,
        }
        | {"attention_out_multiplier": 0.7, "ssm_out_multiplier": 0.4, "ssm_in_multiplier": 0.9},
    ),
    "lfm2": (
        "lfm2",
        _DENSE
        | {
            "full_attn_idxs": [1, 3],
            "tie_word_embeddings": True,
            "conv_dim": 128,
            "block_dim": 128,
            "block_ff_dim": 256,
        },
    ),
    "qwen3_5": ("qwen3_5_text", _DENSE | LINEAR_ATTENTION | {"head_dim": 256}),
    "llama4": (
        "llama4_text",
        _MOE
        | {"head_dim": 32, "intermediate_size_mlp": 256, "num_local_experts": 8}
        | {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA3
        | {"global_head_dim": 32, "hidden_size_per_layer_input": 16}
        | {"vocab_size_per_layer_input": VOCABULARY},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": _DENSE
            | {"head_dim": 32, "vocab_size": VOCABULARY + 4}
            | {"rope_parameters": {"mrope_section": [4, 6, 6], "mrope_interleaved": True}},
            "vision_config": {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}
            | {"depth": 3, "num_heads": 2, "deepstack_visual_indexes": [0, 1]},
            **{"image_token_id": VOCABULARY, "video_token_id": VOCABULARY + 1},
            **{"vision_start_token_id": VOCABULARY + 2, "vision_end_token_id": VOCABULARY + 3},
        },
    ),
    # Deep enough for the layer 12 of the docstrings' examples.
    "deep_moe": (
        "qwen3_moe",
        _QWEN_MOE | {"head_dim": 32, "num_hidden_layers": 14, "mlp_only_layers": [0]},
    ),
    # Rows as wide as an 8B model's for little compute, to time the way to disk.
    "wide": (
        "llama",
        _DENSE
        | {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 32}
        | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32},
    ),
}
