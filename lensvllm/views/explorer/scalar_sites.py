"""Sites that are a few numbers a token, not a wide vector, as columns to colour text by."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from lensvllm.analysis.activations.vectors import vector_lengths
from lensvllm.analysis.arguments import is_activation
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.sites import GROUPS, ROUTER, Site
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.markup import shorten, token_name, visible

MOST_COLUMNS = 128


@dataclass(frozen=True)
class ScalarSites:
    name: str
    title: str
    noun: str
    sites: tuple[str, ...]
    names: Sequence[str] | None
    """Of the columns, unless they go by number."""
    width: int
    read: Callable[[xr.Dataset], np.ndarray]
    """From some rows to (row, layer, column), or to (row, column) for a site without layers."""
    is_mixed: bool = False
    """The columns have different units."""


def _first(rows: xr.Dataset, site: str) -> np.ndarray:
    return rows[site].variable[..., 0].to_numpy()


def _is_next(rows: xr.Dataset, site: str) -> np.ndarray:
    following = rows["next_token_id"].to_numpy().reshape(-1, *[1] * (rows[site].ndim - 2))
    return np.where(following < 0, np.nan, _first(rows, site) == following)


def _whole(rows: xr.Dataset, site: str) -> np.ndarray:
    return rows[site].to_numpy()


def _log_place(rows: xr.Dataset, site: str) -> np.ndarray:
    ranks = _whole(rows, site)
    return np.log10(np.where(ranks < 0, np.nan, ranks + 1.0))


_PREDICTED: dict[str, tuple[str, Callable[[xr.Dataset, str], np.ndarray]]] = {
    "lens_logprob": ("next token's logprob", _whole),
    "lens_rank": ("log10 of its place", _log_place),
    "lens_token_ids": ("top token is next", _is_next),
    "lens_probs": ("top probability", _first),
    "lens_entropy": ("entropy", _whole),
    "next_logprob": ("next token's logprob", _whole),
    "top_token_ids": ("top token is next", _is_next),
    "top_logprobs": ("top logprob", _first),
}


def scalar_sites(snapshot: Snapshot) -> Iterator[ScalarSites]:
    """For every site but the wide vectors and the routing that the experts' coloring shows."""
    layout = snapshot.layout
    for group, title in (("lens", "Logit lens by layer"), ("logprobs", "The model's predictions")):
        if sites := tuple(s for s in _PREDICTED if s in GROUPS[group] and s in layout.sites):
            names, read = [_PREDICTED[site][0] for site in sites], partial(_predicted, sites)
            yield ScalarSites(
                group, title, "measure", sites, names, len(sites), read, is_mixed=True
            )
    shown = (*_PREDICTED, *(ROUTER if "expert_ids" in layout.sites else ()))
    for site in (
        layout.site(name) for name in layout.without_features().sites if name not in shown
    ):
        if len(site.vector_dims) > 1 or not is_activation(site):
            yield _columns_of(snapshot, site)


def _predicted(sites: Sequence[str], rows: xr.Dataset) -> np.ndarray:
    return np.stack([_PREDICTED[site][1](rows, site) for site in sites], -1)


def _columns_of(snapshot: Snapshot, site: Site) -> ScalarSites:
    dim, layout = site.vector_dims[0], snapshot.layout
    width, labels = min(layout.sizes[dim], MOST_COLUMNS), layout.coordinates.get(dim)
    if dim == "logit_token":
        labels = [token_name(text) for text in snapshot.vocabulary.texts(labels or [])]
    elif labels == list(range(layout.sizes[dim])):
        labels = None
    noun = {"logit_token": "token", "kv_head": "head"}.get(dim, dim)
    title = f"Norm of {site.name}" if is_activation(site) else site.name
    title += f" by {noun}" + f" (the first {width})" * (width < layout.sizes[dim])
    names = labels and [shorten(visible(label), 24) for label in labels[:width]]
    return ScalarSites(
        site.name, title, noun, (site.name,), names, width, partial(_each, site, width)
    )


def _each(site: Site, width: int, rows: xr.Dataset) -> np.ndarray:
    values = rows[site.name].variable.isel({site.vector_dims[0]: slice(width)}).to_numpy()
    if is_activation(site):
        return vector_lengths(values)
    if site.name == "router_logits":
        return np.where(RoutingRule.is_masked(values), np.nan, values)
    return values
