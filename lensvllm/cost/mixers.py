"""The token mixers that plain attention does not describe: Mamba, gated delta, and Gemma 4's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lensvllm.cost.config import Config
from lensvllm.cost.parts import Attention, Mixer, Recurrence, Weight, projection

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_OTHER_NAMES = {"attention": FULL, "*": FULL, "mamba": LINEAR, "M": LINEAR, "-": "mlp", "E": "moe"}


def layer_kinds(c: Config, known: Sequence[str], period: int | None = None) -> list[str]:
    """Without ``layer_types``, each ``period``-th layer is of the first kind."""
    layers, given = c.size("num_hidden_layers"), c.get("layer_types")
    if given is None and period:
        return [known[(layer + 1) % period > 0] for layer in range(layers)]
    if not isinstance(given, list | tuple) or len(given) != layers:
        raise c.refusal(f"its layer_types is not a list of {layers} names, one a layer")
    return _known(c, given, known)


def nemotron_kinds(c: Config) -> list[str]:
    keys = ("layer_types", "layers_block_type", "hybrid_override_pattern")
    given = next(filter(None, map(c.get, keys)), None)
    if not isinstance(given, str | list | tuple):
        raise c.refusal(f"it lists its layers in none of {', '.join(keys)}")
    return _known(c, given, (FULL, LINEAR, "mlp", "moe"))


def _known(c: Config, given: Sequence[Any], known: Sequence[str]) -> list[str]:
    kinds = [_OTHER_NAMES.get(str(kind), str(kind)) for kind in given]
    if others := [kind for kind in kinds if kind not in known]:
        raise c.refusal(f"its layer_types has {others[0]!r}", f"Only {', '.join(known)} are known.")
    return kinds


def mamba(c: Config, sizes: Sequence[int], biases: Sequence[bool], is_float32: bool) -> Mixer:
    """Mamba 2. The sizes are of heads, a head, a state, groups and the convolution."""
    (heads, size, state, groups, kernel), (bias, conv_bias) = sizes, biases
    hidden, inner = c.size("hidden_size"), heads * size
    mixed = inner + 2 * groups * state
    weights = [
        projection(hidden, inner + mixed + heads, bias),
        projection(inner, hidden, bias),
        Weight("recurrence", 0, mixed * (kernel + conv_bias) + 3 * heads + inner),
    ]
    # A row is written into the state, and the state is read.
    products = 2 * inner * state + mixed * kernel
    return Mixer(
        weights, None, Recurrence(inner * state, mixed * (kernel - 1), products, is_float32)
    )


def gated_delta(c: Config) -> Mixer:
    hidden, heads, kernel = map(
        c.size, ("hidden_size", "linear_num_value_heads", "linear_conv_kernel_dim")
    )
    key, value = c.size("linear_key_head_dim"), c.size("linear_value_head_dim")
    mixed, state = 2 * key * c.size("linear_num_key_heads") + heads * value, heads * key * value
    weights = [
        projection(hidden, mixed + heads * (value + 2)),
        projection(heads * value, hidden),
        Weight("recurrence", 0, mixed * kernel + 2 * heads + value),
    ]
    # The state is read with the key, corrected, and read with the query.
    products, is_float32 = 3 * state + mixed * kernel, c.get("mamba_ssm_dtype") == "float32"
    return Mixer(weights, None, Recurrence(state, mixed * (kernel - 1), products, is_float32))


def gemma4_attention(c: Config, layer: int, slides: bool, owns_cache: bool) -> Mixer:
    """Its layers of full attention have heads of their own size, and may use keys as values."""
    shares_keys, own = c.flag("attention_k_eq_v") and not slides, _own_settings(c, layer, slides)
    size, kv_heads = own.size("head_dim"), own.size("num_key_value_heads")
    hidden, bias = c.size("hidden_size"), c.flag("attention_bias")
    queries, keys = c.size("num_attention_heads") * size, kv_heads * size
    weights = [
        projection(hidden, queries, bias),
        projection(hidden, (2 - shares_keys) * keys * owns_cache, bias, kv_heads),
        projection(queries, hidden, bias),
        Weight("norms", 0, size * (1 + owns_cache), 1),
    ]
    return Mixer(
        weights, Attention(2 * queries, 2 * queries, 2 * keys, kv_heads, owns_cache, slides)
    )


def _own_settings(c: Config, layer: int, slides: bool) -> Config:
    """Transformers lists them by layer, where a published file has the ``global_`` keys."""
    own: Any = {}
    if isinstance(listed := c.get("per_layer_config"), Mapping):
        own = next((one for n, one in listed.items() if str(n).lstrip("0") == str(layer or "")), {})
    elif not slides:
        own = {"head_dim": c.size("global_head_dim")}
        if c.flag("attention_k_eq_v") and c.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = c.get("num_global_key_value_heads")
    return Config({**c.values, **own}, c.name)
