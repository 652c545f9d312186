"""``trace.cost()`` on stores whose steps and routing are given, worked by hand."""

import math
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from lensvllm import LensError, open_trace
from lensvllm.cost import peaks
from lensvllm.cost.hardware import hardware_name
from lensvllm.cost.measure_peaks import benchmark_sizes
from lensvllm.plan.routing import RoutingRule
from lensvllm.recording.step_tables import StepTables
from lensvllm.store.location import Location
from lensvllm.store.writer import Writer
from lensvllm.views.figures.static_svg import to_svg
from tests.support.cache import ROOT
from tests.support.traces import BYTES, header, request

PEAKS = {"peak_flops": 1e7, "peak_bandwidth": 1e6}
CONFIG = {"model_type": "mixtral", "num_hidden_layers": 2, "hidden_size": 8, "vocab_size": 11}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 10}
CONFIG |= {"num_local_experts": 4, "num_experts_per_tok": 2}
# Two requests, each with one prompt row in step 0 and one generated row in step 1.
ROUTING = np.array([[[0, 1], [0, 1]], [[0, 1], [2, 3]], [[2, 3], [0, 2]], [[1, 0], [3, 2]]])
EXPERT_BYTES = 3 * 80 * 4
# Projections, routers and experts, attention to 2 positions, and the head.
DECODE_FLOPS = 2 * 2 * (2 * (192 + 32 + 2 * 240) + 2 * 16 * 2 + 88)
# Projections, routers, norms and head; embeddings; 4 positions read and 2 written in each layer.
OTHER_BYTES = 4 * (2 * (192 + 32) + 40 + 88 + 2 * 8 + 2 * 6 * 8)


def write(store, layers=(0, 1), seconds=(0.5, 0.25), model="test/model", parallel=(), **engine):
    sites = {"expert_ids": ROUTING[:, list(layers)]}
    head = header(sites, moe_layers=layers, rule=RoutingRule(4, 2), model=model)
    head = replace(head, provenance=head.provenance | {"config": CONFIG, "quantization": None})
    run = {
        "engine": {"device": "cuda", "hardware": "Example GPU", "kv_cache_dtype": "auto", **engine},
        "parallel": {"tensor": 1, "pipeline": 1, "expert": False, **dict(parallel)},
    }
    measures = [
        {"step": n, "rank": 0, "seconds": time, "requests": 2, "tokens": 2, "sampled": 2}
        | {"prompt_tokens": 0 if n else 2}
        | dict.fromkeys(("context", "attended", "window_context", "window_attended"), 2 * n + 2)
        for n, time in enumerate(seconds)
        if time
    ]
    entries = [{"step": n, "eager": True} for n in range(len(seconds))]
    with closing(Writer(Location.parse(store), head, "w-", run)) as writer:
        writer.append(sites | StepTables([[0]]).add(entries, measures, 0, True))
        for number in range(2):
            writer.append(request("a", "bc", number).columns(number, range(2), np.arange(2), BYTES))
        writer.seal()
        writer.commit(complete=True)
    return open_trace(store)


def test_rates_by_hand_count_only_the_experts_that_were_read(tmp_path):
    cost = write(tmp_path / "t").cost(**PEAKS)
    assert cost.steps.experts_read.tolist() == [(4 + 3) / 2, (2 + 2) / 2]
    assert cost.steps.experts_at_random.tolist() == [3, 3]
    assert cost.steps.flops.tolist() == [DECODE_FLOPS - 2 * 2 * 2 * 16, DECODE_FLOPS]
    assert cost.steps.bytes[1] == OTHER_BYTES + 4 * EXPERT_BYTES
    assert cost.components.bytes["experts"] == 11 * EXPERT_BYTES
    assert cost.flops_per_second == pytest.approx((2 * DECODE_FLOPS - 128) / 0.75)
    assert cost.flops_utilization == pytest.approx(cost.flops_per_second / 1e7)
    assert cost.bandwidth_efficiency == pytest.approx(cost.steps.bytes[1] / 0.25 / 1e6)
    assert cost.imbalance == 1
    (note,) = cost.notes
    assert note.startswith("All times are eager")


