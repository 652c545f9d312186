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
    def is_routing(self) -> bool:
        return "moe_layer" in self.dims


SITES = {
    site.name: site
    for site in (
        Site("embed", ("hidden",), "What enters layer 0, scaling included"),
        Site("resid_post", ("layer", "hidden"), "The residual stream leaving the layer"),
        Site("router_logits", ("moe_layer", "expert"), "The gate's raw scores"),
        Site("expert_ids", ("moe_layer", "slot"), "The experts used, heaviest first", "int16"),
        Site("expert_weights", ("moe_layer", "slot"), "The mixing weights of the experts used"),
    )
}
ROUTER = tuple(name for name, site in SITES.items() if site.is_routing)
_GROUPS = {"router": ROUTER}


def resolve_sites(sites: str | Iterable[str]) -> tuple[str, ...]:
    """Site names in the table's order, with groups expanded.

    >>> resolve_sites(["router", "embed"])
    ('embed', 'router_logits', 'expert_ids', 'expert_weights')
    """
    if not isinstance(sites, Iterable):
        raise WrongTypeError(f"sites={sites!r} must be a site's name or a list of names.")
    known = [*SITES, *_GROUPS]
    chosen: set[str] = set()
    for name in [sites] if isinstance(sites, str) else sites:
        if not isinstance(name, str) or name not in known:
            raise UsageError(
                f"There is no site {name!r}.{did_you_mean(name, known)} "
                f"The sites are {', '.join(known)}."
            )
        chosen.update(_GROUPS.get(name, (name,)))
    if not chosen:
        raise UsageError(f"sites is empty. Name at least one of {', '.join(known)}.")
    return tuple(name for name in SITES if name in chosen)
