"""After a fault, finished requests stay, one error says what happened, and the engine serves."""

import errno
import os
import shutil
import signal
import time

import pytest

from lensvllm import LensError, capture, open_trace
from lensvllm.engine.client import ledger_adapter
from lensvllm.errors import DiskFullError, EngineError
from tests.support.fleet import MIXTRAL, MIXTRAL_HERE, MIXTRAL_V2
from tests.support.inspector import on_workers
from tests.support.truth import PROMPTS, assert_matches, assert_values, generate, greedy


def short_long_short(llm):
    """The first and last requests finish within a few steps; the one between takes 40."""
    return llm.generate(PROMPTS, [greedy(2), greedy(40), greedy(3)], use_tqdm=False)


def assert_kept(store, engine, prompts):
    trace = open_trace(store)
    trace.verify()
    assert list(trace.requests.prompt_index) == prompts
    assert not trace.complete
    assert_values(trace, engine.path)


def assert_serves_the_next_cell(llm, engine):
    assert not llm.llm_engine.has_unfinished_requests()
    with capture(llm) as trace:
        outputs = generate(llm, ["The next cell"])
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(MIXTRAL, MIXTRAL_HERE)
def test_an_exception_in_the_block_keeps_finished_requests(llm, engine, tmp_path):
    def cell():
        with capture(llm, tmp_path / "run"):
            llm.enqueue(PROMPTS, [greedy(2), greedy(400), greedy(3)], use_tqdm=False)
            while llm.llm_engine.get_num_unfinished_requests() > 1:
                llm.llm_engine.step()
            raise KeyError("the user's own")

    with pytest.raises(KeyError, match="the user's own"):
        cell()
    assert_kept(tmp_path / "run", engine, [0, 2])
    assert_serves_the_next_cell(llm, engine)


def interrupt_as_jupyter_does():
    """The host leads a process group of its own, with its engine in it."""
    assert os.getpgid(0) == os.getpid()
    os.killpg(os.getpid(), signal.SIGINT)


@pytest.mark.engine(MIXTRAL)
def test_an_interrupt_on_the_way_in_leaves_the_engine_as_it_was(llm, engine, monkeypatch):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patches:
        patches.setattr(
            "lensvllm.recording.trace_sink.Assembler", lambda *_: interrupt_as_jupyter_does()
        )
        with pytest.raises(KeyboardInterrupt), capture(llm):
            pytest.fail("the block was entered")
    signal.signal(signal.SIGINT, previous)
    assert "step" not in vars(llm.llm_engine)
    assert_serves_the_next_cell(llm, engine)


@pytest.mark.engine(MIXTRAL)
@pytest.mark.parametrize("presses", [1, 2])
def test_interrupting_the_last_write_spares_the_engine(llm, engine, tmp_path, monkeypatch, presses):
    from lensvllm.recording.writer_thread import WriterThread

    store, stored = WriterThread._store_batch, []

    def store_under_interrupts(thread, *args, **kwargs):
        store(thread, *args, **kwargs)
        stored.append(1)
        if len(stored) == 1:
            while "step" in vars(llm.llm_engine):
                time.sleep(0.01)
            for _ in range(presses):
                time.sleep(0.3)
                interrupt_as_jupyter_does()
            while presses == 2 and not thread.drops_waiting:
                time.sleep(0.01)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patches:
        patches.setattr("lensvllm.recording.writer_thread._BATCH_REQUESTS", 1)
        patches.setattr(WriterThread, "_store_batch", store_under_interrupts)
        with pytest.raises(KeyboardInterrupt) as interrupt, capture(llm, tmp_path / "run"):
            generate(llm)
    signal.signal(signal.SIGINT, previous)
    trace, notes = open_trace(tmp_path / "run"), getattr(interrupt.value, "__notes__", [])
    if presses == 1:
        assert (len(trace), trace.complete, notes) == (3, True, [])
    else:
        assert (len(trace), trace.complete) == (1, False)
        assert notes == ["2 finished requests were not stored."]
    assert_serves_the_next_cell(llm, engine)


