"""Checking an intervention against the model, and turning it into edits for the workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import (
    layers_by_site,
    matching_sites,
    require_site,
    resolve_moe_layers,
)
from lensvllm.engine.protocol import Edit
from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError
from lensvllm.interventions.classes import Ablate, Clamp, Hook, Patch, Steer
from lensvllm.interventions.given_values import given_values
from lensvllm.interventions.targets import SourceReader, SourceRows, Target
from lensvllm.plan import arguments
from lensvllm.plan.arguments import flag, is_integer, numbers_below, short
from lensvllm.plan.layers import layers_as_given
from lensvllm.plan.sites import GROUPS, LAYER_DIMS, Place, resolve_sites, site_named
from lensvllm.plan.vectors import as_array, directions_by_layer, per_layer
from lensvllm.sae.weights import Weights
from lensvllm.trace import Trace

_UNITS = {"q": "head", "k": "head", "v": "head", "z": "head", "mlp_hidden": "neuron"}


@dataclass(frozen=True)
class Resolved:
    edits: list[Edit]
    target: Target
    account: dict[str, Any] = field(default_factory=dict)
    """What the store says of it, besides its kind, places, requests and positions."""
    vectors: np.ndarray | None = None
    """(place, row, width): what the store keeps of it, where no trace holds that."""
    hook: Callable[..., Any] | None = None
    saes: dict[str, Weights] = field(default_factory=dict)
    """The encoders that its edits name."""


def resolve_steer(facts: ModelFacts, number: int, given: Steer) -> Resolved:
    places, match_norm = (
        site_places(facts, given.site, given.layer),
        flag(given.match_norm, "match_norm"),
    )
    vectors = layer_vectors(facts, places, given.layer, given.vector, "Steer's vector")
    exact = vectors.astype(float)
    lengths = np.linalg.norm(exact, axis=-1, keepdims=True) if match_norm else np.ones(1)
    if not lengths.all():
        raise UsageError("Steer's vector has length 0, so match_norm has no direction to go in.")
    scale = arguments.number(given.scale, "scale")
    added = as_array(exact / lengths * scale, "Steer's vector times its scale")
    kind = "add_normed" if match_norm else "add"
    edits = [Edit(number, kind, *place, row) for place, row in zip(places, added, strict=True)]
    account = {"scale": scale, "match_norm": match_norm}
    return Resolved(edits, Target.of(given), account, vectors)


def resolve_clamp(facts: ModelFacts, number: int, given: Clamp) -> Resolved:
    if (given.value is None) == (given.min is None and given.max is None):
        raise UsageError("Clamp needs either value=, or one or both of min= and max=.")
    places = site_places(facts, given.site, given.layer)
    vectors = layer_vectors(facts, places, given.layer, given.direction, "Clamp's direction")
    if not (lengths := np.linalg.norm(vectors.astype(float), axis=-1, keepdims=True)).all():
        raise UsageError("Clamp's direction has length 0, so it is no direction.")
    names = ("min", "max") if given.value is None else ("value", "value")
    low, high = (_bounds(given, places, name) for name in names)
    if any(a is not None and b is not None and a > b for a, b in zip(low, high, strict=True)):
        raise UsageError("Clamp's min is above its max. Swap them.")
    units = (vectors / lengths).astype(np.float32)
    each = zip(places, units, zip(low, high, strict=True), strict=True)
    edits = [Edit(number, "clamp", *place, unit, bounds=[*ends]) for place, unit, ends in each]
    return Resolved(edits, Target.of(given), {"min": low, "max": high}, units)


def _bounds(given: Clamp, places: list[Place], name: str) -> list[float | None]:
    if (bounds := getattr(given, name)) is None:
        return [None] * len(places)
    if not arguments.is_several(bounds):
        found = as_array([[arguments.number(bounds, name)]] * len(places), name)
    else:
        if hasattr(bounds, "dims"):
            bounds = bounds.expand_dims("bound", -1)
        elif len(bounds := arguments.items(bounds, name, ordered=True)) == len(places):
            bounds = [[arguments.number(one, f"Each of {name}")] for one in bounds]
        else:
            raise UsageError(
                f"{name} must be one number, or one for each of the {len(places)} layers."
            )
        found = per_layer(bounds, _layers(places), (1,), name, places[0][0])
        _require_order(given.layer, bounds, found)
    return list(found[:, 0].tolist())


def resolve_ablate(facts: ModelFacts, number: int, given: Ablate) -> Resolved:
    places, columns, account = _units(facts, given)
    if given.direction is not None:
        if given.mean is not None or account:
            raise UsageError("Ablate takes direction= alone, without mean=, heads or neurons.")
        if isinstance(given.direction, Mapping) and any(map(is_integer, given.direction)):
            raise UsageError(
                "direction has numbers as keys, and every direction of a dict would be projected "
                "out of every layer. For that, give a list. For one a layer, give an Ablate each."
            )
        layers, shape = _layers(places), _shape(facts, places)
        units = directions_by_layer(given.direction, layers, shape, "direction", places[0][0])[1]
        kind, how, kept, values = "project_out", "direction", units, list(map(_basis, units))
    elif given.mean is None:
        zeros = np.zeros((1, math.prod(_shape(facts, places))), np.float32)
        kind, how, kept, values = "set", "zero", None, [zeros] * len(places)
    else:
        kept = _means(facts, places, given.mean)
        _require_order(given.layer, given.mean, kept)
        kind, how, values = "set", "mean", list(kept)
    each = zip(places, values, columns, strict=True)
    edits = [Edit(number, kind, *place, rows, own) for place, rows, own in each if own != []]
    return Resolved(edits, Target.of(given), account | {"how": how}, kept)


def resolve_patch(facts: ModelFacts, number: int, given: Patch, reader: SourceReader) -> Resolved:
    places, columns, account = _units(facts, given)
    if not isinstance(given.source, Trace):
        units = account.get("head", account.get("neuron"))
        kept, target = given_values(given, places, _shape(facts, places), units)
        each = zip(places, kept, columns, strict=True)
        edits = [Edit(number, "set", *place, rows, own) for place, rows, own in each if own != []]
        return Resolved(edits, target, account, kept)
    source, edits = SourceRows(given, reader), []
    for (site, layer), own in zip(places, columns, strict=True):
        values = source.values(site, layer)
        if values.shape[1] != (width := facts.width(site, layer)):
            raise UsageError(
                f"Patch's source has {values.shape[1]} values a row of {site}, and {facts.model} "
                f"has {width}. Patch from a trace of a model of the same shape."
            )
        if own != []:
            edits.append(Edit(number, "set", site, layer, values, own))
    return Resolved(edits, source.target, account | source.account)


def resolve_hook(facts: ModelFacts, number: int, given: Hook) -> Resolved:
    if not callable(given.fn):
        raise WrongTypeError(
            f"Hook takes a function first, as in Hook(fn, site); got {short(given.fn)}."
        )
    places = site_places(facts, given.site, given.layers)
    _shape(facts, places)
    account = {"fn": getattr(given.fn, "__qualname__", type(given.fn).__name__)}
    edits = [Edit(number, "hook", *place) for place in places]
    return Resolved(edits, Target.of(given), account, hook=given.fn)


def site_places(facts: ModelFacts, site: Any, layers: Any, argument: str = "layer") -> list[Place]:
    """The sites and layers to change, in the order given."""
    if not isinstance(site, str):
        raise WrongTypeError(
            f"site={short(site)} must be the name of a site, such as 'resid_post'."
        )
    resolve_sites(site)
    named = site_named(site)
    if site in GROUPS or named.is_read_out or named.top_k:
        raise UsageError(
            f"{site} cannot be changed directly. Change an activation site or router_logits, or "
            "use MaskExperts, ScaleExperts or ForceRouting."
        )
    if named.layer_dim is None:
        places: list[Place] = [(name, None) for name in matching_sites(facts, site)]
    else:
        order = layers_as_given(layers, facts.layer_count, facts.model, argument)
        if named.is_routing:
            held = resolve_moe_layers(facts, layers, argument)
        else:
            held = layers_by_site(facts, [site], order, layers, "change")[site]
        places = [(site, layer) for layer in order if layer in held]
    enters_layer_0 = site == "embed" and is_integer(layers) and layers == 0
    if places[0][1] is None and layers is not None and not enters_layer_0:
        raise UsageError(f"{site} has no layers, so give None in the place of {short(layers)}.")
    for name, layer in places:
        require_site(facts, name, (layer,), "change")
        if not facts.can_change(name, layer):
            raise UnsupportedError(
                f"Cannot change {name} of {facts.model}: in layer {layer}, that tensor is also the "
                "stream or another part's input. Change resid_mid or mlp_out."
            )
    return places


def layer_vectors(
    facts: ModelFacts, places: list[Place], layers: Any, given: Any, argument: str
) -> np.ndarray:
    """(place, 1, width), from one vector for all of ``layers`` or one for each."""
    vectors = _vectors(facts, places, given, argument)
    _require_order(layers, given, vectors)
    return vectors


def _default_site(given: Ablate | Patch) -> Any:
    if given.site is not None:
        return given.site
    if given.head is not None or isinstance(given.layer, Mapping):
        return "z"
    return "resid_post" if given.neuron is None else "mlp_hidden"


def _layers(places: list[Place]) -> list[int | None]:
    return [layer for _, layer in places]


def _shape(facts: ModelFacts, places: list[Place]) -> tuple[int, ...]:
    if len(shapes := {facts.shape(*place) for place in places}) > 1:
        raise UsageError(
            f"{places[0][0]} and its kin differ in shape here: {sorted(shapes)}. Give one "
            "intervention for each shape."
        )
    return shapes.pop()


def _vectors(facts: ModelFacts, places: list[Place], given: Any, argument: str) -> np.ndarray:
    return per_layer(given, _layers(places), _shape(facts, places), argument, places[0][0])[:, None]


def _require_order(layers: Any, given: Any, vectors: np.ndarray) -> None:
    """A matrix goes to the layers in their order. A trace and an xarray name their own."""
    has_names = isinstance(given, Trace) or {*LAYER_DIMS} & {*getattr(given, "coords", ())}
    if isinstance(layers, set | frozenset) and not has_names and (vectors != vectors[0]).any():
        raise WrongTypeError("With a vector for each layer, give the layers as a list, not a set.")


def _means(facts: ModelFacts, places: list[Place], given: Any) -> np.ndarray:
    if not isinstance(given, Trace):
        return _vectors(facts, places, given, "mean")
    snapshot, rows, means = given._snapshot, given.dataset, []
    for site, layer in places:
        dim = (snapshot.layout.site(site) if site in rows else site_named(site)).layer_dim
        if site not in rows or not rows.sizes["token"] or (dim and layer not in rows[dim]):
            raise UsageError(
                f"The trace given as mean= has no rows of {site}"
                f"{f' in layer {layer}' if dim else ''}. Capture it with that site and layer."
            )
        means.append(rows[site].sel({dim: layer} if dim else {}).astype(float).mean("token").values)
    at = {dim: _layers(places)} if dim else {}
    for site in dict(places):
        if check_first_rows(snapshot, snapshot.rows[site].sel(at), "Ablate's mean"):
            break
    return _vectors(facts, places, np.stack(means), "mean")


def _basis(directions: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span the same space."""
    _, sizes, rows = np.linalg.svd(directions.astype(np.float64), full_matrices=False)
    return rows[sizes > 1e-5 * sizes[0]].astype(np.float32)


