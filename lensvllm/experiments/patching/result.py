"""What ``patching_sweep`` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure


@dataclass(frozen=True, eq=False, repr=False)
class PatchingResult(Summarized):
    """What ``patching_sweep`` returns. It prints as its summary.

    >>> sweep.recovered.sel(position=3).to_series()
    """

    patched: xr.DataArray
    """(layer, position) or (layer, head): the mean metric of the corrupted prompts, patched.

    The first dimension is ``moe_layer`` for ``router_logits``, and ``site`` for ``embed`` and
    modules. ``token_text`` and ``corrupted_text`` name the positions.
    """
    clean: float
    corrupted: float
    """Like ``clean``: the metric of that prompt as it is, or its mean over the pairs."""
    by_pair: xr.Dataset | None = None
    """``patched``, ``clean`` and ``corrupted`` for each ``pair``."""

    @property
    def recovered(self) -> xr.DataArray:
        """``patched``, scaled so that the corrupted prompt is 0 and the clean one is 1.

        >>> sweep.recovered.max("position")
        """
        share = (self.patched - self.corrupted) / (self.clean - self.corrupted)
        return share.rename("recovered").assign_attrs(self.patched.attrs)

    @property
    def summary(self) -> str:
        """The two baselines, and the positions or heads where a patch brings back most.

        >>> print(sweep.summary)
        """
        shares, about = self.recovered, self.patched.attrs
        dim, pairs = shares.dims[0], about.get("pairs", 1)
        clean = (
            f"prompt, whose likeliest next token is {about['prediction']!r},"
            if pairs == 1
            else "prompts"
        )
        lines = [
            f"The {about['metric']} is {self.clean:.3g} on the clean {clean} and "
            f"{self.corrupted:.3g} on the corrupted {'one' if pairs == 1 else 'ones'}.",
            f"Of that gap, patching {about['site']} recovers at most:",
        ]
        if "head" in shares.dims:
            for labels, share in shares.to_series().nlargest(3).items():
                where = ", ".join(f"{n} {v}" for n, v in zip(shares.dims, labels, strict=True))  # type: ignore[call-overload]
                lines.append(f"  {share:.0%} at {where}")
        else:
            best = shares.values.max(0)
            for place in np.argsort(-best, kind="stable")[:3]:
                column = shares.isel(position=place)
                layer = column[dim].values[column.values.argmax()]
                lines.append(
                    f"  {best[place]:.0%} at position {column.position.item()}, "
                    f"{column.token_text.item()!r} ({dim} {layer})"
                )
        return "\n".join(lines)

    def plot(self, *, theme: str | None = None) -> Figure:
        """Layer by token or head: the share of the gap that each patch recovers, in plotly.

        >>> sweep.plot(theme="dark")
        """
        from lensvllm.views.figures.patching import patching

        return patching(self.recovered, self.patched, self.clean, self.corrupted, theme)

    def _summarize(self) -> Summary:
        return Summary(sentences=self.summary.split("\n"))
