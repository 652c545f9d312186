"""The part of ``Trace`` that shows it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from lensvllm.store.location import StoreLike
from lensvllm.store.snapshot import Snapshot

# The views load on first use, so that recording and analysis never import plotly or ipywidgets.
if TYPE_CHECKING:
    from lensvllm.views.cost import RunCost
    from lensvllm.views.explorer import Widgets
    from lensvllm.views.plots import Plots


class Views(ABC):
    @property
    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    def cost(
        self, *, peak_flops: float | None = None, peak_bandwidth: float | None = None
    ) -> RunCost:
        """The run's FLOPs and bytes, step by step, against one device's peaks per second.

        >>> trace.cost(peak_flops=989e12, peak_bandwidth=3.35e12).plot()  # doctest: +SKIP
        """
        from lensvllm.views.cost import run_cost

        return run_cost(self._snapshot, peak_flops, peak_bandwidth)

    @property
    def plot(self) -> Plots:
        """Plotly figures.

        >>> trace.plot.expert_utilization()  # doctest: +SKIP
        """
        from lensvllm.views.plots import Plots

        return Plots(self._snapshot)

    @property
    def widgets(self) -> Widgets:
        """The explorer's panels, each on its own.

        >>> help(trace.widgets)  # doctest: +SKIP
        """
        from lensvllm.views.explorer import Widgets

        return Widgets(self._snapshot)

    def explore(self, **options: Any) -> Any:
        """Linked widgets, from an overview of the experts down to one token.

        >>> trace.explore()  # doctest: +SKIP
        """
        from lensvllm.views.explorer import explore

        return explore(self._snapshot, **options)

    def report(self, path: StoreLike, **options: Any) -> Any:
        """Write one self-contained HTML page about this trace.

        >>> trace.report("run.html")  # doctest: +SKIP
        """
        from lensvllm.views.report import write_report

        return write_report(self._snapshot, path, **options)

    def __repr__(self) -> str:
        from lensvllm.views import summary

        return summary.text(self._snapshot)

    def _repr_html_(self) -> str:
        from lensvllm.views import summary

        return summary.html(self._snapshot)