def _units(
    facts: ModelFacts, given: Ablate | Patch
) -> tuple[list[Place], list[list[int] | None], dict[str, Any]]:
    """The places; the columns to change in each, with ``None`` for all; and the store's account."""
    site, kind = _default_site(given), type(given).__name__
    if isinstance(given.head, Mapping) or isinstance(given.neuron, Mapping):
        raise WrongTypeError(
            f"head= and neuron= are the same in every layer. For each layer's own, give {kind} the "
            "dict in the place of the layers, as in {9: [6, 9], 10: [0]}."
        )
    if isinstance(given.layer, Mapping):
        if given.head is not None or given.neuron is not None:
            raise UsageError(
                f"{kind}'s dict names each layer's heads. Leave out head= and neuron=."
            )
        return _units_by_layer(facts, kind, site, given.layer)
    places = site_places(facts, site, given.layer)
    shape = _shape(facts, places)
    if given.head is None and given.neuron is None:
        return places, [None] * len(places), {}
    if given.head is not None and (given.neuron is not None or len(shape) != 2):
        raise UsageError("head= goes with the sites q, k, v and z, and without neuron=.")
    if given.neuron is not None and len(shape) != 1:
        raise UsageError(f"{site} has heads, not neurons. Use head=.")
    name = "neuron" if given.head is None else "head"
    units = numbers_below(getattr(given, name), shape[0], name, f"{places[0][0]} has {name}s")
    return places, [_columns(units, shape)] * len(places), {name: units}