def test_steps_are_the_same_however_few_are_read_at_once(tmp_path, monkeypatch):
    trace = open_trace(ROOT / "notebooks" / "data" / "sample.zarr")
    ids, step = trace.dataset.expert_ids.values, trace.dataset.step.values
    read = [[len(np.unique(a)) for a in ids[step == n].swapaxes(0, 1)] for n in trace.steps.index]
    monkeypatch.setattr("lensvllm.analysis.steps.costs._CELLS_AT_ONCE", 24 * 32 * 4)
    np.testing.assert_allclose(trace.cost(**PEAKS).steps.experts_read, np.mean(read, 1))


def test_a_selection_keeps_the_whole_cost_and_a_saved_one_says_what_it_lacks(tmp_path):
    trace = write(tmp_path / "t")
    for selection in (trace.select(moe_layer=1), trace.select(request=0)):
        cost = selection.cost(**PEAKS)
        assert cost.steps.equals(trace.cost(**PEAKS).steps)
        assert "select() does not narrow it" in cost.notes[-1]
    saved = selection.save(tmp_path / "saved", progress=False).cost(**PEAKS)
    assert saved.steps.routing_known.tolist() == [0.5, 0.5]
    # Two are known; the other row takes each of the two left with a chance of a half.
    assert saved.steps.experts_read.tolist() == [3, 3]
    assert "unknown for 2 of 4 rows (a selection was saved" in saved.notes[1]
    assert "partly estimated" in repr(saved)


def test_layers_that_were_not_recorded_are_estimated_and_named(tmp_path):
    cost = write(tmp_path / "t", layers=[1]).cost(**PEAKS)
    assert cost.steps.experts_read.tolist() == [(3 + 3) / 2, (3 + 2) / 2]
    assert "unknown for 1 of 2 MoE layers" in cost.notes[1]


@pytest.mark.parametrize(
    ("where", "imbalance"),
    [
        ({"placement": "linear"}, [(2 + 3) / 4, (4 + 4) / 4]),
        ({"placement": "round_robin"}, [(2 + 3) / 4, (2 + 2) / 4]),
        ({"placement": "linear", "rebalanced": True}, [math.nan] * 2),
    ],
)
def test_imbalance_by_hand_against_the_peaks_of_two_devices(tmp_path, where, imbalance):
    cost = write(tmp_path / "t", parallel={"tensor": 2, "expert": True} | where).cost(**PEAKS)
    np.testing.assert_array_equal(cost.steps.imbalance, imbalance)
    np.testing.assert_array_equal(cost.imbalance, np.mean(imbalance))
    assert ("imbalance is unknown" in repr(cost)) == ("rebalanced" in where)
    # Both devices run the routers.
    flops = DECODE_FLOPS + 2 * 2 * 2 * 32
    assert cost.steps.flops_utilization[1] == pytest.approx(flops / 0.25 / 2e7)


@pytest.mark.parametrize(
    ("engine", "why"),
    [
        ({}, "ran on Example GPU, and this machine has"),
        ({"device": "cpu", "hardware": "Example CPU"}, "ran on Example CPU, and this machine has"),
        ({"device": "cpu", "hardware": None}, "does not say which cpu device"),
    ],
)
def test_this_machines_peaks_never_stand_in_for_anothers(tmp_path, engine, why):
    cost = write(tmp_path / "t", **engine).cost(peak_bandwidth=1e6)
    assert np.isnan([cost.peak_flops, cost.flops_utilization]).all()
    assert min(cost.flops_per_second, cost.bandwidth_efficiency) > 0
    assert why in cost.notes[-1]
    assert cost.notes[-1].endswith("Give peak_flops=.")
    assert "FLOPs a second" in to_svg(cost.plot())


