"""``ranges.plot``: the channels that make a projection's input hard to quantize."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import plain
from lensvllm.ranges import measures
from lensvllm.store.range_table import RangeTable
from lensvllm.views.arguments import require_few_channels
from lensvllm.views.captions import base_name
from lensvllm.views.figures import canvas
from lensvllm.views.markup import count, for_plotly
from lensvllm.views.summaries.render import Summarized, Summary
from lensvllm.views.theme import resolve_theme


class RangePlots(Summarized):
    """Plain plotly figures of activation ranges.

    >>> ranges.plot.outlier_channels("q_proj")
    """

    def __init__(self, table: Callable[[], RangeTable]) -> None:
        self._table = table

    def _summarize(self) -> Summary:
        meaning = "The channels that stand highest above the median."
        return Summary(facts={"ranges.plot.outlier_channels()": meaning})

    def outlier_channels(
        self, name: str | None = None, n: int = 24, *, theme: str | None = None
    ) -> canvas.Figure:
        """The ``n`` channels whose absolute maximum stands highest above the median channel's.

        An ending such as ``"q_proj"`` gives a row for each layer, and the whole name of a layer's
        experts a row for each expert. The default is each layer's first projection.

        >>> ranges.plot.outlier_channels("mlp.down_proj", n=12)
        """
        table, colours = self._table(), resolve_theme(theme)
        require_few_channels(n := plain(n), "ranges.absmax(name)")
        if not table.attributes["rows"] or not table.inputs:
            raise UsageError("There is nothing to show. Call llm.generate inside the block.")
        found = measures.peaks_by_row(table, measures.first_kind(table) if name is None else name)
        ratios, row = measures.over_median(found.to_numpy()), str(found.dims[0])
        order = np.argsort(-np.nan_to_num(ratios).max(0), kind="stable")[:n]
        ratios, rows = ratios[:, order], found[row].to_numpy().tolist()
        model = for_plotly(base_name(table.attributes["model"]))
        subtitle = f"{model} · {count(table.attributes['rows'], 'token')} · absolute maxima"
        if row == "expert" and (unseen := int((~found["observed"]).sum())):
            subtitle += f" · blank: {count(unseen, 'expert')} that saw no token"
        title, height = for_plotly(found.attrs["name"], 60), canvas.rows_height(len(rows))
        figure = canvas.new_figure(colours, f"Outlier channels entering {title}", subtitle, height)
        figure.add_heatmap(
            z=canvas.logarithms(ratios.clip(1)),
            x=order.tolist(),
            y=rows,
            customdata=np.stack([found.to_numpy()[:, order], ratios], -1).astype(np.float32),
            hoverongaps=False,
            hovertemplate=f"<b>{row.title()} %{{y}}, channel %{{x}}</b><br>reaches "
            "%{customdata[0]:.4g}, %{customdata[1]:.1f} times the median channel<extra></extra>",
            **canvas.on_log_scale(ratios.clip(1), colours, "Times median", height),
        )
        return figure.update_layout(
            xaxis=canvas.channel_axis(len(order)),
            yaxis=canvas.layer_axis(rows, height, row.title()),
        )
