"""``trace.encode``: features from a stored site, into a store of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.features.fit import Fit
from lensvllm.errors import UsageError, warn
from lensvllm.plan.arguments import short
from lensvllm.plan.layout import Layout
from lensvllm.plan.sites import resolve_sites, site_named, site_names
from lensvllm.sae.sae import LoadedSAE, load_features
from lensvllm.sae.weights import SAEPlace, require_width
from lensvllm.store.copy import copy_snapshot
from lensvllm.store.location import Location
from lensvllm.store.snapshot import Snapshot


def encode(
    snapshot: Snapshot, features: Any, target: Location, sites: Any, mode: str, progress: bool
) -> None:
    arguments.require_tokens(snapshot, "encode()")
    saes, layout = load_features(features), snapshot.layout
    if taken := [one.name for one in layout.features if one.name in saes]:
        raise UsageError(f"This trace has features {taken[0]!r} already. Choose another name.")
    kept, fits, parts = _kept(snapshot, sites), [], []
    for name, sae in saes.items():
        place, rows, targets = _stored(snapshot, sae)
        fits.append(fit := Fit(sae.feature_set(name, place)))
        parts.append(partial(_encoded, snapshot, sae, fit, rows, targets))
    layout = kept.with_features([fit.features for fit in fits])
    if clash := set(snapshot.labels) & {*layout.sites, *layout.sizes} - {*kept.sites, *kept.sizes}:
        raise UsageError(f"A label is called {min(clash)!r}. Give the features another name.")
    computed = (values for part in parts for values in part())
    copy_snapshot(snapshot, target, mode, progress, layout, computed)
    for sae, fit in zip(saes.values(), fits, strict=True):
        for note in filter(None, (sae.centring_doubt(), fit.misfit(), fit.overflow())):
            warn(note)


def _kept(snapshot: Snapshot, sites: Any) -> Layout:
    """By default all but the activations, which are what takes room."""
    layout = snapshot.layout
    plain = layout.without_features()
    if sites is None:
        names = [site.name for site in plain.each_site() if not arguments.is_activation(site)]
    else:
        asked = site_names(sites)
        own = [name for name in asked if isinstance(name, str) and name in plain.sites]
        others = [name for name in asked if not (isinstance(name, str) and name in plain.sites)]
        names = [*own, *(resolve_sites(others) if others else ())]
        arguments.require(snapshot, "encode(sites=...)", *names)
    custom = tuple(site for site in plain.custom if site.name in names)
    kept = replace(plain, sites=tuple(name for name in plain.sites if name in names), custom=custom)
    return kept.with_features(layout.features)


def _stored(snapshot: Snapshot, sae: LoadedSAE) -> tuple[SAEPlace, xr.Variable, xr.Variable | None]:
    """An SAE that does not know its place reads the trace's, if that is one site and layer."""
    layout, encoding = snapshot.layout, sae.weights.encoding
    sites = [site.name for site in layout.each_site() if arguments.is_activation(site)]
    place = sae.completed(sites, layout.layers[0] if len(layout.layers) == 1 else None)
    site, layer, rows = _rows(snapshot, str(place.site), place.layer)
    require = partial(require_width, encoding, called=sae.called)
    require(int(np.prod(rows.shape[1:])), site)
    if place.output_site is None:
        return SAEPlace(site, layer), rows, None
    output, _, targets = _rows(snapshot, place.output_site, layer)
    require(int(np.prod(targets.shape[1:])), output, is_output=True)
    return SAEPlace(site, layer, output), rows, targets


def _rows(snapshot: Snapshot, site: str, layer: int | None) -> tuple[str, int | None, xr.Variable]:
    held = snapshot.layout.sites
    if site_named(site).layer_dim is None and site != "embed":
        if len(names := [name for name in held if fnmatchcase(name, site)]) != 1:
            raise UsageError(
                f"encode() needs the output of the one module {short(site)}, and this trace holds "
                f"{arguments.listed(held)}. Capture it, or give lensvllm.SAE another site."
            )
        site = names[0]
    arguments.require(snapshot, "encode()", site)
    if (dim := snapshot.layout.site(site).layer_dim) is None:
        return site, None, snapshot.rows.variables[site]
    if layer is not None and layer < 0:
        raise UsageError(
            f"The SAE's layer={layer} could count from the model's last layer or from this "
            "trace's. Give the layer's own number."
        )
    layer = arguments.layer_number(snapshot, dim, layer, "The SAE's layer")
    return site, layer, snapshot.rows[site].sel({dim: layer}).variable


def _encoded(
    snapshot: Snapshot, sae: LoadedSAE, fit: Fit, rows: xr.Variable, targets: xr.Variable | None
) -> Iterator[dict[str, np.ndarray]]:
    """On the device that holds the SAE."""
    import torch

    encoder, about, step = sae.weights.encoder(), fit.features, snapshot.block_rows
    to_device: Callable[..., Any] = partial(
        torch.tensor, device=sae.weights.tensors["W_enc"].device
    )
    for part in (slice(at, at + step) for at in range(0, len(rows), step)):
        given = (
            None if v is None else to_device(v[part].values).flatten(1) for v in (rows, targets)
        )
        found = encoder.encode(*given, about.slots)
        arrays = (one.cpu().numpy() for one in found)
        values = {
            s.name: a if s.dims else a[:, 0] for s, a in zip(about.sites, arrays, strict=True)
        }
        fit.add(values, snapshot.rows.variables["position"][part].values)
        yield values
