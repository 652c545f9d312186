"""Outside the block the engine is as it was built."""

import gc
import os
import threading
import weakref
from functools import partial

import numpy as np
import pytest

from lensvllm import activation_ranges, capture, collect, describe, intervene
from lensvllm.engine.client.offline_llm.client import Client
from tests.support.fleet import LLAMA, LLAMAS, MIXTRAL, MIXTRAL_HERE, MIXTRALS
from tests.support.inspector import on_workers
from tests.support.truth import PROMPTS, assert_matches, assert_values, generate, greedy, sequences


@pytest.mark.engine(*MIXTRALS, *LLAMAS)
def test_plain_hook_never_fires_but_capture_gets_every_row_and_compiled_code_returns(llm, engine):
    before = generate(llm)
    on_workers(llm, "add_plain_hook")
    try:
        generate(llm)
        assert on_workers(llm, "plain_hook_calls") == [0]
        with capture(llm) as trace:
            outputs = generate(llm)
        assert on_workers(llm, "plain_hook_calls")[0] >= 4
        after = generate(llm)
        assert on_workers(llm, "plain_hook_calls") == [0]
    finally:
        on_workers(llm, "remove_plain_hook")
    assert sequences(after) == sequences(before)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(*MIXTRALS)
@pytest.mark.parametrize("tokens", ["prompt", "last_prompt"])
def test_decoding_stays_compiled_when_only_prompt_rows_are_kept(llm, engine, tokens):
    describe(llm)
    on_workers(llm, "add_plain_hook")
    try:
        with capture(llm, tokens=tokens) as trace:
            generate(llm, PROMPTS[:1], 5)
            generate(llm, PROMPTS[1:2], 3)
        assert on_workers(llm, "plain_hook_calls") == [2]
    finally:
        on_workers(llm, "remove_plain_hook")
    assert list(trace.steps.eager) == [True, False, False, False, False, True, False, False]
    assert np.unique(trace.dataset.step).tolist() == [0, 5]
    assert_values(trace, engine.path)


@pytest.mark.engine(MIXTRAL, MIXTRAL_HERE)
def test_the_same_cell_thirty_times_leaves_nothing_behind(llm, tmp_path, monkeypatch):
    monkeypatch.setenv("LENSVLLM_SPOOL_DIR", str(tmp_path))
    on_workers(llm, "patch", "LENSVLLM_SPOOL_DIR", str(tmp_path))

    def cell():
        with capture(llm) as trace:
            generate(llm, max_tokens=2)
        assert trace.dataset.resid_post.values.any()

    def footprint():
        gc.collect()
        owners = llm, llm.llm_engine, llm.llm_engine.output_processor
        return {
            "workers": on_workers(llm, "footprint"),
            "attributes": [sorted(vars(owner)) for owner in owners],
            "threads": sorted(t.name for t in threading.enumerate() if "lensvllm" in t.name),
            "files": len(os.listdir("/proc/self/fd")),
            "scratch": os.listdir(tmp_path),
        }

    try:
        generate(llm)
        untouched = on_workers(llm, "footprint")
        for _ in range(3):
            cell()
        before, memory = footprint(), on_workers(llm, "resident_bytes")[0]
        objects = len(gc.get_objects())
        for _ in range(27):
            cell()
        assert footprint() == before
    finally:
        on_workers(llm, "unpatch")
    assert before["scratch"] == before["threads"] == []
    assert before["workers"][0] | {"files": 0} == untouched[0] | {"files": 0}
    assert len(gc.get_objects()) - objects < 27 * 50
    assert on_workers(llm, "resident_bytes")[0] < memory * 1.05


@pytest.mark.engine(LLAMA)
def test_a_trace_is_unchanged_by_later_generation(llm):
    with capture(llm) as first:
        generate(llm)
    values = first.dataset.resid_post.values.copy()
    generate(llm, ["Something else entirely"])
    with capture(llm):
        generate(llm, ["And more"])
    assert len(first) == len(PROMPTS)
    np.testing.assert_array_equal(first.dataset.resid_post.values, values)


@pytest.mark.engine(LLAMA)
def test_the_users_sampling_params_are_left_alone(llm):
    params = greedy(2, extra_args={"mine": 1}, skip_clone=True)
    with capture(llm) as trace:
        llm.generate(PROMPTS, params, use_tqdm=False)
    assert params.extra_args == {"mine": 1}
    assert not params.skip_reading_prefix_cache
    assert '"extra_args": {"mine": 1}' in trace.requests.settings[0]


@pytest.mark.engine(MIXTRAL_HERE)
def test_no_result_or_cycle_keeps_the_engine_after_its_block(llm, monkeypatch):
    clients, start = [], Client.start

    def noting(client, *args, **options):
        clients.append(weakref.ref(client))
        return start(client, *args, **options)

    describe(llm)
    monkeypatch.setattr(Client, "start", noting)
    blocks = capture, partial(capture, sites="lens"), intervene, activation_ranges
    gc.disable()
    try:
        results = [collect(llm, ["Hi"], None, progress=False)]
        for block in blocks:
            with block(llm) as result:
                generate(llm)
            results.append(result)
        assert [client() for client in clients] == [None] * len(results)
    finally:
        gc.enable()
