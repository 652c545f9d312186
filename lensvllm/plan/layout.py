"""What a trace holds for each row."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.features import FeatureSet
from lensvllm.plan.sites import OWN_LAYER_DIMS, SITES, Site, site_named
from lensvllm.plan.tokens import kept_positions

_STORED = ("name", "dims", "meaning", "dtype")


@dataclass(frozen=True)
class Layout:
    sites: tuple[str, ...]
    """The stored variables."""
    hidden: int
    layers: tuple[int, ...] = ()
    moe_layers: tuple[int, ...] = ()
    experts: int = 0
    top_k: int = 0
    tokens: str = "all"
    widths: dict[str, int] = field(default_factory=dict)
    """The sizes of further dimensions, such as ``head``."""
    coordinates: dict[str, list[Any]] = field(default_factory=dict)
    """The labels along further dimensions, such as ``logit_token`` or ``attention_layer``."""
    custom: tuple[Site, ...] = ()
    """The variables that the table of sites lacks: modules' outputs, means and projections."""
    pooled: bool = False
    """A request has one row, at its last kept position, with the mean of the kept ones."""
    features: tuple[FeatureSet, ...] = ()
    """Their variables are among ``sites``."""

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Layout:
        """Keys that a later release has added are ignored."""
        known = {name: plain[name] for name in cls.__dataclass_fields__ if name in plain}
        known |= {name: tuple(plain[name]) for name in ("sites", "layers", "moe_layers")}
        is_pooled = plain.get("pooled", False)
        known["custom"] = tuple(_stored_site(one, is_pooled) for one in plain.get("custom", ()))
        known["features"] = tuple(map(FeatureSet.from_dict, plain.get("features", ())))
        return cls(**known)

    def to_dict(self) -> dict[str, Any]:
        custom = tuple({key: getattr(site, key) for key in _STORED} for site in self.custom)
        plain = asdict(replace(self, custom=())) | {"custom": custom}
        return {key: value for key, value in plain.items() if value or key != "features"}

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "layer": len(self.layers),
            "moe_layer": len(self.moe_layers),
            "hidden": self.hidden,
            "expert": self.experts,
            "slot": self.top_k,
            **self.widths,
            **{one.slot_dim: one.slots for one in self.features},
            **{dim: len(labels) for dim, labels in self.coordinates.items()},
        }

    def site(self, name: str) -> Site:
        if name not in SITES:
            return self._others[name]
        if (dim := (site := SITES[name]).own_layer_dim) in self.coordinates:
            return replace(site, dims=(str(dim), *site.dims[1:]))
        return site

    @cached_property
    def _others(self) -> dict[str, Site]:
        of_features = (site for one in self.features for site in one.sites)
        return {site.name: site for site in (*self.custom, *of_features)}

    def features_in(self, site: str) -> FeatureSet | None:
        """The set whose ids or values a variable holds."""
        return next((one for one in self.features if site in one.arrays[:2]), None)

    def stored_name(self, site: str) -> str:
        """A pooled trace holds a site under the name of its mean."""
        return f"{site}_mean" if self.pooled and f"{site}_mean" in self.sites else site

    def without_features(self) -> Layout:
        names = {name for one in self.features for name in one.arrays}
        return replace(self, sites=tuple(s for s in self.sites if s not in names), features=())

    def with_features(self, sets: Sequence[FeatureSet]) -> Layout:
        if self.pooled:
            raise UsageError(
                "pool='mean' keeps one row a request, and features are stored for each token. "
                "Leave pool= out, and use trace.features[name].mean(by='request')."
            )
        names = [name for one in sets for name in one.arrays]
        return replace(self, sites=(*self.sites, *names), features=(*self.features, *sets))

    def each_site(self) -> list[Site]:
        return [self.site(name) for name in self.sites]

    def layers_of(self, site: Site) -> tuple[int | None, ...]:
        """The site's layer axis. A site without layers has the one layer ``None``."""
        return self.layer_axes[site.layer_dim] if site.layer_dim else (None,)

    def plain_layers_of(self, site: Site) -> tuple[int | None, ...]:
        """``layers_of``, with any layers that lack the site."""
        return self.layer_axes[site.plain_layer_dim] if site.plain_layer_dim else (None,)

    @property
    def layer_axes(self) -> dict[str, tuple[int, ...]]:
        """The layers along each dimension. A site's own axis has some of those of ``layer``."""
        own = {dim: tuple(some) for dim, some in self.coordinates.items() if dim in OWN_LAYER_DIMS}
        return {"layer": self.layers, "moe_layer": self.moe_layers, **own}

    def in_layers(self, by_site: Mapping[str, Sequence[int]]) -> Layout:
        """From the layers of each site that has ``layer``, before any is pooled or projected."""
        every = tuple(sorted({layer for layers in by_site.values() for layer in layers}))
        own = {
            str(SITES[site].own_layer_dim): list(layers)
            for site, layers in by_site.items()
            if tuple(layers) != every
        }
        return replace(self, layers=every, coordinates=self.coordinates | own)

    def narrowed(self, layers: tuple[int, ...]) -> Layout:
        """To some of ``layers``. A site that exists in none of them is left out."""
        coordinates = {
            dim: [n for n in labels if n in layers] if dim in OWN_LAYER_DIMS else labels
            for dim, labels in self.coordinates.items()
        }
        gone = {dim for dim in OWN_LAYER_DIMS if coordinates.get(dim) == []}
        return replace(
            self,
            sites=tuple(site.name for site in self.each_site() if site.layer_dim not in gone),
            layers=layers,
            coordinates={dim: labels for dim, labels in coordinates.items() if dim not in gone},
            custom=tuple(site for site in self.custom if site.layer_dim not in gone),
        )

    def shape(self, site: str) -> tuple[int, ...]:
        """The shape of one row of a site."""
        sizes = self.sizes
        return tuple(sizes[dim] for dim in self.site(site).dims)

    def site_bytes(self, site: str) -> int:
        return math.prod(self.shape(site)) * np.dtype(self.site(site).dtype).itemsize

    @property
    def bytes_per_token(self) -> int:
        """The size of a stored row before compression."""
        return sum(map(self.site_bytes, self.sites))

    def positions(self, prompt_length: int, output_length: int) -> range:
        """The positions of a finished request's stored rows."""
        kept = kept_positions(self.tokens, prompt_length, output_length)
        return kept[-1:] if self.pooled else kept


def _stored_site(plain: dict[str, Any], is_pooled: bool) -> Site:
    """A store names a reduced site after its source."""
    is_projected = "direction" in plain["dims"]
    source = plain["name"].removesuffix("_projection" * is_projected + "_mean" * is_pooled)
    stored: dict[str, Any] = {key: plain[key] for key in _STORED} | {"dims": tuple(plain["dims"])}
    return replace(site_named(source), **stored, is_projected=is_projected, is_pooled=is_pooled)
