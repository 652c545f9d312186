"""What ``attribute`` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.errors import UnsupportedError
from lensvllm.plan.arguments import choice, integer
from lensvllm.views.captions import base_name
from lensvllm.views.markup import count
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure


class Attribution(Summarized):
    """Each part's share of a logit difference, in logits, for each prompt.

    >>> layers = (parts.attn + parts.mlp).sum("layer")
    >>> bool(abs(parts.embed + layers + parts.rest - parts.total).max() < 1e-6)
    True
    """

    def __init__(
        self, whole: xr.Dataset, units: dict[str, xr.DataArray], missing: dict[str, str]
    ) -> None:
        self._whole, self._units, self._missing = whole, units, missing

    @property
    def total(self) -> xr.DataArray:
        """(prompt): the real logit of the ``right`` token less that of the ``wrong`` one."""
        return self._whole["total"]

    @property
    def embed(self) -> xr.DataArray:
        """(prompt): the part of the last token's embedding."""
        return self._whole["embed"]

    @property
    def attn(self) -> xr.DataArray:
        """(prompt, layer): the part of attention or another token mixer; 0 where there is none."""
        return self._whole["attn"]

    @property
    def mlp(self) -> xr.DataArray:
        """(prompt, layer): the part of the MLP or MoE block; 0 where there is none."""
        return self._whole["mlp"]

    @property
    def rest(self) -> xr.DataArray:
        """(prompt): what is left: the bias of the final norm and the head, and rounding."""
        return (self.total - self.embed - (self.attn + self.mlp).sum("layer")).rename("rest")

    @property
    def heads(self) -> xr.DataArray:
        """(prompt, layer, head), in the layers that have attention."""
        return self._of("heads")

    @property
    def neurons(self) -> xr.DataArray:
        """(prompt, layer, neuron), in the layers that have a dense MLP."""
        return self._of("neurons")

    @property
    def experts(self) -> xr.DataArray:
        """(prompt, moe_layer, expert), weights included; 0 for an expert that was not chosen."""
        return self._of("experts")

    @property
    def attn_rest(self) -> xr.DataArray:
        """(prompt, layer): what ``heads`` leaves of ``attn``.

        That is biases and other token mixers, or all of it if heads were not computed.
        """
        return self._less(self.attn, "heads")

    @property
    def mlp_rest(self) -> xr.DataArray:
        """(prompt, layer): what ``neurons`` and ``experts`` leave of ``mlp``.

        That is biases, shared experts, and the units that were not computed.
        """
        return self._less(self.mlp, "neurons", "experts")

    def top(self, n: int = 10) -> pd.DataFrame:
        """The heads, neurons and experts with the largest mean parts, of either sign.

        >>> parts.top(5)
        """
        n, lines = integer(n, "n", 1), []
        for values in self._units.values():
            means = values.mean("prompt").to_series().dropna()
            for (layer, unit), mean in means[means.abs().nlargest(n).index].items():  # type: ignore[misc]
                lines.append((values.dims[2], layer, unit, mean))
        table = pd.DataFrame(lines, columns=["unit", "layer", "number", "logits"])
        order = np.argsort(-table["logits"].abs().to_numpy(), kind="stable")
        return table.iloc[order[:n]].reset_index(drop=True)

    def plot(self, units: str | None = None, *, theme: str | None = None) -> Figure:
        """The mean over prompts, by ``"layers"``, ``"heads"``, ``"neurons"`` or ``"experts"``.

        The default is the first of experts, heads and layers that was computed.

        >>> parts.plot("heads"), parts.plot("layers"), parts.plot("neurons")
        """
        from lensvllm.views.figures import attribution

        if units is None:
            units = next((kind for kind in ("experts", "heads") if kind in self._units), "layers")
        if (units := choice(units, "units", ("layers", "heads", "neurons", "experts"))) == "layers":
            return attribution.by_layer(self._whole, theme)
        draw = attribution.largest if units == "neurons" else attribution.by_unit
        return draw(self._of(units), self._whole, theme)

    def _of(self, kind: str) -> xr.DataArray:
        if kind not in self._units:
            model = self._whole.attrs["model"]
            raise UnsupportedError(
                f"There are no parts for {kind} of {model}: {self._missing[kind]}."
            )
        return self._units[kind]

    def _less(self, whole: xr.DataArray, *kinds: str) -> xr.DataArray:
        left = whole.copy()
        for values in (self._units[kind] for kind in kinds if kind in self._units):
            left.values[:, values[values.dims[1]].values] -= values.sum(values.dims[2:]).values
        return left.rename(f"{whole.name}_rest")

    def _summarize(self) -> Summary:
        parts = {"attention": self.attn.sum("layer"), "MLPs": self.mlp.sum("layer")}
        parts |= {"the embedding": self.embed, "the rest": self.rest}
        shares = ", ".join(f"{name} {float(one.mean()):+.3f}" for name, one in parts.items())
        lacking = {
            k: why
            for k, why in self._missing.items()
            if not why.startswith(("it has no", "units="))
        }
        return Summary(
            "Logit attribution",
            f"{base_name(self._whole.attrs['model'])}, {count(len(self.total), 'prompt')}",
            sentences=[f"The mean logit difference is {float(self.total.mean()):.3f}: {shares}."],
            tables={"largest": self.top(8)} if self._units else {},
            notes=[f"No {kind}: {why}." for kind, why in lacking.items()],
            float_format="+.3f",
        )
