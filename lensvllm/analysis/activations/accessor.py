"""``trace.activations``: the measures of the residual stream and its kin."""

from __future__ import annotations

from lensvllm.analysis.accessor import Measures, method
from lensvllm.analysis.activations import principal_components, vectors


class Activations(Measures):
    """Measures of vector sites. Layers go by their real numbers; -1 is the last recorded.

    >>> trace.select(special=False).activations.layer_similarity()
    """

    norms = method(vectors.norms)
    layer_similarity = method(vectors.layer_similarity)
    outlier_channels = method(vectors.outlier_channels)
    pca = method(principal_components.pca)
    project = method(vectors.project)

    _subject = "activations"