@pytest.mark.engine(MIXTRAL, MIXTRAL_V2, MIXTRAL_HERE)
@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", "ZeroDivisionError: planted in a tap"), ("bypass", "of layer 1 fired 0 times")],
)
def test_a_failing_or_bypassed_tap_is_an_error(llm, engine, tmp_path, how, message):
    on_workers(llm, "fail_from_step", 10, how)
    try:
        with pytest.raises(EngineError, match=message) as error, capture(llm, tmp_path / "run"):
            short_long_short(llm)
    finally:
        on_workers(llm, "unpatch")
    assert "keeps 2 whole requests" in str(error.value)
    assert_kept(tmp_path / "run", engine, [0, 2])
    assert_serves_the_next_cell(llm, engine)


@pytest.mark.engine(MIXTRAL_HERE)
def test_compiled_code_that_stays_on_is_caught_by_the_count_of_taps(llm, engine, monkeypatch):
    generate(llm)
    with capture(llm):
        pass
    with monkeypatch.context() as patches:
        patches.setattr(
            "lensvllm.engine.worker.tap_backends.eager_hooks.EagerHooks._leave_compiled_code",
            lambda *_: None,
        )
        with pytest.raises(EngineError, match="fired 0 times"), capture(llm) as trace:
            generate(llm)
    assert len(trace) == 0
    assert_serves_the_next_cell(llm, engine)


@pytest.mark.engine(MIXTRAL_HERE)
def test_rows_served_from_a_cache_are_an_error_not_a_gap(llm, monkeypatch):
    from lensvllm.engine import protocol

    def mark_but_read_the_cache(request, *mark):
        protocol.mark_request(request, *mark)
        request.cache_salt, request.params.skip_reading_prefix_cache = None, False

    prompt = {"prompt_token_ids": [77] * 200}
    generate(llm, prompt)
    monkeypatch.setattr(ledger_adapter, "mark_request", mark_but_read_the_cache)
    with pytest.raises(EngineError, match="rows were never recorded"), capture(llm) as trace:
        generate(llm, prompt)
    assert len(trace) == 0


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_swallowed_failure_is_raised_again(llm):
    def cell():
        with capture(llm):
            for _ in range(2):
                with pytest.raises(LensError, match="planted"):
                    generate(llm)

    on_workers(llm, "fail_from_step", 0, "raise")
    try:
        with pytest.raises(LensError, match="planted"):
            cell()
    finally:
        on_workers(llm, "unpatch")


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.parametrize("full", ["spool", "store"])
def test_a_disk_about_to_fill_stops_the_capture(llm, engine, tmp_path, monkeypatch, full):
    usage = shutil.disk_usage

    def nearly_full(folder):
        is_full = ("run" in os.path.basename(folder)) == (full == "store")
        return usage(folder)._replace(free=1000) if is_full else usage(folder)

    def cell():
        with monkeypatch.context() as patches, capture(llm, tmp_path / "run") as trace:
            generate(llm, PROMPTS[:2])
            assert len(trace) == 2
            patches.setattr(shutil, "disk_usage", nearly_full)
            generate(llm)

    with pytest.raises(DiskFullError, match=r"kB a token .* layers=, sites= or tokens="):
        cell()
    assert_kept(tmp_path / "run", engine, [0, 1])
    assert_serves_the_next_cell(llm, engine)


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.parametrize("full", ["os.pwrite", "os.replace"])
def test_a_disk_that_fills_without_warning_loses_nothing_stored(
    llm, engine, tmp_path, monkeypatch, full
):
    def no_space(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    def cell():
        with monkeypatch.context() as patches, capture(llm, tmp_path / "run") as trace:
            generate(llm, PROMPTS[:2])
            assert len(trace) == 2
            patches.setattr(full, no_space)
            generate(llm)

    with pytest.raises(DiskFullError, match=r"(?s)a token .* keeps 2 whole requests"):
        cell()
    assert_kept(tmp_path / "run", engine, [0, 1])
    assert_serves_the_next_cell(llm, engine)


@pytest.mark.engine(MIXTRAL.but(compiled=False), fresh=True)
def test_a_killed_worker_leaves_finished_requests_and_no_spool(llm, engine, tmp_path):
    on_workers(llm, "patch", "LENSVLLM_SPOOL_DIR", str(tmp_path / "spool"))
    on_workers(llm, "fail_from_step", 10, "die")
    with (
        pytest.raises(EngineError, match=r"(?s)built again.*keeps 2 whole requests"),
        capture(llm, tmp_path / "run"),
    ):
        short_long_short(llm)
    assert_kept(tmp_path / "run", engine, [0, 2])
    assert list((tmp_path / "spool").iterdir()) == []
    with pytest.raises(EngineError, match="built again"), capture(llm):
        pass
