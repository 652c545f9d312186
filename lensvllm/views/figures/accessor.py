"""``trace.plot``: the table of figures."""

from __future__ import annotations

from lensvllm.analysis.accessor import Accessor, method
from lensvllm.views.figures import (
    activations,
    attention,
    experts,
    image,
    logit_lens,
    measures,
    tokens,
)
from lensvllm.views.summaries.render import Summarized, Summary, list_methods


class Plots(Accessor, Summarized):
    """Plain plotly figures of a trace. Each takes ``theme="light"`` or ``"dark"``.

    >>> trace.plot.expert_utilization(by="domain").update_layout(title="Granite")
    """

    expert_utilization = method(experts.expert_utilization)
    load = method(experts.load)
    coactivation = method(experts.coactivation)
    transitions = method(experts.transitions)
    token_dependence = method(measures.token_dependence)
    routing_map = method(tokens.routing_map)
    token_path = method(tokens.token_path)
    token_norms = method(tokens.token_norms)
    norms = method(activations.norms)
    layer_similarity = method(activations.layer_similarity)
    outlier_channels = method(activations.outlier_channels)
    pca = method(activations.pca)
    projection = method(activations.projection)
    token_projection = method(tokens.token_projection)
    logit_lens = method(logit_lens.logit_lens)
    attention = method(attention.attention)
    head_scores = method(measures.head_scores)
    image = method(image.image)

    def _summarize(self) -> Summary:
        return list_methods("trace.plot", Plots)
