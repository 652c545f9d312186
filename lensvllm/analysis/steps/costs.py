"""A run's steps joined with its model: the FLOPs and bytes of each, against the device's peaks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lensvllm.analysis.routing.expert_load import counts
from lensvllm.analysis.routing.expert_parallel import rank_load
from lensvllm.analysis.rows.groups import ratio
from lensvllm.cost.architecture import COMPONENTS, Architecture, read_architecture
from lensvllm.cost.config import Config
from lensvllm.cost.counting import CostModel, expected_experts
from lensvllm.cost.peaks import NoPeaksError, given_peak, measured_peaks
from lensvllm.cost.precision import read_precision
from lensvllm.cost.work import Work
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.store.snapshot import Snapshot

PHASES = ("prefill", "mixed", "decode")
_WORK = ("tokens", "sampled", "context", "attended", "window_context", "window_attended")
_SUMMED = ["steps", "tokens", "seconds", "flops", "bytes"]
_CELLS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class EngineSetup:
    """What must be the same in all of a store's captures, for their steps to be added up."""

    device: str
    hardware: str | None
    tensor_parallel: int
    pipeline_parallel: int
    expert_parallel: bool
    placement: str | None
    """``None`` if experts move between ranks, or the trace does not say where they lie."""
    kv_cache_dtype: str

    @classmethod
    def of(cls, run: dict[str, Any]) -> EngineSetup:
        engine, parallel = run["engine"], run["parallel"]
        placement = None if parallel.get("rebalanced") else parallel.get("placement")
        sizes = parallel["tensor"], parallel["pipeline"], parallel["expert"]
        hardware = engine["device"], engine.get("hardware")
        return cls(*hardware, *sizes, placement, engine["kv_cache_dtype"])

    @property
    def devices(self) -> int:
        """How many are at work at any moment of a step. On a CPU, the ranks share the machine."""
        return 1 if self.device == "cpu" else self.tensor_parallel

    @property
    def expert_ranks(self) -> int:
        return self.tensor_parallel if self.expert_parallel else 1


@dataclass(frozen=True)
class StepCosts:
    steps: pd.DataFrame
    components: pd.DataFrame
    model: Architecture
    precision: str
    setup: EngineSetup
    peak_flops: float
    peak_bandwidth: float
    measured: list[str]
    """The peaks that were measured, not given."""
    notes: list[str]

    def rates(self, table: pd.DataFrame) -> pd.DataFrame:
        """With the rates of each line's ``flops`` and ``bytes`` in its ``seconds``."""
        flops, moved = (ratio(table[name], table["seconds"]) for name in ("flops", "bytes"))
        return table.assign(
            flops_per_second=flops,
            bytes_per_second=moved,
            flops_utilization=flops / (self.peak_flops * self.setup.devices),
            bandwidth_efficiency=moved / (self.peak_bandwidth * self.setup.devices),
        )

    def totals(self, by: list[str]) -> pd.DataFrame:
        sums = self.steps.assign(steps=1).groupby(by, observed=True)[_SUMMED].sum()
        return self.rates(sums)


@dataclass(frozen=True)
class StepRouting:
    """What the stored rows show. Arrays have a line for each step."""

    rows: np.ndarray
    """How many of the step's rows have their routing stored."""
    experts: dict[int, np.ndarray]
    """For each recorded layer, how many experts those rows visit."""
    busiest: np.ndarray
    """The (row, expert) pairs of each layer's busiest rank, summed over the recorded layers."""


