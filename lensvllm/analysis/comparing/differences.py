"""How far two traces' values lie apart: which sites can be compared, and each one's measure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis.activations.vectors import vector_lengths
from lensvllm.analysis.arguments import recorded_layers
from lensvllm.analysis.comparing.matching import Matching
from lensvllm.analysis.features.rows import FeatureRows
from lensvllm.analysis.rows.blockwise import each_row
from lensvllm.errors import UsageError, WrongTypeError, did_you_mean
from lensvllm.plan.arguments import short
from lensvllm.plan.features import FeatureSet
from lensvllm.plan.layers import format_layers
from lensvllm.plan.sites import GROUPS, LAYER_DIMS, SITES, site_names
from lensvllm.plan.transformer_lens_names import transformer_lens_advice
from lensvllm.store.schema import rows_within
from lensvllm.store.snapshot import Snapshot

RANKED = ("top_token_ids", "lens_token_ids")
OF_THE_NEXT_TOKEN = ("next_logprob", "lens_logprob", "lens_rank")
_LABELLED = (*LAYER_DIMS, "candidate", "logit_token", "direction")
"""Dimensions along which two traces may have recorded different parts."""
_RUN_CELLS = 1 << 20
_SMALLEST = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class SharedSites:
    sites: list[str]
    rows: tuple[xr.Dataset, xr.Dataset]
    """Either trace's lazy rows, narrowed to the layers and labels that both have."""
    left_out: list[str]
    """The sites that only one trace has, or that the two have in no common layer."""
    features: dict[str, FeatureSet]
    """By the name of their values."""

    def layer_dim(self, site: str) -> str | None:
        dims = self.rows[0].variables[site].dims
        return next((dim for dim in LAYER_DIMS if dim in dims), None)

    def layers(self, site: str) -> list[Any]:
        """The columns of a site's errors: its layers, or a lone ``None``."""
        dim = self.layer_dim(site)
        return [None] if dim is None else self.rows[0].indexes[dim].tolist()


def shared_sites(a: Snapshot, b: Snapshot, asked: Any) -> SharedSites:
    first, second = _on_the_axes_of(a, b), _on_the_axes_of(b, a)
    common: dict[Any, Any] = {
        dim: first.indexes[dim].intersection(second.indexes[dim]).tolist()
        for dim in _LABELLED
        if dim in first.indexes and dim in second.indexes
    }
    # Features are compared as vectors, under the name of their values.
    parts = {n for one in a.layout.features for n in one.arrays if n != one.arrays.values}
    both = [
        site
        for site in a.layout.sites
        if site in b.layout.sites
        and site not in parts
        and all(common.get(dim, True) for dim in first[site].dims)
    ]
    holdings = f"a holds {_holding(a)}; b holds {_holding(b)}"
    if not both:
        raise UsageError(
            f"These traces have nothing in common to compare: {holdings}. Capture both with the "
            "same sites= and layers=, or make b with lensvllm.replay(model, a)."
        )
    sites = both if asked is None else _chosen(asked, both, holdings)
    rows = first.sel(common), second.sel(common)
    for site in sites:
        _require_alike(a, b, site, *(one[site] for one in rows))
    every = [
        site for site in dict.fromkeys((*a.layout.sites, *b.layout.sites)) if site not in parts
    ]
    left_out = [site for site in every if site not in both and asked is None]
    return SharedSites(sites, rows, left_out, {f.arrays.values: f for f in a.layout.features})


