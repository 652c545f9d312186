"""``trace.steps`` holds what real engines did, and ``trace.cost()`` agrees with the estimate."""

import time

import numpy as np
import pytest

from lensvllm import capture, describe, estimate_cost
from tests.recording.test_parallel import EP, PP, TP
from tests.recording.test_scheduling import OVERLAPPED, POOLING, SPECULATING, TIGHT, metric
from tests.support.engines import Engine
from tests.support.fleet import MIXTRAL, MIXTRALS
from tests.support.recipes import RECIPES
from tests.support.truth import generate, greedy, token_prompt

PEAKS = {"peak_flops": 1e13, "peak_bandwidth": 1e12}
WORK = ["requests", "tokens", "prompt_tokens", "sampled", "context", "attended"]


@pytest.mark.engine(*MIXTRALS)
def test_a_chunked_prefill_beside_a_decode_by_hand(llm):
    with capture(llm, sites="expert_ids") as trace:
        # Submitted together, so that the engine cannot start on the first alone.
        llm.sleep(level=0)
        llm.enqueue([token_prompt(10), token_prompt(130, 1)], greedy(4), use_tqdm=False)
        llm.wake_up(tags=["scheduling"])
        llm.wait_for_completion(use_tqdm=False)
    steps = trace.steps
    assert steps[WORK].values.tolist() == [
        [2, 64, 64, 1, 10 + 54, 55 + sum(range(1, 55))],
        [2, 64, 63, 1, 11 + 117, 11 + sum(range(55, 118))],
        [2, 14, 13, 2, 12 + 130, 12 + sum(range(118, 131))],
        [2, 2, 0, 2, 13 + 131, 13 + 131],
        [1, 1, 0, 1, 132, 132],
        [1, 1, 0, 1, 133, 133],
    ]
    assert steps.window_attended.equals(steps.attended)
    assert steps.window_context.equals(steps.context)
    assert np.bincount(trace.dataset.step).tolist() == steps.tokens.tolist()
    cost = trace.cost(**PEAKS)
    assert list(cost.steps.phase) == ["prefill", "mixed", "mixed", "decode", "decode", "decode"]
    assert list(cost.steps.experts_read[-2:]) == [2, 2]


@pytest.mark.engine(Engine("gemma3"))
def test_a_window_of_16_by_hand(llm):
    with capture(llm) as trace:
        generate(llm, [token_prompt(20), token_prompt(15, 1)], 3)
    assert trace.steps[["attended", "window_attended", "window_context"]].values.tolist() == [
        [210 + 120, 136 + 4 * 16 + 120, 20 + 15],
        [21 + 16, 16 + 16, 16 + 16],
        [22 + 17, 16 + 16, 16 + 16],
    ]


@pytest.mark.engine(*MIXTRALS, TP, PP, EP)
def test_every_worker_reports_its_time_memory_and_cpu(llm, engine):
    with capture(llm) as trace:
        began = time.perf_counter()
        generate(llm, token_prompt(40), 12)
        elapsed = time.perf_counter() - began
    steps = trace.steps
    assert steps[WORK].values.tolist()[:2] == [[1, 40, 40, 1, 40, 820], [1, 1, 0, 1, 41, 41]]
    seconds, memory, cpu = (steps.filter(like=f"{n}_") for n in ("seconds", "peak_memory", "cpu"))
    assert seconds.shape == memory.shape == cpu.shape == (12, engine.workers)
    assert min(seconds.min(axis=None), cpu.max().min()) > 0
    assert (memory > 1 << 20).all(axis=None)
    assert (memory.diff()[1:] >= 0).all(axis=None)
    joined = seconds.sum(axis=1) if engine.pp > 1 else seconds.max(axis=1)
    np.testing.assert_allclose(steps.seconds, joined)
    assert (steps.started.diff()[1:] > 0).all()
    # One request's stages follow each other, so waiting that was counted would overrun the clock.
    if engine.tp == 1:
        assert steps.seconds.sum() < elapsed


@pytest.mark.engine(TIGHT, TIGHT.but(runner="v2"))
def test_rows_computed_again_after_preemption_are_neither_sampled_nor_decode(llm):
    with capture(llm) as trace:
        generate(llm, [token_prompt(124, seed) for seed in range(4)], 9)
    steps, cost = trace.steps, trace.cost(**PEAKS)
    assert steps.tokens.sum() > 4 * (124 + 8)
    assert steps.sampled.sum() == 4 * 9
    assert cost.steps.query("phase == 'decode'").eval("tokens == requests").all()
    assert f"{steps.tokens.sum() - 4 * 132} of {steps.tokens.sum()} rows" in " ".join(cost.notes)