def step_costs(selection: Snapshot, peak_flops: Any, peak_bandwidth: Any) -> StepCosts:
    given = {
        "peak_flops": given_peak("peak_flops", peak_flops, "989e12 for 989 TFLOP/s"),
        "peak_bandwidth": given_peak("peak_bandwidth", peak_bandwidth, "3.35e12 for 3.35 TB/s"),
    }
    # A step does the work of all its rows, whichever are selected.
    snapshot, notes = Snapshot(selection.stored), list[str]()
    steps, setup = _timed_steps(snapshot, notes), _setup(snapshot)
    costs = _cost_model(snapshot, setup)
    model = costs.model

    # After preemption a request computes its output again, which is prefill too.
    is_decode = (steps["prompt_tokens"] == 0) & (steps["sampled"] == steps["tokens"])
    is_mixed = steps["prompt_tokens"].between(1, steps["tokens"] - 1)
    phase = np.select([is_decode, is_mixed], ["decode", "mixed"], "prefill")
    amounts = {name: steps[name].to_numpy(float) for name in (*_WORK, "requests")}
    work = Work(**amounts, passes=np.ones(len(steps)), is_decode=is_decode.to_numpy())
    table = steps[["eager", "requests", "tokens", "seconds"]].copy()
    table.insert(0, "phase", pd.Categorical(phase, PHASES))

    read, routing_columns = _routing(snapshot, steps, model, setup, notes)
    components = {}
    for name, parts in (("flops", costs.flops(work)), ("bytes", costs.bytes(work, read))):
        table[name] = sum(parts.values()) * costs.ranks
        components[name] = [np.sum(parts.get(part, 0.0)) * costs.ranks for part in COMPONENTS]

    peaks, measured = _peaks(given, setup, costs.precision.dtype, notes)
    notes += [*_left_out(selection), *model.notes, *costs.precision.notes]
    return StepCosts(
        table.assign(**routing_columns),
        pd.DataFrame(components, pd.Index(COMPONENTS, name="component")),
        model,
        str(costs.precision),
        setup,
        peaks["peak_flops"],
        peaks["peak_bandwidth"],
        measured,
        notes,
    )


def _timed_steps(snapshot: Snapshot, notes: list[str]) -> pd.DataFrame:
    steps = snapshot.steps
    timed = steps[(steps["seconds"] > 0) & (steps["tokens"] > 0)]
    if timed.empty:
        raise UsageError(
            "cost() needs the engine's steps, and this trace has none with a time. Generate "
            "inside the capture block; or, for no run at all, use lensvllm.estimate_cost."
        )
    if len(timed) < len(steps):
        notes.append(
            f"{len(steps) - len(timed):,} of {len(steps):,} steps are left out: the capture was "
            "cut short before every worker had reported their time."
        )
    return timed


def _setup(snapshot: Snapshot) -> EngineSetup:
    first, *others = map(EngineSetup.of, snapshot.attributes["runs"])
    for other in others:
        for name, value in vars(first).items():
            if value != vars(other)[name]:
                raise UsageError(
                    f"cost() needs one kind of engine, and this trace was captured with {name}="
                    f"{value!r} and with {vars(other)[name]!r}. Keep each in a store of its own, "
                    "and open them one at a time."
                )
    return first


def _cost_model(snapshot: Snapshot, setup: EngineSetup) -> CostModel:
    about = snapshot.attributes
    config = Config(about["config"], str(about["model"]))
    # vLLM names its kernel, such as gptq_marlin; a quantized checkpoint's config says more.
    online = None if config.get("quantization_config") else about["quantization"]
    model = read_architecture(config)
    try:
        precision = read_precision(config, about["dtype"], setup.kv_cache_dtype, online)
    except UsageError as error:
        raise UnsupportedError(
            f"cost() does not know the size of this run's numbers (dtype={about['dtype']!r}, "
            f"quantization={about['quantization']!r}, kv_cache_dtype={setup.kv_cache_dtype!r}). "
            "trace.steps has its times, and lensvllm.estimate_cost counts the nearest known size."
        ) from error
    return CostModel(model, precision, setup.tensor_parallel)


def _routing(
    snapshot: Snapshot,
    steps: pd.DataFrame,
    model: Architecture,
    setup: EngineSetup,
    notes: list[str],
) -> tuple[dict[int, np.ndarray], dict[str, np.ndarray]]:
    """The experts that each step read in each layer, and the columns that tell of it."""
    if not model.experts:
        return {}, {}
    ranks = setup.expert_ranks if setup.placement else 1
    seen = _step_routing(snapshot, steps.index, ranks, setup.placement or "")
    tokens, read = steps["tokens"].to_numpy(), {}
    for number, layer in model.experts.items():
        unseen = tokens - seen.rows * (number in seen.experts)
        read[number] = expected_experts(layer, unseen, seen.experts.get(number, 0))
    at_random = sum(expected_experts(layer, tokens) for layer in model.experts.values())
    known = seen.rows / tokens * len(seen.experts) / len(model.experts)
    if (known < 1).any():
        notes.append(_unknown_routing(snapshot, seen, tokens, len(model.experts)))
    return read, {
        "experts_read": sum(read.values()) / len(read),
        "experts_at_random": at_random / len(read),
        "routing_known": known,
        "imbalance": _imbalance(seen, tokens, snapshot.layout.top_k, setup, notes),
    }


