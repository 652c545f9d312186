"""A model as a list of weights and attention layers, read from its config."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lensvllm.cost.config import Config
from lensvllm.cost.families import FAMILIES, MUST_STATE
from lensvllm.cost.mixers import FULL, SLIDING, layer_kinds, nemotron_kinds
from lensvllm.cost.parts import (
    Attention,
    Mixer,
    Mixture,
    Recurrence,
    RoutedExperts,
    Traits,
    Weight,
    projection,
)
from lensvllm.errors import did_you_mean

COMPONENTS = (
    *("embedding", "attention_projections", "attention", "mlp", "router", "experts"),
    *("shared_experts", "norms", "head", "recurrence"),
)
_MOST_LAYERS = 4096
_FOREIGN = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "cross attention",
    "use_bidirectional_attention": "attention that is not causal",
    "pre_seq_len": "a tuned prefix",
    "vision_config": "an image encoder inside the language model",
}


@dataclass(frozen=True)
class Architecture:
    summary: str
    hidden: int
    heads: int
    vocabulary: int
    positions: int
    """How many learned position embeddings there are."""
    tied: bool
    window: int | None
    weights: list[Weight]
    """All that every row uses, so neither embeddings, head nor routed experts."""
    attention: list[Attention]
    recurrences: list[Recurrence]
    tables: list[tuple[int, int]]
    """The rows and width of further embeddings."""
    experts: dict[int, RoutedExperts]
    notes: list[str]


def read_architecture(whole: Config) -> Architecture:
    c, notes = _language_model(whole)
    layers, hidden = c.size("num_hidden_layers"), c.size("hidden_size")
    if layers > _MOST_LAYERS:
        raise c.refusal(f"it has {layers:,} layers, and the limit is {_MOST_LAYERS:,}")
    traits = FAMILIES[c.get("model_type")](c)
    _refuse_the_unexplained(c, traits)
    window, slides = _windows(c, traits)
    norm = hidden * (1 + traits.norm_bias)
    weights = [Weight("norms", 0, norm * (layers * traits.norms + traits.outer_norms), 1)]
    weights, mixers, experts = weights + traits.others, [], {}
    mixtures = traits.mixtures or [None] * layers
    widths = traits.widths or c.sizes("intermediate_size", 1 if all(mixtures) else None)
    for layer, mixture in enumerate(mixtures):
        build = _latent_attention if traits.latent else _grouped_attention
        own = (traits.mixers or {}).get(layer)
        mixers.append(own or build(c, traits, layer % traits.kv_span == 0, slides[layer]))
        weights += mixers[-1].weights
        if widths[layer] and (mixture is None or traits.mlp_beside_experts):
            weights.append(_mlp("mlp", hidden, widths[layer], traits.gated, traits.mlp_bias))
        if mixture is None:
            continue
        if mixture.top_k > mixture.experts:
            raise c.refusal(f"it chooses {mixture.top_k} of {mixture.experts} experts")
        each = _mlp("experts", mixture.inputs or hidden, mixture.width, traits.gated, mixture.bias)
        experts[layer] = RoutedExperts(mixture.experts, mixture.top_k, each)
        weights += _around_experts(hidden, mixture, traits)
    if c.get("num_nextn_predict_layers") or c.get("num_mtp_layers"):
        notes.append("Layers for multi-token prediction are not counted.")
    return Architecture(
        _summary(c, traits, window, mixers, experts),
        hidden,
        c.size("num_attention_heads"),
        c.size("vocab_size"),
        traits.positions,
        c.flag("tie_word_embeddings", traits.tied) or whole.flag("tie_word_embeddings"),
        window,
        weights,
        [mixer.attention for mixer in mixers if mixer.attention],
        [mixer.recurrence for mixer in mixers if mixer.recurrence],
        traits.tables,
        experts,
        notes + traits.notes,
    )


def _language_model(c: Config) -> tuple[Config, list[str]]:
    notes = []
    if isinstance(inner := c.get("text_config"), Mapping):
        notes.append("Only the language model is counted, without its encoders of other media.")
        c = Config(inner, c.name)
    kind = c.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        hint = did_you_mean(kind, FAMILIES) if kind else ""
        raise c.refusal(
            f"its model_type {kind!r} is not known" if kind else "its config has no model_type",
            f"The known ones are {', '.join(FAMILIES)}.{hint} "
            "If it is built exactly like one of them, pass its config as a dict with that type.",
        )
    if kind == "nemotron_h":
        c = Config({**c.values, "num_hidden_layers": len(nemotron_kinds(c))}, c.name)
    for key, families in MUST_STATE.items():
        if kind in families and key not in c.values:
            c.size(key)
    return c, notes


def _refuse_the_unexplained(c: Config, traits: Traits) -> None:
    """A known type's name on a config that has more than that type does."""
    # Gemma 4's "vision" lets only image tokens attend forwards.
    found = [f"{what} ({k})" for k, what in _FOREIGN.items() if c.get(k) and c.get(k) != "vision"]
    if traits.mixtures is None and max(c.sizes("num_experts", 0, least=0)) > 1:
        found.append("experts")
    if not traits.latent and c.get("kv_lora_rank") and c.get("use_mla", True):
        found.append("latent attention (kv_lora_rank)")
    if traits.kv_span == 1 and c.flag("use_cla") and c.size("cla_share_factor", 1) > 1:
        found.append("keys and values shared across layers (use_cla)")
    if found:
        raise c.refusal(
            f"it has {found[0]}, which model_type {c.get('model_type')!r} is not known to have",
            "Correct the type, or remove the setting if the model ignores it.",
        )


