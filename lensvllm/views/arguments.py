"""The checks of arguments that views share. Each error says what to do instead."""

from __future__ import annotations

from typing import TypeVar

import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.activations.vectors import vectors
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import integer
from lensvllm.plan.sites import LAYER_DIMS
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.captions import row_count

MOST_CHANNELS = 64
Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)


def require_rows(snapshot: Snapshot) -> None:
    if not row_count(snapshot):
        raise UsageError(
            "There is nothing to show: this trace has no rows. "
            + (
                "Call llm.generate inside the capture block, with a tokens= that keeps some."
                if snapshot.request_numbers is None
                else "The selection matched none; loosen select()."
            )
        )


def require_recorded(snapshot: Snapshot, site: str | tuple[str, ...], view: str) -> None:
    """Raise unless the site, or each of several, was recorded, for at least one row."""
    require_rows(snapshot)
    arguments.require(snapshot, view, *(site if isinstance(site, tuple) else [site]))


def require_few_channels(n: int, all_of_them: str) -> None:
    if integer(n, "n", 1) > MOST_CHANNELS:
        raise UsageError(
            f"n={n} is more than the {MOST_CHANNELS} channels that this figure shows. "
            f"{all_of_them} has them all."
        )


def vector_layers(snapshot: Snapshot, site: str, view: str, layered: bool = True) -> list[int]:
    """The layers of a site that has one vector in each. Raises for any other site."""
    require_rows(snapshot)
    vectors(snapshot, view, site)
    if (dim := snapshot.layout.site(site).layer_dim) is not None:
        return list(arguments.recorded_layers(snapshot, dim))
    if layered:
        raise UsageError(
            f"{view} runs over layers, and {site} has none. Give site='resid_post', or use "
            "trace.activations or trace.explore()."
        )
    return []


def on_layer_axis(found: Labelled) -> Labelled:
    """A measure whose layers are called ``layer``, even those of a site's own axis."""
    return found.rename({dim: "layer" for dim in LAYER_DIMS[1:] if dim in found.coords})
