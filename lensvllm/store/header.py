"""What a store says once about its model: layout, provenance, vocabulary and routing rules."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store import schema
from lensvllm.store.array_writer import write_fixed
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.location import Location
from lensvllm.store.manifest import WAITING, Manifest

_RULE_FIELDS = ("scoring", "renormalize", "scale", "groups", "top_groups", "recomputed")
_IDENTITY = ("model", "revision", "dtype", "quantization", "config", "interventions")
_DIRECTIONS = "projection/directions"


@dataclass(frozen=True)
class Header:
    layout: Layout
    provenance: schema.Document
    vocabulary: Vocabulary
    rules: dict[int, RoutingRule] = field(default_factory=dict)
    directions: np.ndarray | None = None
    """What rows were projected on: (layer, direction, channel), with one layer if they share it."""
    vectors: dict[int, np.ndarray] = field(default_factory=dict)
    """The vectors of interventions, by their place in the list: (layer, vector, channel)."""
    columns: dict[str, schema.Document] = field(default_factory=dict)
    """Columns to hold besides the schema's, by path, as when a later release's store is copied."""

    def create(self, location: Location) -> Manifest:
        """Write the fixed arrays, and return the manifest of a store with no rows."""
        growing = schema.growing_arrays(self.layout, in_place=location.folder is not None)
        fixed = self._fixed_arrays()
        groups = [path.partition("/")[0] for path in (*growing, *fixed) if "/" in path]
        nodes = {group: schema.group_document() for group in groups}
        for path, spec in growing.items():
            nodes[path] = spec.document()
        for path, (dims, values) in fixed.items():
            nodes[path] = write_fixed(location, path, dims, values)
        attributes = {
            "runs": [],
            **self.provenance,
            "lensvllm_format": schema.format_of(self.layout),
            "trace_id": uuid.uuid4().hex,
            "layout": self.layout.to_dict(),
            "complete": False,
        }
        attributes.pop(WAITING, None)
        return Manifest(attributes, nodes)

    @classmethod
    def read(cls, stored: StoredArrays) -> Header:
        manifest = stored.manifest
        fixed = read_vocabulary(stored), read_rules(stored), read_directions(stored)
        return cls(manifest.layout, manifest.attributes, *fixed, read_vectors(stored))

    def check_appendable(self, stored: StoredArrays) -> None:
        """Raise unless new rows would mean the same as those in the store."""
        if differences := self.differences(stored, "this capture"):
            raise UsageError(
                f"Cannot append to {stored.location}: {differences}. "
                "Capture with the same model and arguments, or into another store."
            )

    def differences(self, stored: StoredArrays, called: str) -> str:
        """How the store's rows differ in meaning from this header's; empty if they do not."""
        old = {name: stored.manifest.attributes.get(name) for name in _IDENTITY}
        new = {name: self.provenance.get(name) for name in _IDENTITY}
        old |= stored.manifest.layout.to_dict()
        new |= self.layout.to_dict()
        differences = [
            f"they differ in {name}"
            if name in ("config", "interventions", "custom", "features")
            else f"it has {name}={old[name]!r}, {called} {name}={new[name]!r}"
            for name in old
            if old[name] != new.get(name)
        ]
        if not differences and read_rules(stored) != self.rules:
            differences.append("the routing rules differ")
        if not differences and not np.array_equal(
            read_vocabulary(stored).data, self.vocabulary.data
        ):
            differences.append("the tokenizers differ")
        if not differences and self.directions is not None:
            is_same = np.array_equal(stored.load(_DIRECTIONS), self.directions)
            differences += [] if is_same else ["the directions differ"]
        return "; ".join(differences[:3])

    def _fixed_arrays(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        arrays: dict[str, tuple[tuple[str, ...], np.ndarray]] = {
            name: ((name,), values)
            for name, values in schema.index_coordinates(self.layout).items()
        }
        arrays["vocabulary/id"] = (("id",), np.arange(len(self.vocabulary), dtype=np.int32))
        arrays["vocabulary/bytes"] = (("byte",), self.vocabulary.data)
        arrays["vocabulary/end"] = (("id",), self.vocabulary.ends)
        arrays["vocabulary/special"] = (("id",), self.vocabulary.special)
        if self.directions is not None:
            arrays[_DIRECTIONS] = (("layer", "direction", "channel"), self.directions)
        for number, vectors in self.vectors.items():
            dims = tuple(f"{dim}_{number}" for dim in ("layer", "vector", "channel"))
            arrays[f"interventions/{number}"] = (dims, vectors)
        if self.rules:
            rules = [self.rules[layer] for layer in self.layout.moe_layers]
            arrays["routing/moe_layer"] = arrays["moe_layer"]
            for name in _RULE_FIELDS:
                values = np.array([getattr(rule, name) for rule in rules])
                arrays[f"routing/{name}"] = (("moe_layer",), values)
            bias = [rule.bias or [np.nan] * rule.experts for rule in rules]
            arrays["routing/bias"] = (("moe_layer", "expert"), np.array(bias, np.float64))
        return arrays


def read_vocabulary(stored: StoredArrays) -> Vocabulary:
    return Vocabulary(*(stored.load(f"vocabulary/{name}") for name in ("bytes", "end", "special")))


def read_directions(stored: StoredArrays) -> np.ndarray | None:
    return stored.load(_DIRECTIONS) if _DIRECTIONS in stored.manifest.nodes else None


def read_vectors(stored: StoredArrays) -> dict[int, np.ndarray]:
    names = stored.manifest.arrays("interventions")
    return {int(name): stored.load(f"interventions/{name}") for name in names}


def read_rules(stored: StoredArrays) -> dict[int, RoutingRule]:
    if "routing" not in stored.manifest.nodes:
        return {}
    layout, bias = stored.manifest.layout, stored.load("routing/bias")
    columns = {name: stored.load(f"routing/{name}").tolist() for name in _RULE_FIELDS}
    return {
        layer: RoutingRule(
            layout.experts,
            layout.top_k,
            bias=None if np.isnan(bias[i]).all() else tuple(bias[i].tolist()),
            **{name: values[i] for name, values in columns.items()},
        )
        for i, layer in enumerate(layout.moe_layers)
    }
