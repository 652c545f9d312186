"""What a decoder layer is made of, and so which sites it lacks."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from lensvllm.engine.discovery.structure import ModelStructure, class_names

_MIXERS = {
    "MambaMixer": "Mamba",
    "MambaMixer2": "Mamba",
    "ShortConv": "convolution",
    "MambaBase": "linear attention",
    "MLAAttention": "latent attention",
}
"""By vLLM's class, the first that fits."""


@dataclass(frozen=True)
class LayerKind:
    mixers: tuple[str, ...]
    has_attention: bool
    mlp: str
    """``"MLP"``, ``"MoE"`` or empty."""

    @classmethod
    def of(cls, structure: ModelStructure, number: int) -> LayerKind:
        layer = structure.layers[number]
        mixers = structure.mixers_in(layer)
        names = tuple(dict.fromkeys(filter(None, map(_name, mixers))))
        mlp = "MLP" * any(map(structure.is_mlp, layer.children()))
        return cls(
            names or tuple(type(mixer).__name__ for mixer in mixers[:1]),
            any(map(is_attention, mixers)),
            "MoE" if number in structure.experts else mlp,
        )

    def __str__(self) -> str:
        return " + ".join(filter(None, (*self.mixers, self.mlp))) or "empty"

    def lacking(self) -> dict[str, str]:
        """The sites that do not exist in such a layer, each with the reason."""
        lacking: dict[str, str] = {}
        if not self.has_attention:
            why = f"it mixes tokens with {' and '.join(self.mixers)}, not with attention"
            lacking |= dict.fromkeys("qkvz", why if self.mixers else "it has no attention")
        if not self.mixers:
            lacking |= dict.fromkeys(("attn_out", "resid_mid"), "it has no token mixer")
        if not self.mlp:
            lacking |= dict.fromkeys(
                ("mlp_in", "mlp_out", "resid_mid", "mlp_hidden"), "it has no MLP"
            )
        if self.mlp == "MoE":
            lacking["mlp_hidden"] = "the MLP is a mixture of experts"
        return lacking


def is_attention(mixer: nn.Module) -> bool:
    return _name(mixer) in ("attention", "latent attention")


def _name(mixer: nn.Module) -> str | None:
    """``None`` for a module that only keeps a cache for another."""
    kinds = class_names(mixer)
    known = next((name for kind, name in _MIXERS.items() if kind in kinds), None)
    return known or ("attention" if any(kind.endswith("Attention") for kind in kinds) else None)
