"""``trace.activations``: the measures of the residual stream and its kin."""

from __future__ import annotations

from typing import Any

import xarray as xr

from lensvllm.analysis.activations import vectors
from lensvllm.analysis.activations.principal_components import pca
from lensvllm.analysis.rows.groups import By
from lensvllm.plan.layers import Layers
from lensvllm.store.snapshot import Snapshot


class Activations:
    """Measures of vector sites. Layers go by their real numbers; -1 is the last recorded.

    >>> trace.select(special=False).activations.layer_similarity()  # doctest: +SKIP
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __repr__(self) -> str:
        names = [name for name in vars(Activations) if not name.startswith("_")]
        return f"<Measures of activations: {', '.join(names)}>"

    def norms(
        self, site: str = "resid_post", *, layer: Layers = None, by: By = None
    ) -> xr.DataArray:
        """Lazy (token, layer): each vector's Euclidean length. With ``by``, each group's mean.

        >>> trace.activations.norms(by="position")  # doctest: +SKIP
        """
        return vectors.norms(self._snapshot, site, layer, by)

    def layer_similarity(
        self, site: str = "resid_post", *, center: bool = False, by: By = None
    ) -> xr.DataArray:
        """(layer, other_layer): the mean over tokens of the cosine between two layers' vectors.

        ``center`` first subtracts each layer's mean over all selected rows.

        >>> trace.activations.layer_similarity(center=True)  # doctest: +SKIP
        """
        return vectors.layer_similarity(self._snapshot, site, center, by)

    def outlier_channels(self, site: str = "resid_post", *, above: float = 6.0) -> xr.Dataset:
        """(layer, hidden): each channel's ``rms``, its ``ratio`` to the median one, and ``peak``.

        ``outlier`` marks ratios of at least ``above``. ``peak_request`` and ``peak_position``
        say where the largest magnitude lies.

        >>> trace.activations.outlier_channels().to_dataframe().query("outlier")  # doctest: +SKIP
        """
        return vectors.outlier_channels(self._snapshot, site, above)

    def pca(
        self,
        layer: int | None = None,
        components: int = 2,
        *,
        site: str = "resid_post",
        normalize: bool = False,
    ) -> xr.Dataset:
        """One layer's principal components, from all selected rows.

        The variables are ``projection`` (token, component), ``direction`` (component, hidden),
        ``explained`` (component) and ``center``. ``normalize`` first scales each row to length 1.

        >>> trace.select(position=slice(1, None)).activations.pca(layer=12)  # doctest: +SKIP
        """
        return pca(self._snapshot, layer, components, site, normalize)

    def project(
        self,
        direction: Any,
        layer: Layers = None,
        *,
        site: str = "resid_post",
        cosine: bool = False,
        by: By = None,
    ) -> xr.DataArray:
        """Lazy (token, layer): each vector's signed length along a direction, or the ``cosine``.

        The direction is one vector or one for each layer, and is scaled to length 1. One that
        carries a ``layer`` coordinate gives the default layers. With ``by``, each group's mean.

        >>> means = trace.pool().groupby("domain").mean()                    # doctest: +SKIP
        >>> direction = means.sel(domain="code") - means.sel(domain="prose")  # doctest: +SKIP
        >>> trace.activations.project(direction, by="domain")                # doctest: +SKIP
        """
        return vectors.project(self._snapshot, direction, layer, site, cosine, by)
