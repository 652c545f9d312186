"""The parts that a model's cost is counted from, and what a family says of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Weight:
    component: str
    matrix: int
    """Parameters that each row is multiplied by."""
    vector: int = 0
    """The others: biases and norms' weights."""
    pieces: int | None = None
    """Into how many pieces tensor parallelism can cut it at most; further ranks hold copies."""


@dataclass(frozen=True)
class Attention:
    """One layer's. Widths are of all heads together."""

    width: int
    """Multiplications for one row and one position: a score, and a weighted value."""
    decode_width: int
    cached: int
    """Numbers in the KV cache for each position."""
    cache_pieces: int
    owns_cache: bool
    slides: bool


@dataclass(frozen=True)
class RoutedExperts:
    """One layer's routed experts."""

    count: int
    top_k: int
    each: Weight


@dataclass(frozen=True)
class Recurrence:
    """One Mamba or linear attention layer's state, for one request."""

    state: int
    window: int
    """The numbers that its convolution keeps."""
    products: int
    """Multiplications for one row."""
    is_float32: bool
    """Whether ``state`` is, whatever the model's dtype."""


@dataclass(frozen=True)
class Mixer:
    """What mixes one layer's tokens, if anything does."""

    weights: list[Weight]
    attention: Attention | None = None
    recurrence: Recurrence | None = None


@dataclass(frozen=True)
class Mixture:
    """One MoE layer."""

    experts: int
    top_k: int
    width: int
    shared_width: int = 0
    gates_shared: bool = False
    bias: bool = False
    inputs: int = 0
    """The width that the experts read and write, if it is not the stream's."""


@dataclass(frozen=True)
class Traits:
    """The defaults are Llama's."""

    kv_heads: int
    widths: list[int] | None = None
    """Of each layer's dense MLP, where ``intermediate_size`` does not give it. 0 is none."""
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    norms: int = 2
    """In each layer."""
    outer_norms: int = 1
    norm_bias: bool = False
    qk_norm: str = ""
    """``"head"`` for weights that all heads share, ``"all"`` for a weight a channel."""
    sinks: bool = False
    tied: bool = False
    positions: int = 0
    latent: bool = False
    kv_span: int = 1
    """How many layers in a row use the keys and values of the first of them."""
    slides: Callable[[int], bool] = lambda layer: True
    """Which layers have the window, if there is one and no ``layer_types``."""
    mixtures: list[Mixture | None] | None = None
    mlp_beside_experts: bool = False
    gates_heads: bool = False
    """The queries' projection also gives a gate for each head's output."""
    mixers: dict[int, Mixer] | None = None
    """Of the layers that have no plain attention. A family that says so reads ``layer_types``."""
    others: list[Weight] = field(default_factory=list)
    tables: list[tuple[int, int]] = field(default_factory=list)
    """The rows and width of further embeddings."""
    notes: list[str] = field(default_factory=list)


def projection(inputs: int, outputs: int, bias: bool = False, pieces: int | None = None) -> Weight:
    return Weight("attention_projections", inputs * outputs, outputs * bias, pieces)
