"""The parts of a Transformers layer, by the names that its families give them."""

from __future__ import annotations

from typing import Any

from lensvllm.reference.routing import expert_count

_MIXERS = ("self_attn", "self_attention", "attn", "attention", "linear_attn", "mamba", "conv")
_MLPS = ("mlp", "feed_forward", "block_sparse_moe", "shared_mlp", "ffn", "fc2")
_AFTER_MIXERS = (
    "self_attention.dense",
    "post_norm1",
    "post_self_attn_layernorm",
    "post_attention_layernorm",
)
_AFTER_MLPS = (
    "mlp.dense_4h_to_h",
    "post_norm2",
    "post_feedforward_layernorm",
    "post_mlp_layernorm",
)
_BEFORE_MLPS = (
    *("pre_feedforward_layernorm", "pre_mlp_layernorm", "post_attention_layernorm", "ln_2"),
    *("pre_ff_layernorm", "ffn_norm", "feedforward_layernorm", "final_layer_norm", "mlp"),
)
_DOWNS = ("down_proj", "c_proj", "dense_4h_to_h", "fc2", "fc_out", "w2", "output_linear")
_SHARED = ("shared_expert", "shared_experts", "shared_mlp")
_MULTIPLIERS = {"mamba": "ssm_out_multiplier", "self_attn": "attn_out_multiplier"}

Sum = dict[Any, float]
"""Modules, and what each one's output is multiplied by."""


class LayerParts:
    def __init__(self, layer: Any) -> None:
        self._layer, self._modules = layer, dict(layer.named_modules())
        # A layer with only one block may call it its mixer, whatever it is.
        kind = type(self._modules.get("mixer")).__name__.lower()
        is_mlp = kind.endswith(("mlp", "moe"))
        self._mixers = self._present(*_MIXERS, *["mixer"] * (not is_mlp))
        self._mlps = self._present(*_MLPS, *["mixer"] * is_mlp)

    def additions(self, site: str) -> list[Sum]:
        """What ``attn_out`` or ``mlp_out`` may be. For a layer without it, that is an empty sum."""
        blocks, after = (
            (self._mlps, _AFTER_MLPS) if site == "mlp_out" else (self._mixers, _AFTER_MIXERS)
        )
        options = [blocks, *([name] for name in self._present(*after) if blocks)]
        return [{self._modules[name]: self._multiplier(name) for name in one} for one in options]

    def readers(self, site: str) -> list[Any]:
        """The modules that may have ``resid_mid``, ``mlp_in`` or ``mlp_hidden`` as their input."""
        if site == "mlp_in":
            return [self._modules[name] for name in self._present("fc1", *self._mlps)[:1]]
        if site == "resid_mid":
            return [self._modules[name] for name in self._present(*_BEFORE_MLPS)]
        if any(map(expert_count, self._modules.values())):
            return []
        return self._in_mlps(_DOWNS)[:1]

    def shared_expert(self) -> list[Any]:
        """It and its gate, where the layer has them."""
        return self._in_mlps(_SHARED)[:1] + self._in_mlps(("shared_expert_gate",))

    def _in_mlps(self, leaves: tuple[str, ...]) -> list[Any]:
        names = (f"{mlp}{leaf}" for mlp in (*(f"{n}." for n in self._mlps), "") for leaf in leaves)
        return [self._modules[name] for name in self._present(*names)]

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if name in self._modules]

    def _multiplier(self, name: str) -> float:
        names = "residual_multiplier", "residual_scale", _MULTIPLIERS.get(name, "")
        return next((getattr(self._layer, n) for n in names if hasattr(self._layer, n)), 1.0)
