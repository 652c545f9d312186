"""``pool=`` and ``project=``: recording a summary of each site in the place of its rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lensvllm.errors import UsageError
from lensvllm.plan.arrays import directions_by_layer
from lensvllm.plan.layout import Layout
from lensvllm.plan.recording import Recording
from lensvllm.plan.sites import Site

MOST_DIRECTIONS = 4096


def check_pool(pool: Any) -> None:
    if pool is not None and (not isinstance(pool, str) or pool != "mean"):
        raise UsageError(
            f"pool={pool!r} must be 'mean' or None. For one row a request, use tokens='last' or "
            "tokens='last_prompt'."
        )


def reduced(recording: Recording, pool: str | None, project: Any) -> Recording:
    if project is not None:
        recording = _projected(recording, project)
    if pool is None:
        return recording
    layout = recording.layout
    if others := [site.name for site in layout.each_site() if site.is_read_out or site.top_k]:
        raise UsageError(
            f"pool='mean' keeps one row a request, and {others[0]} cannot be averaged in the "
            "worker. Leave it out of sites, or record it in another capture."
        )
    means = {site.name: site.pooled() for site in layout.each_site()}
    return _renamed(recording, replace(layout, pooled=True), means)


def _projected(recording: Recording, project: Any) -> Recording:
    layout = recording.layout
    sites = [site for site in layout.each_site() if not (site.is_read_out or site.is_at_router)]
    kinds = {(site.layer_dim, site.vector_dims) for site in sites}
    if len(kinds) != 1:
        raise UsageError(
            "project= needs activation sites of one shape, and sites has "
            f"{', '.join(site.name for site in sites) or 'none'}. Capture each shape on its own."
        )
    layers, vector_dims = [n or 0 for n in layout.layers_of(sites[0])], sites[0].vector_dims
    shape = tuple(layout.sizes[name] for name in vector_dims)
    names, directions = directions_by_layer(project, layers, shape, "project", sites[0].name)
    if len(names) > MOST_DIRECTIONS:
        raise UsageError(f"project has {len(names):,} directions; the limit is {MOST_DIRECTIONS}.")
    projections = {site.name: site.projected() for site in sites}
    layout = replace(layout, coordinates=layout.coordinates | {"direction": names})
    shared = directions[:1] if (directions == directions[0]).all() else directions
    return _renamed(replace(recording, directions=shared), layout, projections)


def _renamed(recording: Recording, layout: Layout, new: dict[str, Site]) -> Recording:
    names = tuple(new[old].name if old in new else old for old in layout.sites)
    custom = (*(site for site in layout.custom if site.name not in new), *new.values())
    return replace(recording, layout=replace(layout, sites=names, custom=custom), attention={})