def _step_routing(snapshot: Snapshot, steps: pd.Index, ranks: int, placement: str) -> StepRouting:
    """Which experts each engine step read, and how evenly it loaded the ranks that hold them.

    ``steps`` ascend. ``ranks`` is the number of devices among which experts are dealt out.
    """
    layout, rows = snapshot.layout, np.zeros(len(steps), np.int64)
    if "expert_ids" not in layout.sites or layout.pooled:
        return StepRouting(rows, {}, np.zeros(len(steps)))
    experts = np.zeros((len(layout.moe_layers), len(steps)), np.int32)
    busiest = np.zeros(len(steps))
    places = steps.get_indexer(snapshot.rows["step"].values)
    order = np.argsort(places, kind="stable")
    # A table of every step, layer and expert would not fit in memory.
    stride = max(_CELLS_AT_ONCE // (len(layout.moe_layers) * layout.experts), 1)
    cuts = np.searchsorted(places[order], np.arange(0, len(steps) + stride, stride))
    for own in np.split(order, cuts)[1:]:
        if not len(own):
            continue
        part = snapshot.take(np.sort(own), snapshot.requests.index.to_numpy())
        visits = counts(part, "step", False)
        at = steps.get_indexer(visits["step"].values)
        rows[at] = visits["tokens"].values
        experts[:, at] = (visits.values > 0).sum(-1).T
        if ranks > 1:
            busiest[at] = rank_load(part, ranks, placement, "step").values.max(-1).sum(-1)
    return StepRouting(rows, dict(zip(layout.moe_layers, experts, strict=True)), busiest)


def _imbalance(
    seen: StepRouting, tokens: np.ndarray, top_k: int, setup: EngineSetup, notes: list[str]
) -> np.ndarray:
    if setup.expert_ranks == 1:
        # Without expert parallelism, every rank computes an equal slice of every expert.
        return np.ones(len(tokens))
    if not setup.placement:
        notes.append("The imbalance is unknown: the trace does not say which rank held an expert.")
        return np.full(len(tokens), np.nan)
    mean = tokens * top_k * len(seen.experts) / setup.expert_ranks
    return np.where(seen.rows == tokens, ratio(seen.busiest, mean), np.nan)


def _unknown_routing(snapshot: Snapshot, seen: StepRouting, tokens: np.ndarray, layers: int) -> str:
    layout, gaps = snapshot.layout, []
    if not seen.experts:
        gaps.append("every row (capture with sites='router', and without pool=)")
    elif len(seen.experts) < layers:
        gaps.append(f"{layers - len(seen.experts)} of {layers} MoE layers (use moe_layers='all')")
    if seen.experts and (missing := tokens.sum() - seen.rows.sum()):
        why = (
            "a selection was saved, or the engine threw them away or computed them twice"
            if layout.tokens == "all"
            else f"tokens={layout.tokens!r} left them out; use tokens='all'"
        )
        gaps.append(f"{missing:,} of {tokens.sum():,} rows ({why})")
    return (
        f"Routing is unknown for {' and for '.join(gaps)}. The experts read there are estimated, "
        "as if chosen at random; steps.routing_known has each step's recorded share."
    )


def _peaks(
    given: dict[str, float | None], setup: EngineSetup, dtype: str, notes: list[str]
) -> tuple[dict[str, float], list[str]]:
    missing = [name for name, peak in given.items() if peak is None]
    found = np.nan, np.nan
    if missing:
        try:
            found = measured_peaks(setup.device, setup.hardware, dtype)
        except NoPeaksError as error:
            asked = " and ".join(f"{name}=" for name in missing)
            notes.append(f"No peak was measured: {error}. Give {asked}.")
            missing = []
    return {name: given[name] or peak for name, peak in zip(given, found, strict=True)}, missing


def _left_out(selection: Snapshot) -> list[str]:
    about, notes = selection.attributes, []
    if (
        selection.request_numbers is not None
        or selection.layout != selection.stored.manifest.layout
    ):
        notes.append(
            "This is the whole run's cost: a step serves all its requests and layers at once, so "
            "select() does not narrow it."
        )
    if any(run["engine"].get("speculation") for run in about["runs"]):
        notes.append("Checking draft tokens is counted, rejected ones too; drafting them is not.")
    if selection.all_requests["lora"].any():
        notes.append("The FLOPs and bytes of LoRA adapters are not counted, though their time is.")
    if about.get("interventions"):
        notes.append("The FLOPs and bytes of interventions are not counted, though their time is.")
    return notes
