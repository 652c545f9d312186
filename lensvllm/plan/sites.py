"""The table of sites: the places in a model that can be recorded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.arguments import items, short
from lensvllm.plan.transformer_lens_names import transformer_lens_advice

Place = tuple[str, int | None]
"""A site, and its layer if it has layers."""
MOST_NAMES = 1 << 14
_SCORED = "a linear model's scores"
_OWN_LAYER_DIMS = {
    "attn_out": "mixer_layer",
    "resid_mid": "mid_layer",
    "mlp_in": "mlp_in_layer",
    "mlp_out": "mlp_layer",
    **dict.fromkeys("qkvz", "attention_layer"),
    "mlp_hidden": "dense_layer",
    "deepstack": "deepstack_layer",
}
OWN_LAYER_DIMS = tuple(dict.fromkeys(_OWN_LAYER_DIMS.values()))
"""The axes of sites that exist in only some of a trace's layers."""
LAYER_DIMS = ("layer", "moe_layer", *OWN_LAYER_DIMS)


class Origin(Enum):
    """Where a site's values come from."""

    EMBEDDING = auto()
    STREAM = auto()
    """The residual stream that a layer returns."""
    ADDITION = auto()
    """A term or a partial sum of what a layer adds to the stream."""
    INNER = auto()
    """Another tensor inside a layer."""
    MODULE = auto()
    """The output of the module of that name."""
    ROUTER = auto()
    EXPERTS = auto()
    """The chosen experts, computed again from their weights."""
    PREDICTION = auto()
    """The last layer's stream, read through the model's final norm and head."""
    LENS = auto()
    """Each layer's stream, read in the same way."""
    FEATURES = auto()
    """Another site, encoded by an SAE."""


@dataclass(frozen=True)
class TopK:
    """The sites that say which entries of a long vector were kept, and what ranked them."""

    ids: str
    values: str


@dataclass(frozen=True)
class Site:
    name: str
    dims: tuple[str, ...]
    """The dimensions after ``token``."""
    meaning: str
    dtype: str = "float32"
    _: KW_ONLY
    origin: Origin
    top_k: TopK | None = None
    """``None`` for a dense site."""
    source: str = ""
    """The site or module that is tapped for it: its own name, unless a worker reduces it."""
    is_projected: bool = False
    is_pooled: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", self.source or self.name)

    @property
    def layer_dim(self) -> str | None:
        return next((dim for dim in self.dims if dim in LAYER_DIMS), None)

    @property
    def plain_layer_dim(self) -> str | None:
        """``layer_dim``, with ``layer`` in the place of the site's own axis."""
        return "layer" if self.layer_dim in OWN_LAYER_DIMS else self.layer_dim

    @property
    def own_layer_dim(self) -> str | None:
        """What takes the place of ``layer`` where some layers lack the site."""
        return _OWN_LAYER_DIMS.get(self.source)

    @property
    def vector_dims(self) -> tuple[str, ...]:
        """The dimensions of one token in one layer."""
        return tuple(dim for dim in self.dims if dim != self.layer_dim)

    @property
    def is_routing(self) -> bool:
        return self.layer_dim == "moe_layer"

    @property
    def is_at_router(self) -> bool:
        return self.origin in (Origin.ROUTER, Origin.EXPERTS)

    @property
    def is_read_out(self) -> bool:
        return self.origin in (Origin.PREDICTION, Origin.LENS)

    @property
    def holds_activations(self) -> bool:
        return not (self.is_read_out or self.is_at_router)

    @property
    def can_be_compiled(self) -> bool:
        """Whether ``compile_taps`` takes it."""
        return self.origin in (Origin.EMBEDDING, Origin.STREAM, Origin.ADDITION, Origin.ROUTER)

    @property
    def has_bias(self) -> bool:
        """Whether it holds a linear model's scores. A store says so only in the meaning."""
        return self.is_projected and _SCORED in self.meaning

    def projected(self, has_bias: bool = False) -> Site:
        meaning = f"{self.meaning}; {_SCORED if has_bias else 'along each unit direction'}"
        dims = (*filter(None, [self.layer_dim]), "direction")
        name = f"{self.name}_projection"
        return replace(self, name=name, dims=dims, meaning=meaning, is_projected=True)

    def pooled(self) -> Site:
        meaning = f"{self.meaning}; the mean of a request's rows"
        return replace(self, name=f"{self.name}_mean", meaning=meaning, is_pooled=True)