def error_runs(
    shared: SharedSites, site: str, matching: Matching, rows: range | np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """``site_errors`` for a few megabytes at a time, each with its start among ``rows``."""
    step = rows_within(_RUN_CELLS, max(len(shared.layers(site)), 4))
    for start in range(0, len(rows), step):
        yield start, _run_errors(shared, site, matching.places(rows[start : start + step]))


def site_errors(shared: SharedSites, site: str, matching: Matching, rows: range) -> np.ndarray:
    """(row, layer): the error of these compared rows. A site without layers has one column."""
    errors = np.empty((len(rows), len(shared.layers(site))), np.float32)
    for start, run in error_runs(shared, site, matching, rows):
        errors[start : start + len(run)] = run
    return errors


def _run_errors(shared: SharedSites, site: str, rows: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    whole = shared.rows[0].variables[site]
    names, measure = [site], _measure(site, 2 if shared.layer_dim(site) else 1, whole.ndim)
    if "slot" in whole.dims and site != "expert_ids":
        has_ids = all("expert_ids" in one for one in shared.rows)
        names, measure = ([site, "expert_ids"], _by_expert) if has_ids else (names, _by_size)
    elif site in shared.features:
        names, measure = [site, shared.features[site].arrays.ids], _by_feature
    sides = zip(shared.rows, rows, strict=True)
    inputs = [one[name].variable[at] for one, at in sides for name in names]
    errors = each_row(partial(_quietly, measure), *inputs).reshape(len(rows[0]), -1)
    if site in OF_THE_NEXT_TOKEN:
        sides = zip(shared.rows, rows, strict=True)
        own, other = (one.variables["next_token_id"][at].values for one, at in sides)
        errors[own != other] = np.nan
    return errors


def lacking(ids: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of each token's ``ids`` are not among its ``others``."""
    return (ids[..., :, None] != others[..., None, :]).all(-1)


def _measure(site: str, kept: int, ndim: int) -> Callable[..., np.ndarray]:
    if site == "expert_ids":
        return _share_replaced
    if site in RANKED:
        return _first_rank
    return _absolute if ndim == kept else partial(_relative, kept=kept)


def _quietly(measure: Callable[..., np.ndarray], *blocks: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return measure(*blocks).astype(np.float32)


def _absolute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Equal values are 0 apart, even if they are not finite. NaN is infinitely far from others."""
    gap = np.abs(a - b)
    if not np.isfinite(gap).all():
        gap[np.isnan(gap)] = np.inf
        gap[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
    return gap


def _relative(a: np.ndarray, b: np.ndarray, kept: int = 2) -> np.ndarray:
    a, b = (values.reshape(*values.shape[:kept], -1) for values in (a, b))
    gap, size = vector_lengths(_absolute(a, b)), vector_lengths(a)
    if not np.isfinite(size).all():
        size = vector_lengths(np.where(np.isfinite(a), a, 0))
    # However small a difference is, it must not round to none.
    return np.where(gap > 0, np.maximum(gap / np.maximum(size, 1e-30), _SMALLEST), 0)


def _share_replaced(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return lacking(a, b).mean(-1)


def _first_rank(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    differs = a != b
    return differs.any(-1) / (differs.argmax(-1) + 1)


def _by_expert(a: np.ndarray, ids: np.ndarray, b: np.ndarray, ids_b: np.ndarray) -> np.ndarray:
    """As vectors over all experts, with 0 for those not used."""
    matches = ids[..., :, None] == ids_b[..., None, :]
    same = np.where(matches.any(-1), np.take_along_axis(b, matches.argmax(-1), -1), 0)
    others = np.where(matches.any(-2), 0, b)
    return _relative(np.concatenate([a, np.zeros_like(b)], -1), np.concatenate([same, others], -1))


def _by_feature(a: np.ndarray, ids: np.ndarray, b: np.ndarray, ids_b: np.ndarray) -> np.ndarray:
    """As vectors over all features. Rows have too many slots to set each against each."""
    # A slot with no id holds 0 or NaN, and is set against the same slot of the other row.
    keys = np.concatenate([np.where(i < 0, ~np.arange(i.shape[1]), i) for i in (ids, ids_b)], 1)
    order = keys.argsort(1, kind="stable")
    sides = np.concatenate([a, np.zeros_like(b)], 1), np.concatenate([np.zeros_like(a), b], 1)
    keys, a, b = (np.take_along_axis(one, order, 1) for one in (keys, *sides))
    row, place = np.nonzero(keys[:, 1:] == keys[:, :-1])
    b[row, place], b[row, place + 1] = b[row, place + 1], 0
    return _relative(a, b, kept=1)


def _by_size(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return _relative(np.sort(a, -1), np.sort(b, -1))


def _on_the_axes_of(snapshot: Snapshot, other: Snapshot) -> xr.Dataset:
    """The rows, with a site on its own axis of layers if the other trace has it so."""
    rows = snapshot.rows
    for site in snapshot.layout.each_site():
        if site.layer_dim == "layer" and (dim := site.own_layer_dim) in other.layout.layer_axes:
            rows = rows.assign({site.name: rows[site.name].rename(layer=dim)})
    return rows


def _chosen(asked: Any, both: list[str], holdings: str) -> list[str]:
    names = site_names(asked)
    if not names or not all(isinstance(name, str) for name in names):
        raise WrongTypeError(f"sites={short(asked)} must be a site's name or a list of names.")
    for name in names:
        if set(GROUPS.get(name, (name,))).isdisjoint(both):
            advice = transformer_lens_advice(name) * (name not in SITES) or did_you_mean(name, both)
            raise UsageError(
                f"sites names {short(name)}, which these traces do not share: {holdings}."
                f"{advice} Choose from {', '.join(both)}."
            )
    return [site for site in both if any(site in GROUPS.get(name, (name,)) for name in names)]


def _require_alike(a: Snapshot, b: Snapshot, site: str, own: Any, other: Any) -> None:
    if first := a.layout.features_in(site):
        second = b.layout.features_in(site)
        if second is None or (first.digest, first.encoding) != (second.digest, second.encoding):
            raise UsageError(
                f"Cannot compare {site}: the traces were encoded by different SAEs, whose features "
                "do not correspond. Name other sites=."
            )
        FeatureRows(a, first).warn_of_overflow()
        FeatureRows(b, second).warn_of_overflow()
        return
    sizes = [{dim: one.sizes[dim] for dim in one.dims[1:]} for one in (own, other)]
    if "slot" in own.dims:
        for size, snapshot in zip(sizes, (a, b), strict=True):
            size["expert"] = snapshot.layout.experts
    if sizes[0] != sizes[1]:
        raise UsageError(
            f"Cannot compare {site}: a row of it is {sizes[0]} in a, and {sizes[1]} in b. Models "
            "of different shapes share only their predictions: compare sites='logprobs'."
        )
    if "direction" not in own.dims:
        return
    along, along_b = _directions(a, own), _directions(b, own)
    if along.shape[-1] != along_b.shape[-1] or not np.allclose(along, along_b, atol=1e-6):
        raise UsageError(
            f"Cannot compare {site}: the traces were projected on different directions. Capture "
            "both with the same project=."
        )


def _directions(snapshot: Snapshot, site: xr.DataArray) -> np.ndarray:
    """The directions of the layers and names that ``site`` has."""
    directions = snapshot.directions
    assert directions is not None
    directions = directions[:, snapshot.rows.indexes["direction"].get_indexer(site["direction"])]
    if len(directions) == 1:
        return directions
    every = recorded_layers(snapshot, str(snapshot.layout.site(str(site.name)).plain_layer_dim))
    return directions[np.isin(every, site[site.dims[1]])]


def _holding(snapshot: Snapshot) -> str:
    layout = snapshot.layout
    layers = {"layers": layout.layers, "MoE layers": layout.moe_layers}
    where = " and ".join(f"{name} {format_layers(some)}" for name, some in layers.items() if some)
    return ", ".join(layout.sites) + (f" of {where}" if where else "")
