"""The table of sites: the places in a model that can be recorded."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lensvllm.errors import UsageError, WrongTypeError, did_you_mean


@dataclass(frozen=True)
class Site:
    name: str
    dims: tuple[str, ...]
    """The dimensions after ``token``."""
    meaning: str
    dtype: str = "float32"

    @property
    def layer_dim(self) -> str | None:
        return next((dim for dim in self.dims if dim in ("layer", "moe_layer")), None)

    @property
    def vector_dims(self) -> tuple[str, ...]:
        """The dimensions of one token in one layer."""
        return tuple(dim for dim in self.dims if dim != self.layer_dim)

    @property
    def is_routing(self) -> bool:
        return self.layer_dim == "moe_layer"


_STREAM, _SLOTS = ("layer", "hidden"), ("moe_layer", "slot")
_HEADS, _KV_HEADS = ("layer", "head", "head_dim"), ("layer", "kv_head", "head_dim")
_LENS = ("layer", "candidate")
_TAPPED = (
    Site("embed", ("hidden",), "What enters layer 0, scaling included"),
    Site("resid_post", _STREAM, "The residual stream leaving the layer"),
    Site("attn_out", _STREAM, "What attention adds to the stream"),
    Site("resid_mid", _STREAM, "The residual stream between attention and the MLP"),
    Site("mlp_out", _STREAM, "What the MLP or MoE block adds to the stream"),
    Site("q", _HEADS, "Queries, after rotary embedding"),
    Site("k", _KV_HEADS, "Keys, after rotary embedding"),
    Site("v", _KV_HEADS, "Values"),
    Site("z", _HEADS, "Each head's output, before the output projection"),
    Site("mlp_hidden", ("layer", "neuron"), "What enters a dense MLP's down projection"),
    Site("router_logits", ("moe_layer", "expert"), "The gate's raw scores"),
    Site("expert_ids", _SLOTS, "The experts used, heaviest first", "int16"),
    Site("expert_weights", _SLOTS, "The mixing weights of the experts used"),
    Site("expert_output_norm", _SLOTS, "The length of each used expert's output, unweighted"),
    Site("shared_expert_out", ("moe_layer", "hidden"), "The shared experts' output, gate included"),
)
_READ_OUT = (
    Site("next_logprob", (), "The log-probability of next_token_id"),
    Site("top_token_ids", ("candidate",), "The likeliest next tokens, likeliest first", "int32"),
    Site("top_logprobs", ("candidate",), "The log-probabilities of top_token_ids"),
    Site("logits", ("logit_token",), "The logits of the tokens in logit_tokens="),
    Site("lens_token_ids", _LENS, "The likeliest next tokens, read from the layer", "int32"),
    Site("lens_probs", _LENS, "The probabilities of lens_token_ids"),
    Site("lens_entropy", ("layer",), "The entropy of the layer's prediction, in nats"),
    Site("lens_logprob", ("layer",), "The log-probability that the layer gives next_token_id"),
    Site("lens_rank", ("layer",), "How many tokens the layer puts above next_token_id", "int32"),
    Site("lens_logits", ("layer", "logit_token"), "The layer's logits for logit_tokens="),
)
SITES = {site.name: site for site in (*_TAPPED, *_READ_OUT)}
READ_OUT = tuple(site.name for site in _READ_OUT)
"""Not tapped, but read out of the stream by the model's own final norm and head."""
ROUTER = ("router_logits", "expert_ids", "expert_weights")
GROUPS = {
    "router": ROUTER,
    "logprobs": ("next_logprob", "top_token_ids", "top_logprobs"),
    "lens": ("lens_token_ids", "lens_probs", "lens_entropy", "lens_logprob", "lens_rank"),
}


def is_module_pattern(name: str) -> bool:
    return any(mark in name for mark in ".*?")


def resolve_sites(sites: str | Iterable[str]) -> tuple[str, ...]:
    """Site names in the table's order, with groups expanded; then modules' names and globs.

    >>> resolve_sites(["*.o_proj", "router", "embed"])
    ('embed', 'router_logits', 'expert_ids', 'expert_weights', '*.o_proj')
    """
    if not isinstance(sites, Iterable):
        raise WrongTypeError(f"sites={sites!r} must be a site's name or a list of names.")
    known = [*SITES, *GROUPS]
    chosen: dict[str, None] = {}
    for name in [sites] if isinstance(sites, str) else sites:
        if not isinstance(name, str) or not (name in known or is_module_pattern(name)):
            raise UsageError(
                f"There is no site {name!r}.{did_you_mean(name, known)} The sites are "
                f"{', '.join(known)}; or name a module, as in 'model.layers.*.mlp'."
            )
        chosen |= dict.fromkeys(GROUPS.get(name, (name,)))
    if not chosen:
        raise UsageError(f"sites is empty. Name at least one of {', '.join(known)}.")
    return (*(n for n in SITES if n in chosen), *(n for n in chosen if n not in SITES))
