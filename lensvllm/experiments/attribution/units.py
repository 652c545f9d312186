"""Dividing what a layer adds to a logit difference between its heads, neurons or experts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lensvllm.engine.client.linear_maps import LinearMaps
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.experiments.attribution.directions import (
    CannotAttributeError,
    Readout,
    through_norm,
    tolerance,
)
from lensvllm.store.snapshot import Snapshot

UNITS = {"heads": "attn_out", "neurons": "mlp_out", "experts": "mlp_out"}
"""Each kind of unit, and the site that they add up to."""
_SHARED = "shared_expert_out"


@dataclass(frozen=True)
class UnitSite:
    """Where one layer's units of one kind are recorded."""

    site: str
    """It holds what enters their projection, or the experts."""
    count: int
    projection: str = ""
    norm: str = ""
    """A norm between the projection and the stream."""
    has_shared: bool = False

    @property
    def sites(self) -> list[str]:
        routing = () if self.projection else ("expert_ids", "expert_weights")
        more = [self.projection] * bool(self.norm) + [_SHARED] * self.has_shared
        return [self.site, *routing, *more]


def sources(facts: ModelFacts, kind: str) -> dict[int, UnitSite]:
    """By layer. Raises ``CannotAttributeError`` if there are none, or one is lacking."""
    every, found = range(facts.layer_count), {}
    layers = {
        "heads": facts.having("z", every),
        "neurons": facts.having("mlp_hidden", every),
        "experts": sorted(facts.rules),
    }[kind]
    if not layers:
        raise CannotAttributeError(f"it has no {'dense MLP' if kind == 'neurons' else kind}")
    needed = {
        "heads": (),
        "neurons": ("mlp_hidden",),
        "experts": ("expert_weights", "expert_output_norm"),
    }
    for name in needed[kind]:
        if problem := facts.problem(name, layers):
            raise CannotAttributeError(problem)
    for layer in layers:
        site = "mlp_hidden" if kind == "neurons" else facts.input_site(kind, layer)
        if site is None:
            raise CannotAttributeError(f"in layer {layer}, what enters them cannot be found")
        if kind == "experts":
            has_shared = not facts.problem(_SHARED, (layer,))
            found[layer] = UnitSite(site, facts.rules[layer].experts, has_shared=has_shared)
            continue
        point = facts.point(site, layer if kind == "neurons" else None)
        whole = facts.point(UNITS[kind], layer)
        assert point is not None
        assert whole is not None
        count = facts.width(site, layer) if kind == "neurons" else facts.head_count(layer)
        terms = [term.module for term in (whole, *whole.earlier)]
        is_direct = any(f"{point.module}.".startswith(f"{term}.") for term in terms)
        found[layer] = UnitSite(site, count, point.module, "" if is_direct else whole.module)
    return found


def in_layer(recorded: Snapshot, site: str, layer: int) -> np.ndarray:
    """(prompt, width), or zeros if the layer lacks the site."""
    rows, layout = recorded.rows[site], recorded.layout
    if (dim := layout.site(site).layer_dim) is None:
        return rows.values
    if layer not in layout.layer_axes[dim]:
        return np.zeros((len(rows), layout.hidden), np.float32)
    return rows.sel({dim: layer}).values


def unit_parts(
    maps: LinearMaps,
    facts: ModelFacts,
    recorded: Snapshot,
    readout: Readout,
    kind: str,
    layer: int,
    source: UnitSite,
) -> np.ndarray:
    """(prompt, unit). With biases and shared experts, they are proved to add up to their site."""
    added, point = in_layer(recorded, UNITS[kind], layer), facts.point(UNITS[kind], layer)
    assert point is not None
    inner = Readout(readout.along, np.zeros(len(added))).scaled(point.scale)
    if source.norm:
        before = in_layer(recorded, source.projection, layer)
        inner = through_norm(maps, facts, source.norm, before, inner)
    inputs = in_layer(recorded, source.site, layer)
    if source.projection:
        if (found := maps.projection(source.projection, inner.along, inputs.shape[1])) is None:
            raise CannotAttributeError(f"{source.projection} is not one of vLLM's linear layers")
        parts = (inputs * found["inputs"]).reshape(len(inputs), source.count, -1).sum(2)
        rest = inner.bias + found["bias"]
    else:
        ids = in_layer(recorded, "expert_ids", layer)
        weights = in_layer(recorded, "expert_weights", layer)
        parts, rows = np.zeros((len(ids), source.count), np.float32), np.arange(len(ids))[:, None]
        np.add.at(parts, (rows, ids), weights * maps.experts(layer, inputs, ids, inner.along))
        rest = inner.of(in_layer(recorded, _SHARED, layer)) if source.has_shared else inner.bias
    whole = readout.of(added)
    allowed = tolerance(facts) * (readout.usual(added) + abs(whole) + np.linalg.norm(parts, axis=1))
    if not (abs(parts.sum(1, np.float64) + rest - whole) <= allowed).all():
        raise CannotAttributeError(
            f"in layer {layer}, they do not add up to {UNITS[kind]}: something that is not linear "
            "lies between them, or an intervention does"
        )
    return np.asarray(parts)