def _windows(c: Config, traits: Traits) -> tuple[int | None, list[bool]]:
    layers, kinds = c.size("num_hidden_layers"), c.get("layer_types")
    # Qwen's configs name a window that they do not use.
    is_used = c.flag("use_sliding_window", not c.get("model_type").startswith("qwen"))
    window = c.size("sliding_window", 0, least=0) if is_used else 0
    if kinds is None or traits.mixers is not None:
        return window or None, [bool(window) and traits.slides(n) for n in range(layers)]
    kinds = layer_kinds(c, (FULL, SLIDING))
    return window or None, [bool(window) and kind == SLIDING for kind in kinds]


def _grouped_attention(c: Config, traits: Traits, owns_cache: bool, slides: bool) -> Mixer:
    hidden, heads, kv_heads = c.size("hidden_size"), c.size("num_attention_heads"), traits.kv_heads
    if heads % kv_heads:
        raise c.refusal(f"its {heads} heads cannot share {kv_heads} KV heads evenly")
    if c.get("head_dim") is None and hidden % heads:
        raise c.refusal(f"it has no head_dim, and {heads} heads do not divide a width of {hidden}")
    size = c.size("head_dim", hidden // heads)
    queries, keys = heads * size, kv_heads * size
    weights = [
        projection(hidden, queries * (1 + traits.gates_heads), traits.qkv_bias),
        projection(hidden, 2 * keys * owns_cache, traits.qkv_bias, kv_heads),
        projection(queries, hidden, traits.out_bias),
        Weight("attention_projections", 0, heads * traits.sinks),
        Weight("norms", 0, {"": 0, "head": 2 * size, "all": queries + keys}[traits.qk_norm], 1),
    ]
    return Mixer(
        weights, Attention(2 * queries, 2 * queries, 2 * keys, kv_heads, owns_cache, slides)
    )


def _latent_attention(c: Config, traits: Traits, owns_cache: bool, slides: bool) -> Mixer:
    hidden, heads = c.size("hidden_size"), c.size("num_attention_heads")
    rank, query_rank = c.size("kv_lora_rank"), c.size("q_lora_rank", 0, least=0)
    plain, rotary, value = map(c.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    weights = [
        projection(hidden, query_rank + rank + rotary, traits.qkv_bias, 1),
        projection(query_rank or hidden, heads * (plain + rotary)),
        projection(rank, heads * (plain + value)),
        projection(heads * value, hidden, traits.out_bias),
        Weight("norms", 0, query_rank + rank, 1),
    ]
    # To decode, vLLM folds the up projection into the queries, and attends to the latents as such.
    widths = heads * (plain + rotary + value), heads * (2 * rank + rotary)
    return Mixer(weights, Attention(*widths, rank + rotary, 1, owns_cache, slides))


def _mlp(component: str, hidden: int, width: int, gated: bool = True, bias: bool = False) -> Weight:
    return Weight(component, (2 + gated) * hidden * width, bias * ((1 + gated) * width + hidden))


def _around_experts(hidden: int, mixture: Mixture, traits: Traits) -> Iterator[Weight]:
    yield Weight("router", hidden * mixture.experts, mixture.experts * mixture.bias, 1)
    yield _mlp("shared_experts", hidden, mixture.shared_width, traits.gated)
    yield Weight("mlp", 2 * hidden * mixture.inputs, pieces=1)
    yield Weight("shared_experts", hidden * mixture.gates_shared, pieces=1)


def _summary(
    c: Config,
    traits: Traits,
    window: int | None,
    mixers: list[Mixer],
    experts: dict[int, RoutedExperts],
) -> str:
    heads = f"{c.size('num_attention_heads')} heads"
    slides = [bool(mixer.attention and mixer.attention.slides) for mixer in mixers]
    parts = [
        f"{len(slides)} layers of width {c.size('hidden_size'):,}",
        f"{heads}, latent KV" if traits.latent else f"{heads}, {traits.kv_heads} for KV",
    ]
    if traits.kv_span > 1:
        parts.append(f"KV shared by {traits.kv_span} layers")
    if recurrent := sum(bool(mixer.recurrence) for mixer in mixers):
        parts.append(f"a recurrent state in {recurrent} layers")
    if any(slides):
        parts.append(f"a window of {window:,} in {sum(slides)} layers")
    if experts:
        rules = dict.fromkeys(f"{layer.top_k} of {layer.count}" for layer in experts.values())
        parts.append(f"{' or '.join(rules)} experts in {len(experts)} layers")
    return "; ".join(parts)
