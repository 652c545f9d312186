"""``Probes``: what ``trace.probe`` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import short
from lensvllm.plan.linear_models import HasLinearScores, LinearScores
from lensvllm.views.captions import base_name
from lensvllm.views.markup import count, for_plotly
from lensvllm.views.summaries.render import Summarized, Summary
from lensvllm.views.theme import resolve_theme

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure


class Probes(Summarized, HasLinearScores):
    """A linear probe for each layer. ``capture(project=probes)`` stores their scores.

    With more than two classes, weights and directions have a ``class`` dimension. With two, they
    point to the second in sorted order, which their coordinate ``class`` names.

    >>> probes = trace.select(position=slice(1, None)).probe("domain")
    >>> probes.accuracy - probes.control
    """

    def __init__(self, fitted: xr.Dataset) -> None:
        self._fitted = fitted

    @property
    def accuracy(self) -> xr.DataArray:
        """(layer): the share of held-out rows that it gets right; for a number, R squared.

        ``attrs["chance"]`` is the commonest class's share.
        """
        return self._fitted["accuracy"].assign_attrs(chance=self._fitted.attrs["chance"])

    @property
    def control(self) -> xr.DataArray:
        """(layer): the same, for shuffled labels. Those of whole prompts are shuffled by prompt."""
        return self._fitted["control"]

    @property
    def held_out(self) -> list[int]:
        """The requests that it was tested on, and not fitted on."""
        return list(self._fitted.attrs["held_out"])

    @property
    def weights(self) -> xr.DataArray:
        """(layer, hidden): a row's score is its product with these, plus the ``bias``."""
        return self._fitted["weights"]

    @property
    def bias(self) -> xr.DataArray:
        """(layer)."""
        return self._fitted["bias"]

    @property
    def direction(self) -> xr.DataArray:
        """(layer, hidden): the weights at length 1, for ``Steer``, ``Clamp`` or ``Ablate``."""
        lengths = np.sqrt((self.weights**2).sum(self.weights.dims[-1:]))
        return xr.DataArray(self.weights / lengths).rename("direction")

    @property
    def mean_difference(self) -> xr.DataArray:
        """(layer, hidden): a class's mean row less the others'; for a number, its upper half's."""
        return self._fitted["mean_difference"]

    def scores(self, trace: Any) -> xr.DataArray:
        """Lazy (token, layer): the scores of another trace's rows, or of the same one's.

        >>> trace.select(position=slice(1, None)).probe("domain").scores(trace)
        """
        if not hasattr(trace, "_snapshot"):
            raise WrongTypeError(f"scores() takes a Trace, not {short(trace)}.")
        snapshot, site, channel = trace._snapshot, self._fitted.attrs["site"], self.weights.dims[-1]
        site += "_mean" * snapshot.layout.pooled
        arguments.require(snapshot, "scores()", site)
        rows = snapshot.dataset[site].rename({snapshot.layout.site(site).layer_dim: "layer"})
        if (
            rows.shape[-1] != self.weights.shape[-1]
            or not rows["layer"].isin(self.bias["layer"]).any()
        ):
            raise UsageError(
                f"These probes need {site} of their own model, in one of the layers "
                f"{short(self.bias['layer'].values.tolist())}. Capture that."
            )
        return xr.DataArray(xr.dot(rows, self.weights, dim=[channel]) + self.bias).rename("score")

    def plot(self, *, theme: str | None = None) -> Figure:
        """Held-out accuracy by layer, beside the control's, as a plotly figure.

        >>> trace.select(position=slice(1, None)).probe("domain").plot()
        """
        from lensvllm.views.figures.layer_charts import layer_lines

        about = self._fitted.attrs
        title, lines = f"Probes for {for_plotly(about['label'], 40)}", {"probe": self.accuracy}
        lines["shuffled labels"] = self.control
        level = {"the mean" if about["is_number"] else "commonest class": about["chance"]}
        subtitle, measure = for_plotly(self._subtitle, 160), f"Held-out {self._measure}"
        figure = layer_lines(resolve_theme(theme), title, subtitle, lines, measure, level)
        return (
            figure if about["is_number"] else figure.update_yaxes(tickformat="~%", range=[0, 1.03])
        )

    def _linear_scores(self) -> LinearScores:
        fitted, about = self._fitted, self._fitted.attrs
        names = (
            [about["label"]]
            if about["is_number"]
            else np.atleast_1d(fitted["class"]).astype(str).tolist()
        )
        shape = fitted.sizes["layer"], len(names), -1
        parts = [one.values.reshape(shape) for one in (self.weights, self.bias)]
        return LinearScores(
            names, np.concatenate(parts, -1), fitted["layer"].values.tolist(), about["site"]
        )

    @property
    def _measure(self) -> str:
        return "R squared" if self._fitted.attrs["is_number"] else "accuracy"

    @property
    def _subtitle(self) -> str:
        about = self._fitted.attrs
        return (
            f"{about['site']} of {base_name(about['model'])} · {count(about['rows'], 'row')} · "
            f"tested on {count(len(self.held_out), 'request')}"
        )

    def _summarize(self) -> Summary:
        best, about = self._fitted.isel(layer=self.accuracy.values.argmax()), self._fitted.attrs
        sentence = (
            f"The best held-out {self._measure} is {float(best['accuracy']):.3f}, first in layer "
            f"{int(best['layer'])}. There, shuffled labels give {float(best['control']):.3f}, and "
            f"chance is {about['chance']:.3f}."
        )
        return Summary(f"Probes for {about['label']}", self._subtitle, sentences=[sentence])
