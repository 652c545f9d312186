"""``compare``: where two traces part, and how far. It needs neither torch nor vLLM."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from lensvllm.analysis.comparing.divergence import ChangedToken, Difference, Divergence
from lensvllm.errors import WrongTypeError
from lensvllm.store.snapshot import Snapshot
from lensvllm.trace import Trace
from lensvllm.views.summaries.comparison import sentences
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure


def compare(
    a: Trace,
    b: Trace,
    *,
    pairs: Iterable[tuple[int, int]] | None = None,
    sites: str | Iterable[str] | None = None,
    tolerance: float = 0.0,
) -> Comparison:
    """Line up two traces by request and position, and measure how ``b`` differs from ``a``.

    A pair of requests is compared for as long as its tokens agree, in the rows, sites and layers
    that both traces hold. The stores are read chunk by chunk.

    Args:
        a: The baseline: errors are relative to it.
        b: Another trace, a selection or a join. It may be ``a`` itself, with ``pairs``.
        pairs: (request of ``a``, request of ``b``) for each pair. Default: equal numbers.
        sites: Names or groups. Default: all that both traces hold.
        tolerance: The error up to which values count as the same. The default is bit for bit.

    >>> compare(in_float32, in_bfloat16).first_difference
    >>> compare(alone, batched, pairs=[(0, n) for n in range(20)]).flips
    """
    snapshots = snapshot_of(a, "compare"), snapshot_of(b, "compare")
    return Comparison(Divergence(*snapshots, pairs, sites, tolerance))


def snapshot_of(trace: Any, caller: str) -> Snapshot:
    if not isinstance(trace, Trace):
        raise WrongTypeError(
            f"{caller} needs a Trace, and got a {type(trace).__name__}. Pass what capture() "
            "yields, open_trace(path), or trace.select(request=...) for some of its requests."
        )
    return trace._snapshot


class Comparison(Summarized):
    """What ``compare`` returns. It prints as its ``summary``.

    Columns that end in ``_b`` come from the second trace; the others come from the first.

    >>> print(compare(a, b))
    """

    def __init__(self, found: Divergence) -> None:
        self._found = found

    @property
    def identical(self) -> bool:
        """Whether each pair has the same tokens, and no error is above the tolerance.

        >>> compare(trace, trace).identical
        True
        """
        found = self._found
        return not (len(found.differing) or found.changes or found.has_other_lengths)

    @property
    def error(self) -> xr.DataArray:
        """By token and layer: ``|b - a| / |a|`` of ``resid_post``, or else of the best other site.

        >>> comparison.error.max("token")
        """
        site = self._found.main_site
        return self._found.errors([site])[site]

    @property
    def errors(self) -> xr.Dataset:
        """The error of every compared site, by token and layer.

        It is relative for a vector, and absolute for a single number such as ``next_logprob``. For
        ``expert_ids`` it is the share of the experts that were replaced. For ranked token ids it
        is 1 over the first rank at which they differ: 1 if the likeliest does, 0 if none.

        >>> comparison.errors.next_logprob.mean()
        """
        return self._found.errors(self._found.shared.sites)

    @property
    def first_difference(self) -> Difference | None:
        """In the first pair that differs: the first position, and its first layer and site.

        >>> comparison.first_difference.layer
        """
        return self._found.first_difference

    @property
    def changed_token(self) -> ChangedToken | None:
        """The first token that differs, with the ``gap`` between its top two candidates.

        >>> comparison.changed_token.position, comparison.changed_token.gap
        """
        return next(iter(self._found.changes.values()), None)

    @property
    def flips(self) -> pd.DataFrame:
        """A line for each token and layer where ``b`` used other experts, in whatever order.

        ``dropped`` and ``added`` are the experts that only ``a`` and only ``b`` used. ``margin``
        is as in ``trace.experts.margin()``, and NaN where that cannot be had.

        >>> comparison.flips[["request", "position", "layer", "margin"]]
        """
        return self._flips.copy()

    @property
    def saturation(self) -> xr.DataArray:
        """Router saturation, by MoE layer: the mean share of a token's experts that both used.

        >>> compare(final, early_checkpoint).saturation
        """
        found, layout = self._found, self._found.a.layout
        found.require_routing("saturation")
        layers = {"moe_layer": found.shared.layers("expert_ids")}
        shares = xr.DataArray(1 - found.replaced / found.matching.size, layers, name="saturation")
        return shares.assign_attrs(
            description="The mean share of a token's experts that both traces used",
            chance=layout.top_k / layout.experts,
        )

    @property
    def pairs(self) -> pd.DataFrame:
        """A line a pair: its largest ``error``, flips, first difference and first changed token.

        >>> comparison.pairs.sort_values("error")
        """
        return self._found.pairs.copy()

    @cached_property
    def summary(self) -> str:
        """The findings in plain words.

        >>> print(comparison.summary)
        """
        return "\n".join(sentences(self._found))

    def plot(
        self, pair: int | None = None, *, site: str | None = None, theme: str | None = None
    ) -> Figure:
        """Layer by token: one pair's error, with a dot on each flip.

        ``pair`` is a line of ``pairs``: by default the first whose tokens, or else values, differ.

        >>> comparison.plot(site="router_logits")
        """
        from lensvllm.views.figures.comparison import error_map

        return error_map(self._found, pair, site, theme)

    @cached_property
    def _flips(self) -> pd.DataFrame:
        self._found.require_routing("flips")
        return self._found.flips()

    def _summarize(self) -> Summary:
        has_table = len(self._found.matching.table) > 1 and not self.identical
        return Summary(
            sentences=self.summary.split("\n"),
            tables={"pairs": self.pairs} if has_table else {},
            html_only=["pairs"],
            most_lines=10,
        )
