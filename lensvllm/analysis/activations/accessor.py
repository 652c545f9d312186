"""``trace.activations``: the measures of the residual stream and its kin."""

from __future__ import annotations

from lensvllm.analysis.accessor import Accessor, method
from lensvllm.analysis.activations import principal_components, vectors


class Activations(Accessor):
    """Measures of vector sites. Layers go by their real numbers; -1 is the last recorded.

    >>> trace.select(special=False).activations.layer_similarity()
    """

    norms = method(vectors.norms)
    layer_similarity = method(vectors.layer_similarity)
    outlier_channels = method(vectors.outlier_channels)
    pca = method(principal_components.pca)
    project = method(vectors.project)

    def __repr__(self) -> str:
        names = [name for name in vars(Activations) if not name.startswith("_")]
        return f"<Measures of activations: {', '.join(names)}>"
