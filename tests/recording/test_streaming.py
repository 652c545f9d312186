"""Rows flow to the store while the engine runs, so that nothing grows with the corpus."""

import time

import pytest

from lensvllm import capture, open_trace
from lensvllm.recording import block, trace_sink, writer_thread
from tests.support.fleet import MIXTRAL, MIXTRAL_HERE
from tests.support.inspector import on_workers
from tests.support.truth import assert_rows, generate, token_prompt

PROMPTS = [token_prompt(60, seed) for seed in range(40)]


@pytest.mark.engine(MIXTRAL, MIXTRAL_HERE)
def test_the_spool_is_trimmed_as_requests_are_stored(llm, tmp_path):
    on_workers(llm, "patch", "LENSVLLM_SPOOL_DIR", str(tmp_path))
    on_workers(llm, "patch", "lensvllm.spool.files.SEGMENT_BYTES", 100_000)
    try:
        with capture(llm) as trace:
            generate(llm, PROMPTS, 2)
            stored = trace.dataset.resid_post.nbytes
            spooled = sum(path.stat().st_size for path in tmp_path.rglob("*.rows"))
    finally:
        on_workers(llm, "unpatch")
    assert 0 < spooled < stored / 10


@pytest.mark.engine(MIXTRAL, MIXTRAL_HERE)
def test_the_engine_waits_for_a_writer_that_is_behind(llm, monkeypatch):
    store, progress = writer_thread.WriterThread._store, []

    def slow_store(self, finished, *rest):
        if finished and not progress:
            # Wait for the pause to take hold; then the spool must not grow while we dawdle.
            for _ in range(2):
                time.sleep(1)
                progress.append(self._assembler._indexes[0]._reader.folder.joinpath("0.log"))
                progress[-1] = len(progress[-1].read_bytes().splitlines())
        store(self, finished, *rest)

    monkeypatch.setattr(writer_thread.WriterThread, "_store", slow_store)
    monkeypatch.setattr(trace_sink, "BACKLOG_BYTES", 1000)
    monkeypatch.setattr(block, "SYNC_SECONDS", 0)
    with capture(llm) as trace:
        outputs = generate(llm, PROMPTS, 2)
    assert progress[0] == progress[1] < len(trace.steps)
    assert_rows(trace, outputs)


@pytest.mark.engine(MIXTRAL)
def test_finished_work_is_committed_while_the_block_sits_idle(llm, tmp_path, monkeypatch):
    assert writer_thread.COMMIT_SECONDS + block.SYNC_SECONDS < 10
    monkeypatch.setattr(writer_thread, "COMMIT_SECONDS", 0.1)
    with capture(llm, tmp_path / "run"):
        generate(llm, PROMPTS[:2], 2)
        deadline = time.monotonic() + 60
        while len(seen := open_trace(tmp_path / "run")) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (len(seen), seen.complete) == (2, False)


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.parametrize("progress", [True, False])
def test_a_long_write_shows_a_progress_bar(llm, monkeypatch, progress):
    import io

    from lensvllm.store.writer import Writer

    append, screen = Writer.append, io.StringIO()
    monkeypatch.setattr(Writer, "append", lambda *args: time.sleep(0.1) or append(*args))
    monkeypatch.setattr("lensvllm.progress._QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", screen)
    with capture(llm, progress=progress):
        generate(llm)
    assert ("Writing the trace" in screen.getvalue()) == progress
