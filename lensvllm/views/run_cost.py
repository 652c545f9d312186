"""What ``trace.cost()`` returns. It imports no plotting library until ``plot`` is called."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from lensvllm.analysis.steps.costs import StepCosts
from lensvllm.store.snapshot import Snapshot
from lensvllm.units import format_amount
from lensvllm.views.captions import model_name
from lensvllm.views.markup import count, percent
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    import plotly.graph_objects as go


class RunCost(Summarized):
    """A run's FLOPs and bytes over its time on the device. What cannot be known is NaN.

    >>> cost = trace.cost()
    >>> cost.flops_utilization, cost.bandwidth_efficiency
    >>> cost.steps[["phase", "seconds", "experts_read"]]
    """

    def __init__(self, snapshot: Snapshot, costs: StepCosts) -> None:
        self._snapshot, self._costs = snapshot, costs
        steps = costs.steps
        sums = steps[["seconds", "flops", "bytes"]]
        parts = {"whole": sums.sum(), "decode": sums[steps["phase"] == "decode"].sum()}
        rates = costs.rates(pd.DataFrame(parts).T)

        self.steps: pd.DataFrame = costs.rates(steps)
        """For each step: ``phase``, ``eager``, ``requests``, ``tokens``, ``seconds``, ``flops``,
        ``bytes``, ``flops_per_second``, ``bytes_per_second``, ``flops_utilization`` and
        ``bandwidth_efficiency``. For an MoE model also ``experts_read`` and ``experts_at_random``,
        which are means over layers, ``routing_known`` and ``imbalance``."""
        self.phases: pd.DataFrame = costs.totals(["phase", "eager"])
        """The sums and rates of prefill, mixed and decode steps, with eager ones apart."""
        self.components: pd.DataFrame = costs.components
        """The run's ``flops`` and ``bytes`` in each part of the model."""
        self.peak_flops: float = costs.peak_flops
        """The peak that was used, like ``peak_bandwidth``."""
        self.peak_bandwidth: float = costs.peak_bandwidth
        self.flops_per_second = float(rates.loc["whole", "flops_per_second"])
        """Of all devices and steps. Work that ranks repeat counts, as do discarded rows."""
        self.flops_utilization = float(rates.loc["whole", "flops_utilization"])
        """That rate as a share of the devices' peak."""
        self.bandwidth_efficiency = float(rates.loc["decode", "bandwidth_efficiency"])
        """The decode steps' bytes a second, as a share of the devices' peak."""
        self.imbalance: float = _mean_imbalance(steps)
        """The busiest rank's (token, expert) pairs over the mean rank's; 1 is even."""
        self.notes: list[str] = [_eager_note(steps), *costs.notes]
        """What was estimated or left out, and which times are eager ones."""
        if (self.phases[["flops_utilization", "bandwidth_efficiency"]] > 1).any(axis=None):
            self.notes.append(
                "A rate is above its peak. The peak is too low (measured on a busy machine, or "
                "for another dtype), or the weights fit in the processor's cache."
            )

    def plot(self, *, theme: str | None = None) -> go.Figure:
        """A timeline of the steps: tokens, FLOPs and bytes against their peaks, and experts read.

        >>> trace.cost().plot()
        """
        from lensvllm.views.figures.cost import timeline

        return timeline(self._snapshot, self._costs, theme)

    def _summarize(self) -> Summary:
        costs, steps, setup = self._costs, self._costs.steps, self._costs.setup
        decode = steps[steps["phase"] == "decode"]
        sizes = {"tensor": setup.tensor_parallel, "pipeline": setup.pipeline_parallel}
        split = [f"{name} parallel {size}" for name, size in sizes.items() if size > 1]
        split += ["expert parallel"] * (setup.expert_ranks > 1)
        peaks = [
            format_amount(getattr(costs, name), unit)
            + ("" if math.isnan(getattr(costs, name)) else f" ({self._origin(name)})")
            for name, unit in (("peak_flops", "FLOP/s"), ("peak_bandwidth", "B/s"))
        ]
        facts = {
            "model": costs.model.summary,
            "engine": "; ".join([setup.hardware or setup.device, costs.precision, *split]),
            "peaks": " and ".join(dict.fromkeys(peaks)) + " for each device" * (setup.devices > 1),
            "run": f"{count(int(steps['tokens'].sum()), 'token')} in {count(len(steps), 'step')}, "
            f"{steps['seconds'].sum():,.3g} s on the device",
            "compute": format_amount(self.flops_per_second, "FLOP/s")
            + _of_peak(self.flops_utilization),
        }
        if len(decode):
            rate = format_amount(decode["bytes"].sum() / decode["seconds"].sum(), "B/s")
            facts["bandwidth"] = f"{rate} in decode{_of_peak(self.bandwidth_efficiency)}"
        if costs.model.experts:
            facts["experts"] = _experts_fact(decode if len(decode) else steps, bool(len(decode)))
        if costs.model.experts and setup.expert_ranks > 1 and math.isfinite(self.imbalance):
            facts["imbalance"] = f"the busiest rank has {self.imbalance:.2f} times the mean load"
        title = f"Cost of a run of {model_name(self._snapshot)}"
        tables = {"phases": _readable(self.phases)}
        return Summary(title, facts=facts, tables=tables, notes=self.notes)

    def _origin(self, peak: str) -> str:
        return "measured" if peak in self._costs.measured else "given"


def _mean_imbalance(steps: pd.DataFrame) -> float:
    if "imbalance" not in steps:
        return 1.0
    known = steps.dropna(subset="imbalance")
    weights = known["tokens"]
    return float(np.average(known["imbalance"], weights=weights)) if len(known) else math.nan


def _eager_note(steps: pd.DataFrame) -> str:
    eager = int(steps["eager"].sum())
    if not eager:
        return "No time is an eager one: every step ran as the engine was built."
    meaning = "eager ones, without compiled code or CUDA graphs, and include recording"
    if eager < len(steps):
        return (
            f"The times of {eager:,} of {len(steps):,} steps are {meaning}. The others ran as the "
            "engine was built."
        )
    return (
        f"All times are {meaning}. To time decode as it is served, build the engine without "
        "enforce_eager, and call compile_taps or capture with tokens='last_prompt'."
    )


def _experts_fact(steps: pd.DataFrame, is_decode: bool) -> str:
    read, at_random = steps["experts_read"].mean(), steps["experts_at_random"].mean()
    step = "a decode step" if is_decode else "a step"
    if not steps["routing_known"].any():
        return f"not recorded; at random, {step} would read {at_random:.1f} in each layer"
    partly = " (partly estimated)" * bool((steps["routing_known"] < 1).any())
    return f"{step} read {read:.1f} in each layer{partly}; at random it would be {at_random:.1f}"


def _share(share: float) -> str:
    return "-" if math.isnan(share) else percent(share)


def _of_peak(share: float) -> str:
    return "" if math.isnan(share) else f", {percent(share)} of the peak"


def _readable(phases: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "steps": phases["steps"].map("{:,}".format),
        "tokens": phases["tokens"].map("{:,}".format),
        "seconds": phases["seconds"].map("{:,.3f}".format),
        "compute": phases["flops_per_second"].apply(format_amount, unit="FLOP/s"),
        "utilization": phases["flops_utilization"].map(_share),
        "bandwidth": phases["bytes_per_second"].apply(format_amount, unit="B/s"),
        "efficiency": phases["bandwidth_efficiency"].map(_share),
    }
    names = [f"{phase}, {'eager' if eager else 'as built'}" for phase, eager in phases.index]
    return pd.DataFrame(columns).set_axis(names)
