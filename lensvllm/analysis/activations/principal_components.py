"""Principal components of one layer's activations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.activations.vectors import unit_vectors, vectors
from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.analysis.rows.blockwise import each_block, each_row
from lensvllm.analysis.rows.groups import ratio
from lensvllm.errors import UsageError, warn
from lensvllm.plan.arguments import integer
from lensvllm.store.snapshot import Snapshot

WIDEST_EXACT = 2048
"""Past this width a covariance matrix for each block is too large, so the solver iterates."""
_SPARE_DIRECTIONS = 64
_MOST_PASSES = 16
_TOLERANCE = 1e-5


def pca(
    snapshot: Snapshot,
    layer: int | None = None,
    components: int = 2,
    *,
    site: str = "resid_post",
    normalize: bool = False,
) -> xr.Dataset:
    """One layer's principal components, from all selected rows.

    The variables are ``projection`` (token, component), ``direction`` (component, hidden),
    ``explained`` (component) and ``center``. ``normalize`` first scales each row to length 1.

    >>> trace.select(position=slice(1, None)).activations.pca(layer=12)
    """
    rows = vectors(snapshot, "pca()", site, layer)
    if rows.ndim > 2:
        if rows.shape[1] > 1:
            raise UsageError(
                "pca() takes one layer, as in pca(layer=-1) for the last one recorded."
            )
        rows = rows[:, 0]
    count, width = rows.shape
    if integer(components, "components", 1) > min(count - 1, width):
        raise UsageError(
            f"components={components} is too many: {count:,} rows of width {width:,} have "
            f"{min(count - 1, width)} at most. Ask for fewer, or select more rows."
        )
    arguments.require_room("pca()", [count, components], "Select fewer rows or components.")

    def over_rows(work: Callable[..., np.ndarray], origin: Any) -> Any:
        return sum(each_block(partial(_centred, work, origin, normalize), rows.variable))

    mean = over_rows(partial(np.sum, axis=0), 0.0) / count
    if not np.isfinite(mean).all():
        raise UsageError(
            f"{site} holds NaN or infinity here. Leave those rows out with "
            "trace.select(where=np.isfinite(trace.activations.norms(layer=...)))."
        )
    if width <= WIDEST_EXACT:
        values, directions = np.linalg.eigh(over_rows(partial(_scatter, None), mean))
        values, directions = values[::-1][:components], directions[:, ::-1][:, :components]
    else:
        values, directions = _iterate(
            lambda basis: over_rows(partial(_scatter, basis), mean), width, components
        )
    # An eigenvector's sign is arbitrary; fixing it makes runs comparable.
    directions = directions * np.sign(directions[np.abs(directions).argmax(0), range(components)])
    work = partial(_centred, partial(_coordinates, directions), mean, normalize)
    found = each_row(work, rows.variable)
    squares = found[:, -1]
    warned = not normalize and check_first_rows(snapshot, rows, "the components", power=2)
    if not warned and count >= 100 and (share := _largest_share(squares)) > 0.5:
        warn(
            f"A twentieth of the rows holds {share:.0%} of the variance, so the components "
            "describe those rows. Leave them out with trace.select(), or try normalize=True."
        )
    explained = ratio(np.maximum(values, 0), squares.sum())
    variables = {
        "projection": (("token", "component"), found[:, :-1], "Each row's coordinates"),
        "direction": (("component", rows.dims[1]), directions.T, "The components, of length 1"),
        "explained": (("component",), explained, "The component's share of the variance"),
        "center": (rows.dims[1:], mean, "The mean that was subtracted"),
    }
    return xr.Dataset(
        {name: (dims, v, {"description": text}) for name, (dims, v, text) in variables.items()},
        {**rows.coords, "component": np.arange(components)},
        {"description": f"Principal components of {site}", "chance": 1 / width, "tokens": count},
    )


def _iterate(
    scatter_times: Callable[[np.ndarray], np.ndarray], width: int, components: int
) -> tuple[np.ndarray, np.ndarray]:
    """The leading eigenpairs by block Krylov iteration, with one pass over the rows a step."""
    size = min(components + _SPARE_DIRECTIONS, width)
    basis = images = np.empty((width, 0))
    fresh = np.random.default_rng(0).standard_normal((width, size))
    for _ in range(_MOST_PASSES):
        fresh = fresh[:, : width - basis.shape[1]]
        # Twice, because what is left of a direction that the basis already holds is rounding.
        for _ in range(2):
            fresh = np.linalg.qr(fresh - basis @ (basis.T @ fresh))[0]
        basis, fresh = np.hstack([basis, fresh]), scatter_times(fresh)
        images = np.hstack([images, fresh])
        values, mixes = np.linalg.eigh(basis.T @ images)
        values, mixes = values[::-1][:components], mixes[:, ::-1][:, :components]
        directions = basis @ mixes
        errors = np.linalg.norm(images @ mixes - directions * values, axis=0)
        if (errors <= _TOLERANCE * values + 1e-12 * values[0]).all():
            break
    else:
        warn(
            f"pca() stopped after {_MOST_PASSES} passes with a relative error of "
            f"{(errors / values).max():.1g}: no direction stands out from its neighbours."
        )
    return values, directions


def _centred(
    work: Callable[..., np.ndarray], origin: Any, normalize: bool, block: np.ndarray
) -> np.ndarray:
    return work(np.subtract(unit_vectors(block) if normalize else block, origin, dtype=np.float64))


def _scatter(basis: np.ndarray | None, block: np.ndarray) -> np.ndarray:
    return block.T @ (block if basis is None else block @ basis)


def _coordinates(directions: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Each row's coordinates, and last its squared length."""
    return np.column_stack([block @ directions, np.einsum("th,th->t", block, block)])


def _largest_share(squares: np.ndarray) -> float:
    return float(ratio(np.sort(squares)[-(len(squares) // 20) :].sum(), squares.sum()))
