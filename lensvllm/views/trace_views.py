"""The part of ``Trace`` that shows it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lensvllm.store.snapshot import Snapshot

# The views load on first use, so that recording and analysis never import plotly or ipywidgets.
if TYPE_CHECKING:
    from lensvllm.views.explorer.widget import Widgets
    from lensvllm.views.figures.accessor import Plots
    from lensvllm.views.summaries.cost import RunCost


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
        from lensvllm.views.summaries.cost import run_cost

        return run_cost(self._snapshot, peak_flops, peak_bandwidth)

    @property
    def plot(self) -> Plots:
        """Plotly figures.

        >>> trace.plot.expert_utilization()  # doctest: +SKIP
        """
        from lensvllm.views.figures.accessor import Plots

        return Plots(self._snapshot)

    @property
    def widgets(self) -> Widgets:
        """The explorer's panels, each on its own.

        >>> trace.widgets.text(layer=12, expert=7)  # doctest: +SKIP
        """
        from lensvllm.views.explorer.widget import Widgets

        return Widgets(self._snapshot)

    def explore(self, **options: Any) -> Any:
        """Linked panels: click a cell to read its tokens, and a token to follow it through layers.

        ``panels`` names some of ``trace.widgets``. The other options say where to start: ``layer``,
        ``expert`` or ``channel``, ``request``, ``token=(request, position)``, ``filters``,
        ``view``, ``head``, and ``by``, which colours each expert by the label that uses it most.

        >>> trace.explore(layer=12, expert=7, filters={"domain": "code"})  # doctest: +SKIP
        """
        from lensvllm.views.explorer.widget import explore

        return explore(self._snapshot, **options)

    def report(self, path: str | os.PathLike[str], **options: Any) -> Path:
        """Write one self-contained HTML page about this trace, and return its path.

        The options are ``title``, ``theme``, ``by`` (by default the first label with 2 to 7 values)
        and ``interactive=False``, which draws stills and saves the 5 MB of plotly. The page holds
        a sample of the prompts and outputs.

        >>> trace.report("run.html", by="domain", theme="dark")  # doctest: +SKIP
        """
        from lensvllm.views.report import write_report

        return write_report(self._snapshot, path, **options)

    def __repr__(self) -> str:
        from lensvllm.views.summaries import trace

        return trace.text(self._snapshot)

    def _repr_html_(self) -> str:
        from lensvllm.views.summaries import trace

        return trace.html(self._snapshot)