def test_the_probe_takes_at_most_half_of_what_an_engine_has_left_free():
    assert benchmark_sizes(2 << 30) == ([512, 1024, 2048, 4096, 8192], (32768, 4096))
    assert benchmark_sizes(600 << 20) == ([512, 1024, 2048, 4096], (19200, 4096))
    with pytest.raises(MemoryError, match="only 500 MiB"):
        benchmark_sizes(500 << 20)


def test_a_probe_that_fails_leaves_the_peaks_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    peaks.measured_peaks.cache_clear()
    cost = write(tmp_path / "t", device="cpu", hardware=hardware_name("cpu")).cost()
    assert np.isnan([cost.peak_flops, cost.peak_bandwidth]).all()
    assert "the benchmark failed (exit status 1)" in cost.notes[-1]


def test_what_cannot_be_costed_is_refused_or_named(tmp_path):
    trace = write(tmp_path / "a")
    for peak in (989, -1e12, math.nan, math.inf, "1e12"):
        with pytest.raises(LensError, match="with no prefix such as tera"):
            trace.cost(peak_flops=peak)
    with pytest.raises(LensError, match="has none with a time"):
        write(tmp_path / "b", seconds=(None, None)).cost(**PEAKS)
    with pytest.raises(LensError, match=r"size of this run's numbers .*'turboquant_k8v4'"):
        write(tmp_path / "c", kv_cache_dtype="turboquant_k8v4").cost(**PEAKS)
    write(tmp_path / "d", hardware="Another GPU")
    with pytest.raises(LensError, match="hardware='Example GPU' and with 'Another GPU'"):
        open_trace([tmp_path / "a", tmp_path / "d"]).cost(**PEAKS)
    cut = write(tmp_path / "e", seconds=(0.001, None)).cost(**PEAKS)
    assert "1 of 2 steps are left out" in cut.notes[1]
    assert "above its peak" in cut.notes[2]
    assert math.isnan(cut.bandwidth_efficiency)
    assert "bandwidth  " not in repr(cut).partition("\n\n")[0]
    joined = open_trace([tmp_path / "a", tmp_path / "e"]).cost(**PEAKS)
    assert joined.steps.experts_read.tolist() == [3.5, 2, 3.5]


def test_the_timeline_has_a_bar_as_wide_as_each_step_and_keeps_text_as_text(tmp_path):
    cost = write(tmp_path / "t", model="<img src=x>$", hardware="<i>").cost(**PEAKS)
    figure = cost.plot(theme="dark")
    (bar,) = figure.select_traces({"name": "decode", "yaxis": "y3"})
    assert bar.x.tolist() == [0.5, 0.5, 0.75, 0.75]
    assert bar.y.max() == pytest.approx(cost.bandwidth_efficiency)
    assert "all eager" in figure.layout.title.subtitle.text
    for markup in (figure.layout.title.subtitle.text, to_svg(figure), cost._repr_html_()):
        assert "&lt;img" in markup
        assert "<img" not in markup
        assert "<i>" not in markup


def test_a_long_timeline_is_merged_into_few_bars(tmp_path):
    figure = write(tmp_path / "t", seconds=[0.5] * 4000).cost(**PEAKS).plot()
    assert "mean of up to 10" in figure.layout.title.subtitle.text
    assert max(len(trace.x) for trace in figure.data) == 4 * 400
    assert figure.layout.xaxis.range == (0, 2000)


def test_a_stored_run_is_costed_without_torch_or_plotly(tmp_path):
    write(tmp_path / "t")
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'vllm', 'plotly']))\n"
        "import lensvllm; print(lensvllm.open_trace(sys.argv[1]).cost().notes)"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "t"], capture_output=True)
    assert b"no cuda device that torch can use" in done.stdout, done.stderr
