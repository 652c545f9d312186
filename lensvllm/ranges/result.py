"""``Ranges``: what ``activation_ranges`` yields and ``open_ranges`` returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from lensvllm.errors import UnsupportedError, UsageError, warn
from lensvllm.ranges import measures
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.range_files import write_ranges
from lensvllm.store.range_table import RangeTable
from lensvllm.views.markup import count
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.ranges.plots import RangePlots


class Ranges(Summarized):
    """Statistics of each input channel of a model's linear layers, by the checkpoint's names.

    A name may be shortened to any ending that is unique. A layer's experts share one name, whose
    arrays have the dimension ``expert``, and each also has its own.

    >>> ranges.absmax("model.layers.3.mlp.experts.down_proj")
    >>> ranges.absmax("model.layers.3.mlp.experts.5.down_proj")
    """

    def __init__(self, table: Callable[[], RangeTable]) -> None:
        self._table = table

    @property
    def plot(self) -> RangePlots:
        """Plotly figures.

        >>> ranges.plot.outlier_channels("q_proj")
        """
        from lensvllm.ranges.plots import RangePlots

        return RangePlots(self._table)

    @property
    def names(self) -> list[str]:
        """The projections that have ranges, by layer.

        >>> ranges.names[0]
        'model.layers.0.self_attn.q_proj'
        """
        return list(self._table().inputs)

    @property
    def missing(self) -> dict[str, str]:
        """The projections whose input could not be seen, each with the reason.

        >>> ranges.missing
        {}
        """
        return dict(self._table().attributes["missing"])

    @property
    def attrs(self) -> dict[str, Any]:
        """The model and engine, ``tokens``, ``interventions``, ``rows`` and ``aborted_rows``.

        >>> ranges.attrs["rows"]
        """
        return copy.deepcopy(self._table().attributes)

    def __getitem__(self, name: str) -> xr.Dataset:
        """All statistics of one projection. Where ``observed`` is false, they are NaN."""
        return measures.dataset(self._table(), name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self._table().inputs)

    def __contains__(self, name: Any) -> bool:
        table = self._table()
        try:
            return len(measures.matching(table, name)) == 1
        except UsageError:
            return False

    def absmax(self, name: str) -> xr.DataArray:
        """Each channel's largest magnitude.

        >>> ranges.absmax("model.layers.0.mlp.down_proj").idxmax()
        """
        return self[name]["absmax"]

    def min(self, name: str) -> xr.DataArray:
        """Each channel's least value.

        >>> ranges.min("lm_head")
        """
        return self[name]["min"]

    def max(self, name: str) -> xr.DataArray:
        """Each channel's greatest value.

        >>> ranges.max("lm_head") - ranges.min("lm_head")
        """
        return self[name]["max"]

    def mean(self, name: str) -> xr.DataArray:
        """Each channel's mean over the rows.

        >>> ranges.mean("lm_head")
        """
        return self[name]["mean"]

    def variance(self, name: str) -> xr.DataArray:
        """Each channel's mean squared distance from its mean (``ddof=0``).

        >>> ranges.variance("lm_head") ** 0.5
        """
        return self[name]["variance"]

    def count(self, name: str) -> xr.DataArray:
        """How many rows the projection, or each of its experts, saw.

        >>> ranges.count("model.layers.3.mlp.experts.down_proj")
        """
        return self[name]["count"]

    @property
    def table(self) -> pd.DataFrame:
        """One line a projection: its ``absmax``, in which channel, and the ``ratio`` to the median.

        Experts are taken together, and ``unobserved`` counts those that saw no row.

        >>> ranges.table.nlargest(5, "ratio")
        """
        return measures.summary(self._table())

    def act_scales(self) -> dict[str, Any]:
        """SmoothQuant's dictionary: for each projection, ``absmax`` as a float32 torch vector.

        Each expert has entries of its own. One that saw no row has none, and a warning says so.

        >>> torch.save(ranges.act_scales(), "act_scales.pt")
        """
        try:
            import torch
        except ImportError as error:
            raise UnsupportedError(
                "act_scales holds torch tensors, and torch is not installed. Install it, or use "
                "ranges.absmax(name), which has the same numbers."
            ) from error
        table, scales = self._table(), {}
        unseen: list[str] = []
        for whole, stacked in table.inputs.items():
            for name, one in (
                measures.each_expert(stacked) if stacked.expert_name else [(whole, stacked)]
            ):
                if one.count:
                    scales[name] = torch.from_numpy(measures.absmax(one))
                else:
                    unseen.append(name)
        if unseen:
            warn(
                f"act_scales leaves out {count(len(unseen), 'projection')} that saw no row, such "
                f"as {unseen[0]}. Calibrate on more text, or on more varied text."
            )
        return scales

    def save(self, store: StoreLike, *, mode: str = "w-") -> Ranges:
        """Write a zarr store for ``open_ranges``, and return the copy.

        ``mode="w"`` replaces ranges, and nothing else.

        >>> ranges.save("ranges.zarr")
        """
        table = self._table()
        write_ranges(table, Location.parse(store), mode)
        return Ranges(lambda: table)

    def _summarize(self) -> Summary:
        table = self._table()
        attributes, inputs, lines = table.attributes, table.inputs, []
        by_layer = {one.layer: one.count for one in inputs.values() if one.expert_name}
        if counts := [int(seen) for layer in by_layer.values() for seen in layer]:
            lines.append(f"  {counts.count(0):,} of {len(counts):,} experts saw no row")
        if attributes["aborted_rows"]:
            lines.append(f"  {attributes['aborted_rows']:,} rows are of aborted requests")
        if attributes["missing"]:
            lines.append(f"  ranges.missing names {len(attributes['missing']):,} without ranges")
        if inputs:
            lines.append(
                f"Try ranges.absmax({next(iter(inputs))!r}), ranges.table or "
                "ranges.plot.outlier_channels()."
            )
        size = f"{count(len(inputs), 'projection')}, {count(attributes['rows'], 'row')}"
        title = f"Activation ranges of {attributes['model']}"
        return Summary(title, f"{size} (tokens={attributes['tokens']!r})", sentences=lines)
