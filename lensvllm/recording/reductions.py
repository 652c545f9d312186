"""``pool=`` and ``project=``: recording a summary of each site in the place of its rows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lensvllm.errors import UsageError
from lensvllm.plan.arrays import directions_by_layer
from lensvllm.plan.layout import Layout
from lensvllm.plan.recording import Recording
from lensvllm.plan.sites import READ_OUT, Site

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
    if others := [n for n in layout.sites if n in READ_OUT or "slot" in layout.site(n).dims]:
        raise UsageError(
            f"pool='mean' keeps one row a request, and {others[0]} cannot be averaged in the "
            "worker. Leave it out of sites, or record it in another capture."
        )
    means = {
        name: Site(f"{name}_mean", site.dims, f"{site.meaning}; the mean of a request's rows")
        for name in layout.sites
        if (site := layout.site(name))
    }
    return _renamed(recording, replace(layout, pooled=True), means)


def _projected(recording: Recording, project: Any) -> Recording:
    layout = recording.layout
    tapped = (layout.site(name) for name in layout.sites if name not in READ_OUT)
    sites = [site for site in tapped if not {"expert", "slot"} & set(site.dims)]
    kinds = {(site.layer_dim, site.vector_dims) for site in sites}
    if len(kinds) != 1:
        raise UsageError(
            "project= needs activation sites of one shape, and sites has "
            f"{', '.join(site.name for site in sites) or 'none'}. Capture each shape on its own."
        )
    dim, vector_dims = kinds.pop()
    layers = {"layer": layout.layers, "moe_layer": layout.moe_layers}.get(dim or "", (0,))
    shape = tuple(layout.sizes[name] for name in vector_dims)
    names, directions = directions_by_layer(project, layers, shape, "project", sites[0].name)
    if len(names) > MOST_DIRECTIONS:
        raise UsageError(f"project has {len(names):,} directions; the limit is {MOST_DIRECTIONS}.")
    dims = (*([dim] if dim else []), "direction")
    projections = {
        s.name: Site(f"{s.name}_projection", dims, f"{s.meaning}; along each unit direction")
        for s in sites
    }
    layout = replace(layout, coordinates=layout.coordinates | {"direction": names})
    shared = directions[:1] if (directions == directions[0]).all() else directions
    return _renamed(replace(recording, directions=shared), layout, projections)


def _renamed(recording: Recording, layout: Layout, new: dict[str, Site]) -> Recording:
    names = {old: new[old].name if old in new else old for old in layout.sites}
    custom = (*(site for site in layout.custom if site.name not in new), *new.values())
    return replace(
        recording,
        layout=replace(layout, sites=tuple(names.values()), custom=custom),
        sources={name: recording.sources[old] for old, name in names.items()},
        attention={},
    )