@pytest.mark.engine(OVERLAPPED)
def test_steps_scheduled_ahead_of_their_tokens_still_sample_once_a_request(llm):
    with capture(llm) as trace:
        generate(llm, [token_prompt(5), token_prompt(9)], 4)
    assert trace.steps.sampled.tolist() == [2] * 4


@pytest.mark.engine(SPECULATING)
def test_every_draft_is_a_sampled_row_of_a_decode_step(llm):
    before = metric(llm, "spec_decode_num_draft_tokens")
    with capture(llm) as trace:
        generate(llm, "the cat saw " * 5, 30, allowed_token_ids=[70, 71, 72])
    drafted, cost = metric(llm, "spec_decode_num_draft_tokens") - before, trace.cost(**PEAKS)
    assert trace.steps.sampled.sum() == len(trace.steps) + drafted > len(trace.steps)
    assert (cost.steps.phase[1:] == "decode").all()
    assert "drafting them is not" in cost.notes[-1]


@pytest.mark.engine(POOLING)
def test_a_pooling_model_samples_nothing_and_pays_for_no_head(llm):
    with capture(llm) as trace:
        llm.embed([token_prompt(7)], use_tqdm=False)
    assert trace.steps[WORK].values.tolist() == [[1, 7, 7, 0, 7, 28]]
    assert not trace.cost(**PEAKS).components.loc["head"].any()


@pytest.mark.engine(
    *map(Engine, [*RECIPES, "nemotron_h", "granite4", "qwen3_5", "llama4"]), TP, PP, EP
)
def test_a_run_costs_what_the_estimate_says(llm, engine):
    is_moe = describe(llm).sites.available["expert_ids"]
    with capture(llm, layers=0, moe_layers="all" if is_moe else None) as trace:
        generate(llm, token_prompt(20), 4)
    cost = trace.cost(**PEAKS)
    estimate = estimate_cost(engine.path, input_len=20, output_len=4, tensor_parallel=engine.tp)
    expected, phases = estimate.per_device.sum() * engine.tp, cost.phases.droplevel("eager")
    assert phases.flops.tolist() == [expected.prefill_flops, expected.decode_flops]
    # One row reads exactly its top k, so here the formula is exact too.
    assert phases.bytes["decode"] == pytest.approx(expected.decode_bytes, rel=1e-12)
    assert cost.components.sum().tolist() == pytest.approx(
        phases[["flops", "bytes"]].sum().tolist()
    )


@pytest.mark.engine(EP)
def test_imbalance_follows_the_experts_that_vllm_gives_each_rank(llm):
    from vllm.model_executor.layers.fused_moe.expert_map_manager import determine_expert_map

    with capture(llm, sites="expert_ids") as trace:
        generate(llm, [token_prompt(7), token_prompt(3, 1)], 5)
    held = np.array([determine_expert_map(2, rank, 12)[1].numpy() >= 0 for rank in range(2)])
    assert held.sum(-1).tolist() == [6, 6]
    ids, step = trace.dataset.expert_ids.values, trace.dataset.step.values
    loads = np.array([held[:, ids[step == n]].sum((1, 3)) for n in trace.steps.index])
    busiest, mean = loads.max(1).sum(-1), loads.mean(1).sum(-1)
    cost = trace.cost(**PEAKS)
    np.testing.assert_allclose(cost.steps.imbalance, busiest / mean)
    assert 1 < cost.imbalance == pytest.approx(busiest.sum() / mean.sum())
    assert f"{cost.imbalance:.2f} times the mean" in repr(cost)


@pytest.mark.engine(MIXTRAL)
def test_steps_that_record_nothing_are_timed_as_the_engine_was_built(llm):
    # Test engines skip vLLM's warm-up, and a first compiled step of one row would fix that size.
    generate(llm)
    with capture(llm, tokens="last_prompt") as trace:
        generate(llm, token_prompt(9), 4)
    cost = trace.cost(**PEAKS)
    assert list(cost.phases.index) == [("prefill", True), ("decode", False)]
    assert "1 of 4 steps are eager" in cost.notes[0]
    assert "11 of 12 rows (tokens='last_prompt' left them out" in cost.notes[1]


@pytest.mark.engine(MIXTRAL)
def test_peaks_are_measured_on_the_machine_that_ran(llm):
    with capture(llm) as trace:
        generate(llm)
    cost = trace.cost()
    assert 1e8 < cost.peak_flops < 1e17
    assert 1e8 < cost.peak_bandwidth < 1e14
    assert cost.flops_utilization == pytest.approx(cost.flops_per_second / cost.peak_flops)
    assert repr(cost).count("(measured)") == 2
    half = trace.cost(peak_flops=1e12)
    assert (half.peak_flops, half.peak_bandwidth) == (1e12, cost.peak_bandwidth)
    assert "1 TFLOP/s (given)" in repr(half)
