"""The sizes in published models' configs, in their own spellings.

DeepSeek V2 and V3 agree with their makers' files, BLOOM with its training script, and Mixtral and
Qwen-MoE with Transformers' defaults. The others agree with copies of their configs in public
repositories, apart from Hunyuan's depth, which its published count of parameters confirms.
"""


def _sizes(model_type, layers, hidden, heads, width, vocabulary, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": width,
        "vocab_size": vocabulary,
        "torch_dtype": "bfloat16",
        **others,
    }


LLAMA_3_8B = _sizes("llama", 32, 4096, 32, 14336, 128256, num_key_value_heads=8)
MIXTRAL = _sizes("mixtral", 32, 4096, 32, 14336, 32000, num_key_value_heads=8)
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": None}

_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "v_head_dim": 128}
_LATENT |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "moe_layer_freq": 1}
DEEPSEEK_V2 = _sizes("deepseek_v2", 60, 5120, 128, 12288, 102400, **_LATENT)
DEEPSEEK_V2 |= {"n_routed_experts": 160, "n_shared_experts": 2, "num_experts_per_tok": 6}
DEEPSEEK_V2 |= {"moe_intermediate_size": 1536, "first_k_dense_replace": 1}
DEEPSEEK_V3 = _sizes("deepseek_v3", 61, 7168, 128, 18432, 129280, **_LATENT)
DEEPSEEK_V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
DEEPSEEK_V3 |= {"moe_intermediate_size": 2048, "first_k_dense_replace": 3}
DEEPSEEK_MOE = _sizes("deepseek", 28, 2048, 16, 10944, 102400, first_k_dense_replace=1)
DEEPSEEK_MOE |= {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
DEEPSEEK_MOE |= {"moe_intermediate_size": 1408}

QWEN_7B = _sizes("qwen", 32, 4096, 32, 22016, 151936, kv_channels=128, no_bias=True)
QWEN_MOE = _sizes("qwen2_moe", 24, 2048, 16, 5632, 151936, num_key_value_heads=16)
QWEN_MOE |= {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
QWEN_MOE |= {"shared_expert_intermediate_size": 5632}
QWEN_MOE |= {"sliding_window": 32768, "use_sliding_window": False}

HUNYUAN_LARGE = _sizes("hunyuan", 64, 6400, 80, 18304, 129024, num_key_value_heads=8)
HUNYUAN_LARGE |= {"num_experts": 16, "moe_topk": 1, "num_shared_expert": 1}
HUNYUAN_LARGE |= {"use_mixed_mlp_moe": True, "use_qk_norm": True, "tie_word_embeddings": True}
HUNYUAN_LARGE |= {"use_cla": True, "cla_share_factor": 2}

CHATGLM3 = {"model_type": "chatglm", "num_layers": 28, "hidden_size": 4096, "kv_channels": 128}
CHATGLM3 |= {"num_attention_heads": 32, "ffn_hidden_size": 13696, "padded_vocab_size": 65024}
CHATGLM3 |= {"multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True}
CHATGLM3 |= {"add_bias_linear": False, "rmsnorm": True, "torch_dtype": "float16"}

BLOOM = {"model_type": "bloom", "n_embed": 14336, "n_layer": 70, "num_attention_heads": 112}
BLOOM |= {"vocab_size": 250880, "n_inner": None}
FALCON_40B = {"model_type": "RefinedWeb", "hidden_size": 8192, "n_layer": 60, "n_head": 128}
FALCON_40B |= {"n_head_kv": 8, "vocab_size": 65024, "parallel_attn": True, "bias": False}
