"""A tiny configuration for any model type: its defaults, with each size that it has cut down."""

from tests.support.recipes import EXTRA_RECIPES, RECIPES, VOCABULARY

_SIZES = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "word_embed_proj_dim"], 128),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "intermediate_size_mlp"], 256),
    **dict.fromkeys(["dense_intermediate_size", "ffn_hidden_size"], 256),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads"], 4),
    **{"num_key_value_heads": 2, "head_dim": 32, "rotary_dim": 16, "sliding_window": 16},
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "num_experts_per_token"], 2),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "shared_intermediate_size"], 64),
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_dense_layers": 1},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_nextn_predict_layers": 0},
    **{"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None},
}
# vLLM's CPU kernel for latent attention takes only the real models' head sizes.
_LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 64}
_VISION = {
    **dict.fromkeys(["hidden_size", "embed_dim", "intermediate_size"], 64),
    **dict.fromkeys(["num_hidden_layers", "depth", "num_attention_heads", "num_heads"], 2),
    **{"out_hidden_size": 128, "deepstack_visual_indexes": [0, 1], "fullatt_block_indexes": [1]},
}
_TESTED = dict((EXTRA_RECIPES | RECIPES).values())

_HALVES = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_DENSE_FIRST = {"first_k_dense_replace": 1}
_LFM2 = _TESTED["lfm2"] | {"layer_types": ["conv", "full_attention"] * 2}


def _mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


# Published configs have keys that vLLM reads and that Transformers' defaults lack.
_OWN = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1} | _HALVES,
    "axk1": {"first_k_dense_replace": 0},
    # vLLM gives these a window one longer than Transformers does.
    **{kind: {"sliding_window": 64} for kind in ("cohere2", "cohere2_moe")},
    "cosmos3_edge_text": _mrope(4, 6, 6),
    "emu3_text_model": {"pad_token_id": 0},
    "exaone4_5": {"vision_config": {"num_key_value_heads": 2}},
    "falcon": {"ffn_hidden_size": 512},
    "gemma3n_text": _HALVES | {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4": {
        "text_config": _TESTED["gemma4_text"]
        | {"model_type": "gemma4_text", "enable_moe_block": False}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY},
        "vision_config": {"model_type": "gemma4_vision", "num_key_value_heads": 2}
        | _VISION
        | {"head_dim": 32},
    },
    "glm4_moe_lite": _DENSE_FIRST | {"moe_layer_freq": 1, "topk_method": "noaux_tc"},
    "glm4v_moe_text": {"head_dim": 32, "use_qk_norm": False}
    | _mrope(2, 3, 3, partial_rotary_factor=0.5),
    **dict.fromkeys(["glm4v_text", "glm_ocr_text", "paddleocr_vl_text"], _mrope(4, 6, 6)),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text"], _mrope(4, 6, 6)),
    "gpt_bigcode": {"num_key_value_heads": 1},
    "hy_v3": _DENSE_FIRST | {"expert_hidden_dim": 64, "route_norm": True, "qk_norm": True},
    "lfm2_moe": _LFM2,
    "mamba2": {"num_heads": 4, "head_dim": 64, "n_groups": 1, "state_size": 32, "chunk_size": 16},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "n_mamba_heads": 4,
        "num_key_value_heads": 4,
    },
}
"""What else a type needs to be valid when tiny, or to have every kind of its layers."""


def tiny_settings(model_type):
    from transformers import CONFIG_MAPPING

    if model_type in _TESTED:
        return _TESTED[model_type]
    default = CONFIG_MAPPING[model_type]().to_dict()
    settings = _shrunk(default, _SIZES)
    if default.get("kv_lora_rank"):
        settings.pop("head_dim", None)
        settings |= _LATENT
    if text := default.get("text_config"):
        kind = text["model_type"]
        settings["text_config"] = tiny_settings(kind) | {"model_type": kind}
    if vision := default.get("vision_config"):
        settings["vision_config"] = vision | _shrunk(vision, _VISION)
    return _merged(settings, _OWN.get(model_type, {}))


def _shrunk(default, sizes):
    return {key: size for key, size in sizes.items() if key in default}


def _merged(settings, more):
    nested = {
        key: value | more[key]
        for key, value in settings.items()
        if key in more and isinstance(value, dict)
    }
    return settings | more | nested
