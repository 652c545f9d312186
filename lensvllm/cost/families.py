"""What each ``model_type`` is made of, beyond the sizes that all configs give.

A config does not say whether its MLP is gated, or where it has biases and norms. So a type that is
not in ``FAMILIES`` is refused, however much it looks like one that is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lensvllm.cost.config import Config
from lensvllm.cost.mixers import (
    FULL,
    LINEAR,
    SLIDING,
    gated_delta,
    gemma4_attention,
    layer_kinds,
    mamba,
    nemotron_kinds,
)
from lensvllm.cost.parts import Mixer, Mixture, Traits, Weight


def _plain(c: Config, **traits: Any) -> Traits:
    return Traits(c.size("num_key_value_heads", c.size("num_attention_heads")), **traits)


def _biased(c: Config, default: bool = False, **traits: Any) -> Traits:
    bias = c.flag("attention_bias", default)
    return _plain(c, **{"qkv_bias": bias, "out_bias": bias} | traits)


def _llama(c: Config) -> Traits:
    return _biased(c, mlp_bias=c.flag("mlp_bias"))


def _classic(c: Config, kv_heads: int | None = None, bias: bool = True, **traits: Any) -> Traits:
    """GPT-2's kin: a plain MLP four times as wide as the stream, LayerNorm, and biases."""
    usual: dict[str, Any] = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), bias)
    usual |= {"norm_bias": True, "tied": True}
    widths = c.sizes("intermediate_size", 4 * c.size("hidden_size"))
    return Traits(kv_heads or c.size("num_attention_heads"), widths, False, **usual | traits)


def _gpt_neox(c: Config) -> Traits:
    return _classic(c, bias=c.flag("attention_bias", True), mlp_bias=True, tied=False)


def _falcon(c: Config) -> Traits:
    is_new = c.flag("new_decoder_architecture", c.get("model_type") == "RefinedWeb")
    heads = c.size("num_attention_heads")
    old_kv_heads = 1 if c.flag("multi_query", True) else heads
    parallel_norms = c.size("num_ln_in_parallel_attn", 2 if is_new else 1)
    return _classic(
        c,
        c.size("num_kv_heads", heads) if is_new else old_kv_heads,
        c.flag("bias"),
        norms=parallel_norms if c.flag("parallel_attn", True) else 2,
    )


def _chatglm(c: Config) -> Traits:
    bias, is_grouped = c.flag("add_bias_linear"), c.flag("multi_query_attention")
    return Traits(
        c.size("multi_query_group_num", 1) if is_grouped else c.size("num_attention_heads"),
        qkv_bias=bias or c.flag("add_qkv_bias"),
        out_bias=bias,
        mlp_bias=bias,
        outer_norms=int(c.flag("post_layer_norm", True)),
        norm_bias=not c.flag("rmsnorm", True),
    )