def _units_by_layer(
    facts: ModelFacts, kind: str, site: Any, given: Mapping[Any, Any]
) -> tuple[list[Place], list[list[int] | None], dict[str, Any]]:
    if not given:
        raise UsageError(f"{kind}'s dict is empty. Name heads by layer, as in {{9: [6, 9]}}.")
    if not isinstance(site, str) or site not in _UNITS:
        raise UsageError(
            f"{kind}'s dict names each layer's heads of q, k, v or z, or its neurons of "
            f"mlp_hidden, and the site is {short(site)}. Leave the site out for heads."
        )
    name, units = _UNITS[site], dict[Place, list[int]]()
    for key, named in given.items():
        for place in site_places(facts, site, arguments.integers(key, "A layer")):
            if place in units:
                raise UsageError(f"{kind} names layer {place[1]} twice. Name each layer once.")
            count, owner = facts.shape(*place)[0], f"{site} has {name}s"
            units[place] = numbers_below(named, count, f"The list for layer {place[1]}", owner)
    columns: list[Any] = [_columns(own, facts.shape(*place)) for place, own in units.items()]
    account = {f"{name}s_by_layer": {str(layer): own for (_, layer), own in units.items()}}
    return list(units), columns, account


def _columns(units: list[int], shape: tuple[int, ...]) -> list[int]:
    size = math.prod(shape[1:])
    return sorted({unit * size + i for unit in units for i in range(size)})