_HIDDEN, _SLOTS, _LENS = ("layer", "hidden"), ("moe_layer", "slot"), ("layer", "candidate")
_HEADS, _KV_HEADS = ("layer", "head", "head_dim"), ("layer", "kv_head", "head_dim")
CHOSEN_EXPERTS = TopK("expert_ids", "expert_weights")
_addition, _inner = partial(Site, origin=Origin.ADDITION), partial(Site, origin=Origin.INNER)
_chosen = partial(Site, origin=Origin.ROUTER, top_k=CHOSEN_EXPERTS)
_recomputed = partial(Site, origin=Origin.EXPERTS, top_k=CHOSEN_EXPERTS)
_predicted, _lens = partial(Site, origin=Origin.PREDICTION), partial(Site, origin=Origin.LENS)
_top = partial(_predicted, top_k=TopK("top_token_ids", "top_logprobs"))
_lens_top = partial(_lens, top_k=TopK("lens_token_ids", "lens_probs"))
_TABLE = (
    Site("embed", ("hidden",), "What enters layer 0, scaling included", origin=Origin.EMBEDDING),
    Site("resid_post", _HIDDEN, "The residual stream leaving the layer", origin=Origin.STREAM),
    _inner(
        "deepstack", _HIDDEN, "The image features that are added to the stream before the layer"
    ),
    _addition("attn_out", _HIDDEN, "What attention, or another token mixer, adds to the stream"),
    _addition("resid_mid", _HIDDEN, "The residual stream between attention and the MLP"),
    _inner("mlp_in", _HIDDEN, "What enters the MLP or MoE block, after any norm"),
    _addition("mlp_out", _HIDDEN, "What the MLP or MoE block adds to the stream"),
    _inner("q", _HEADS, "Queries, after rotary embedding"),
    _inner("k", _KV_HEADS, "Keys, after rotary embedding"),
    _inner("v", _KV_HEADS, "Values"),
    _inner("z", _HEADS, "Each head's output, before the output projection"),
    _inner("mlp_hidden", ("layer", "neuron"), "What enters a dense MLP's down projection"),
    Site("router_logits", ("moe_layer", "expert"), "The gate's raw scores", origin=Origin.ROUTER),
    _chosen("expert_ids", _SLOTS, "The experts used, heaviest first", "int16"),
    _chosen("expert_weights", _SLOTS, "The mixing weights of the experts used"),
    _recomputed(
        "expert_output_norm", _SLOTS, "The length of each used expert's output, unweighted"
    ),
    _inner(
        "shared_expert_out", ("moe_layer", "hidden"), "The shared experts' output, gate included"
    ),
    _predicted("next_logprob", (), "The log-probability of next_token_id"),
    _top("top_token_ids", ("candidate",), "The likeliest next tokens, likeliest first", "int32"),
    _top("top_logprobs", ("candidate",), "The log-probabilities of top_token_ids"),
    _predicted("logits", ("logit_token",), "The logits of the tokens in logit_tokens="),
    _lens_top("lens_token_ids", _LENS, "The likeliest next tokens, read from the layer", "int32"),
    _lens_top("lens_probs", _LENS, "The probabilities of lens_token_ids"),
    _lens("lens_entropy", ("layer",), "The entropy of the layer's prediction, in nats"),
    _lens("lens_logprob", ("layer",), "The log-probability that the layer gives next_token_id"),
    _lens("lens_rank", ("layer",), "How many tokens the layer puts above next_token_id", "int32"),
    _lens("lens_logits", ("layer", "logit_token"), "The layer's logits for logit_tokens="),
)
SITES = {site.name: site for site in _TABLE}
READ_OUT = tuple(site.name for site in _TABLE if site.is_read_out)
LOGITS = frozenset(("logits", "lens_logits"))
ROUTER = tuple(site.name for site in _TABLE if site.origin is Origin.ROUTER)
GROUPS = {
    "router": ROUTER,
    "logprobs": ("next_logprob", "top_token_ids", "top_logprobs"),
    "lens": ("lens_token_ids", "lens_probs", "lens_entropy", "lens_logprob", "lens_rank"),
}


def site_named(name: str) -> Site:
    """A site of the table, or else a module. Only a model can give a module's ``dims``."""
    return SITES.get(name) or Site(name, (), "The output of this module", origin=Origin.MODULE)


def module_site(name: str, width: int, hidden: int) -> Site:
    return replace(site_named(name), dims=("hidden" if width == hidden else f"channel_{width}",))


def with_logit_sites(names: Iterable[str], logit_tokens: object) -> list[str]:
    """``logit_tokens=`` asks for logits by itself."""
    asked = list(names)
    if logit_tokens is not None and LOGITS.isdisjoint(asked):
        asked += ["logits", *(["lens_logits"] if "lens_probs" in asked else [])]
    return asked


def is_module_pattern(name: str) -> bool:
    return any(mark in name for mark in ".*?")


def site_names(sites: Any) -> list[Any]:
    """What ``sites=`` names, unchecked."""
    if isinstance(sites, str):
        return [sites]
    return items(sites, "sites", "a site's name or a list of names", most=MOST_NAMES)


def resolve_sites(sites: str | Iterable[str]) -> tuple[str, ...]:
    """Site names in the table's order, with groups expanded; then modules' names and globs.

    >>> resolve_sites(["*.o_proj", "router", "embed"])
    ('embed', 'router_logits', 'expert_ids', 'expert_weights', '*.o_proj')
    """
    known = [*SITES, *GROUPS]
    chosen: dict[str, None] = {}
    for name in site_names(sites):
        if (advice := transformer_lens_advice(name)) and name not in known:
            raise UsageError(f"There is no site {short(name)}.{advice}")
        if not isinstance(name, str) or not (name in known or is_module_pattern(name)):
            raise UsageError(
                f"There is no site {short(name)}.{did_you_mean(name, known)} The sites are "
                f"{', '.join(known)}; or name a module, as in 'model.layers.*.mlp'."
            )
        chosen |= dict.fromkeys(GROUPS.get(name, (name,)))
    if not chosen:
        raise UsageError(f"sites is empty. Name at least one of {', '.join(known)}.")
    return (*(n for n in SITES if n in chosen), *(n for n in chosen if n not in SITES))


def site_place(site: str, layer: int | None) -> str:
    """How messages name a site in one layer, or a site that has none."""
    return site if layer is None else f"{site} of layer {layer}"