def _qwen(c: Config) -> Traits:
    # Its intermediate_size counts the gate and the up projection together.
    widths, bias = [n // 2 for n in c.sizes("intermediate_size")], not c.flag("no_bias", True)
    return _plain(c, widths=widths, qkv_bias=True, out_bias=bias, mlp_bias=bias)


def _late(c: Config) -> Callable[[int], bool]:
    return lambda layer: layer >= c.size("max_window_layers", 28, least=0)


def _even(layer: int) -> bool:
    return layer % 2 == 0


def _gemma3(c: Config) -> Traits:
    period = c.size("sliding_window_pattern", c.get("_sliding_window_pattern", 6))
    return _biased(c, tied=True, norms=4, qk_norm="head", slides=lambda n: (n + 1) % period > 0)


def _mixtures(
    c: Config,
    width: str = "intermediate_size",
    where: Callable[[int], bool] = lambda layer: True,
    **traits: Any,
) -> list[Mixture | None]:
    sizes = zip(c.sizes("num_experts"), c.sizes("num_experts_per_tok"), c.sizes(width), strict=True)
    return [Mixture(*own, **traits) if where(n) else None for n, own in enumerate(sizes)]


def _qwen_mixtures(c: Config, **traits: Any) -> list[Mixture | None]:
    dense, period = c.get("mlp_only_layers", []), c.size("decoder_sparse_step", 1)
    if not isinstance(dense, list | tuple):
        raise c.refusal(f"its mlp_only_layers is {dense!r}, where a list belongs")
    return _mixtures(
        c, "moe_intermediate_size", lambda n: n not in dense and (n + 1) % period == 0, **traits
    )


def _qwen2_moe(c: Config) -> Traits:
    shared, last = c.size("shared_expert_intermediate_size", least=0), _late(c)
    return _plain(
        c,
        qkv_bias=c.flag("qkv_bias", True),
        slides=lambda layer: _even(layer) and not last(layer),
        mixtures=_qwen_mixtures(c, shared_width=shared, gates_shared=True),
    )


def _deepseek(c: Config, **traits: Any) -> Traits:
    if c.get("num_experts") is None and "n_routed_experts" in c.values:
        return _biased(c, **traits)
    first, period = _stated(c, "first_k_dense_replace"), c.size("moe_layer_freq", 1)
    mixtures = _mixtures(
        c,
        "moe_intermediate_size",
        lambda layer: layer >= first and layer % period == 0,
        shared_width=_stated(c, "n_shared_experts") * c.size("moe_intermediate_size"),
    )
    return _biased(c, mixtures=mixtures, **traits)


def _stated(c: Config, key: str) -> int:
    """A size for which ``null`` means none, and whose default differs from model to model."""
    return c.size(key, 0 if key in c.values else None, least=0)


def _glm4_moe(c: Config) -> Traits:
    return _deepseek(c, out_bias=False, qk_norm="head" * c.flag("use_qk_norm"))


def _hunyuan(c: Config) -> Traits:
    if c.flag("use_mla"):
        raise c.refusal("it has use_mla, and Hunyuan's latent attention is not known", "")
    # Transformers' classes lack these switches, and always have what they would turn on.
    is_v1 = c.get("model_type") != "hunyuan"
    traits = _biased(
        c,
        qk_norm="head" * c.flag("use_qk_norm", is_v1),
        mlp_bias=c.flag("mlp_bias"),
        kv_span=c.size("cla_share_factor", 1) if c.flag("use_cla") else 1,
    )
    if max(c.sizes("num_experts", 1, least=0)) <= 1 and c.get("model_type") != "hunyuan_v1_moe":
        return traits
    first = c.size("moe_layer_num_skipped", 0, least=0)
    width = "moe_intermediate_size" if c.get("moe_intermediate_size") else "intermediate_size"
    shared = c.sizes("num_shared_expert", 1, least=0)
    has_shared, widths = c.flag("use_mixed_mlp_moe", is_v1), c.sizes("intermediate_size")
    mixtures = [
        mixture and replace(mixture, shared_width=has_shared * shared[layer] * widths[layer])
        for layer, mixture in enumerate(_mixtures(c, width, lambda layer: layer >= first))
    ]
    return replace(traits, mixtures=mixtures)


def _qwen3_5(c: Config, **traits: Any) -> Traits:
    kinds = layer_kinds(c, (FULL, LINEAR), c.size("full_attention_interval", 4))
    mixers = {layer: gated_delta(c) for layer, kind in enumerate(kinds) if kind == LINEAR}
    return _biased(c, qk_norm="head", gates_heads=True, mixers=mixers, **traits)


def _qwen3_next(c: Config) -> Traits:
    shared = c.size("shared_expert_intermediate_size", least=0)
    return _qwen3_5(c, mixtures=_qwen_mixtures(c, shared_width=shared, gates_shared=True))


def _granite4(c: Config) -> Traits:
    heads, inner = c.size("mamba_n_heads"), c.size("mamba_expand") * c.size("hidden_size")
    sizes = heads, inner // heads, *map(c.size, ("mamba_d_state", "mamba_n_groups", "mamba_d_conv"))
    mixer = mamba(c, sizes, (c.flag("mamba_proj_bias"), c.flag("mamba_conv_bias", True)), False)
    mixers = {n: mixer for n, kind in enumerate(layer_kinds(c, (FULL, LINEAR))) if kind == LINEAR}
    if not c.size("num_experts", least=0):
        return _biased(c, mixers=mixers, widths=c.sizes("shared_intermediate_size"))
    shared = c.size("shared_intermediate_size", least=0)
    return _biased(c, mixers=mixers, mixtures=_mixtures(c, shared_width=shared))


def _nemotron_h(c: Config) -> Traits:
    """Each layer has one block."""
    kinds, keys = nemotron_kinds(c), ("mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    sizes = [*map(c.size, (*keys, "n_groups", "conv_kernel"))]
    is_float32 = c.get("mamba_ssm_cache_dtype", "float32") == "float32"
    mixer = mamba(c, sizes, (c.flag("use_bias"), c.flag("use_conv_bias", True)), is_float32)
    mixtures: list[Mixture | None] = [None] * len(kinds)
    if "moe" in kinds:
        own = {"shared_width": c.size("moe_shared_expert_intermediate_size")}
        own["inputs"] = c.size("moe_latent_size", 0, least=0)
        mixtures = _mixtures(c, "moe_intermediate_size", lambda n: kinds[n] == "moe", **own)
    widths = c.sizes("intermediate_size")
    return _plain(
        c,
        widths=[width * (kind == "mlp") for width, kind in zip(widths, kinds, strict=True)],
        gated=False,
        mlp_bias=c.flag("mlp_bias"),
        norms=1,
        mixtures=mixtures,
        mixers={n: mixer if k == LINEAR else Mixer([]) for n, k in enumerate(kinds) if k != FULL},
    )


def _llama4(c: Config) -> Traits:
    step = c.size("interleave_moe_layer_step", 1)
    routed = c.get("moe_layers", range(step - 1, c.size("num_hidden_layers"), step))
    if not isinstance(routed, list | tuple | range):
        raise c.refusal(f"its moe_layers is {routed!r}, where a list belongs")
    chunk = c.size("attention_chunk_size", 0, least=0)
    note = f"Attention within chunks is counted as full, which is too much past {chunk:,} tokens."
    return _biased(
        c,
        widths=c.sizes("intermediate_size_mlp"),
        mixtures=_mixtures(c, where=routed.__contains__, shared_width=c.size("intermediate_size")),
        mixers={},
        notes=[note] * bool(chunk),
    )


def _gemma4(c: Config) -> Traits:
    layers, hidden = c.size("num_hidden_layers"), c.size("hidden_size")
    kinds = [*layer_kinds(c, (FULL, SLIDING), 6)[:-1], FULL]
    owners, doubles = (
        layers - c.size("num_kv_shared_layers", 0, least=0),
        c.flag("use_double_wide_mlp"),
    )
    widths = [
        w * (1 + (doubles and n >= owners)) for n, w in enumerate(c.sizes("intermediate_size"))
    ]
    mixers = {
        n: gemma4_attention(c, n, kind == SLIDING, n < owners) for n, kind in enumerate(kinds)
    }
    traits = _plain(c, widths=widths, tied=True, norms=4, mixers=mixers, mlp_beside_experts=True)
    if own := _stated(c, "hidden_size_per_layer_input"):
        # Each layer gates an embedding of its own, to which a projection of the token's is added.
        others = [Weight("mlp", 3 * layers * hidden * own, own + layers * hidden, 1)]
        tables = [(c.size("vocab_size_per_layer_input"), layers * own)]
        traits = replace(traits, others=others, tables=tables)
    if not c.flag("enable_moe_block"):
        return traits
    scales = Weight("router", 0, layers * (hidden + c.size("num_experts")), 1)
    mixtures = _mixtures(c, "moe_intermediate_size")
    return replace(traits, norms=7, mixtures=mixtures, others=[*traits.others, scales])


FAMILIES: dict[str, Callable[[Config], Traits]] = {
    "bloom": partial(_classic, outer_norms=2),
    "chatglm": _chatglm,
    "cohere": lambda c: _biased(c, tied=True, norms=1, qk_norm="all" * c.flag("use_qk_norm")),
    "deepseek": _deepseek,
    "deepseek_v2": partial(_deepseek, latent=True),
    "deepseek_v3": partial(_deepseek, latent=True),
    "falcon": _falcon,
    "gemma": partial(_biased, tied=True),
    "gemma2": partial(_biased, tied=True, norms=4, slides=_even),
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "glm": partial(_biased, default=True, out_bias=False),
    "glm4": partial(_biased, default=True, out_bias=False, norms=4),
    "glm4_moe": _glm4_moe,
    "gpt2": lambda c: _classic(c, positions=c.size("n_positions")),
    "gpt_neox": _gpt_neox,
    "gpt_oss": lambda c: _biased(
        c, True, sinks=True, slides=_even, mixtures=_mixtures(c, bias=True)
    ),
    "granite": _llama,
    "granitemoe": lambda c: _biased(c, mixtures=_mixtures(c)),
    "granitemoehybrid": _granite4,
    "hunyuan": _hunyuan,
    "hunyuan_v1_dense": _hunyuan,
    "hunyuan_v1_moe": _hunyuan,
    "llama": _llama,
    "llama4_text": _llama4,
    "mistral": _plain,
    "mixtral": lambda c: _plain(c, mixtures=_mixtures(c)),
    "nemotron_h": _nemotron_h,
    "olmo2": partial(_biased, qk_norm="all"),
    "olmoe": lambda c: _biased(c, qk_norm="all", mixtures=_mixtures(c)),
    "phi3": _plain,
    "qwen": _qwen,
    "qwen2": lambda c: _plain(c, qkv_bias=True, slides=_late(c)),
    "qwen2_moe": _qwen2_moe,
    "qwen3": lambda c: _biased(c, qk_norm="head", slides=_late(c)),
    "qwen3_5_moe_text": _qwen3_next,
    "qwen3_5_text": _qwen3_5,
    "qwen3_next": _qwen3_next,
    "qwen3_moe": lambda c: _biased(c, qk_norm="head", mixtures=_qwen_mixtures(c)),
    "RefinedWeb": _falcon,
    "RefinedWebModel": _falcon,
}

_GEMMAS = ("gemma", "gemma2", "gemma3_text", "gemma4_text")
_HYBRIDS = ("llama4_text", "nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
_QWENS = ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
MUST_STATE = {
    "num_key_value_heads": (
        *(*_GEMMAS, *_QWENS, *_HYBRIDS, "glm", "glm4", "glm4_moe", "gpt_oss", "mistral", "mixtral"),
    ),
    "head_dim": (*_GEMMAS, *_HYBRIDS, "glm", "glm4", "gpt_oss", "qwen3"),
    "sliding_window": ("gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "mistral"),
    "q_lora_rank": ("deepseek_v2", "deepseek_v3"),
}
"""Keys whose absence does not mean ``null`` in these families, but the size of one old model."""
