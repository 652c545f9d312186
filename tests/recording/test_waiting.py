"""Short requests behind a long one are stored while it runs, and end up in the order submitted."""

import shutil
import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

from lensvllm import Hook, LensWarning, Steer, capture, collect, open_trace
from lensvllm.errors import UsageError
from lensvllm.recording import block, trace_sink, writer_thread
from lensvllm.store.request_writer import RequestWriter
from tests.support.fleet import LLAMA, MIXTRAL, MIXTRAL_035, MIXTRAL_HERE
from tests.support.inspector import on_workers
from tests.support.truth import assert_matches, assert_values, greedy, token_prompt

SHORT = 12
PROMPTS = [token_prompt(40, seed) for seed in range(1 + SHORT)]
# The engine's length leaves room for two new tokens in all but prompts 1 and 3.
CORPUS = [token_prompt(12 if seed in (1, 3) else 510, seed) for seed in range(6)]


def generate_behind_a_long_one(llm, length=150):
    return llm.generate(PROMPTS, [greedy(length), *[greedy(2)] * SHORT], use_tqdm=False)


@contextmanager
def after_each_sync(look):
    """``look(sink)`` runs with the writer idle, so the disk is as a kill would leave it."""
    receive = trace_sink.TraceSink.receive

    def receive_and_look(sink, *entries):
        receive(sink, *entries)
        sink._wait_until_idle(quietly=True)
        look(sink)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block, "SYNC_SECONDS", 0)
        patch.setattr(block, "WAIT_SECONDS", 0)
        patch.setattr(trace_sink.TraceSink, "receive", receive_and_look)
        yield


def copy_once_waiting(count, copy):
    def look(sink):
        if sink._thread.requests.waiting >= count and not copy.exists():
            shutil.copytree(sink.writer.location.path, copy)

    return after_each_sync(look)


def test_finished_work_is_in_the_store_within_ten_seconds():
    assert block.WAIT_SECONDS + 2 * block.SYNC_SECONDS < 10


@pytest.mark.engine(MIXTRAL, MIXTRAL_035, MIXTRAL_HERE)
def test_a_store_cut_off_behind_a_long_request_has_the_others(llm, engine, tmp_path):
    options = {"sites": ["resid_post", "router", "logprobs"], "layers": [0, 3]}
    with (
        copy_once_waiting(SHORT, tmp_path / "cut"),
        capture(llm, tmp_path / "t", **options) as trace,
    ):
        outputs = generate_behind_a_long_one(llm, 60)
    assert_matches(trace, outputs, engine.path)
    assert trace.complete
    assert not (tmp_path / "t" / "waiting").exists()
    cut = open_trace(tmp_path / "cut")
    assert cut.requests.prompt_index.tolist() == list(range(1, 1 + SHORT))
    np.testing.assert_array_equal(cut.dataset.resid_post, trace.dataset.resid_post[99:])
    assert set(cut.dataset.step.values) <= set(cut.steps.index)
    with capture(llm, tmp_path / "cut", mode="a", **options) as longer:
        new = llm.generate(PROMPTS[0], greedy(2), use_tqdm=False)
    assert_matches(longer, [*outputs[1:], *new], engine.path)
    assert longer.requests.prompt_index.tolist() == list(range(1, 2 + SHORT))


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_long_request_does_not_keep_the_others_rows_in_the_spool(llm, engine, tmp_path):
    spool, sizes = tmp_path / "spool", []
    on_workers(llm, "patch", "LENSVLLM_SPOOL_DIR", str(spool))
    on_workers(llm, "patch", "lensvllm.spool.files.SEGMENT_BYTES", 100_000)
    prompts = [token_prompt(5), *(token_prompt(200, seed) for seed in range(SHORT))]

    def measure(sink):
        sizes.append(sum(path.stat().st_size for path in spool.rglob("*.rows")))

    try:
        with after_each_sync(measure), capture(llm, tmp_path / "t") as trace:
            outputs = llm.generate(prompts, [greedy(50), *[greedy(1)] * SHORT], use_tqdm=False)
    finally:
        on_workers(llm, "unpatch")
    assert trace.dataset.step[53] > trace.dataset.step[-1]
    assert 0 < max(sizes) < trace.dataset.resid_post.nbytes / 4
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(LLAMA)
@pytest.mark.parametrize("samples", [1, 2])
def test_a_resumed_collect_does_not_repeat_what_waits(llm, engine, tmp_path, samples):
    hook = Hook(lambda rows: rows.save(norm=rows.values.norm(dim=-1)), layers=1)
    options = {"labels": {"n": list("abcdef")}, "layers": 1, "interventions": hook}
    options |= {"params": greedy(40, n=samples, temperature=1, top_k=1), "progress": False}
    with copy_once_waiting(3 * samples, tmp_path / "cut"):
        whole = collect(llm, CORPUS, tmp_path / "t", **options)
    shutil.copytree(tmp_path / "cut", tmp_path / "labelled")
    for cut in (open_trace(tmp_path / "cut"), open_trace(tmp_path / "labelled").label(m=1)):
        assert cut.requests.prompt_index.tolist()[-3 * samples :: samples] == [2, 4, 5]
        assert cut.requests.n.tolist() == ["abcdef"[i] for i in cut.requests.prompt_index]
    steps = len(cut.steps)
    trace = collect(llm, CORPUS, tmp_path / "cut", **options)
    assert trace.steps.prompt_tokens[steps:].sum() <= 2 * 12 * samples
    assert trace.complete
    pd.testing.assert_frame_equal(trace.requests, whole.requests)
    assert_values(trace.select(request=[0, 1, 2]), engine.path)
    norms = np.linalg.norm(trace.dataset.resid_post, axis=-1)
    np.testing.assert_allclose(open_trace(trace.path).saved["norm"], norms, rtol=1e-5)
    late = collect(llm, CORPUS, tmp_path / "labelled", **options).requests
    assert "".join(late.n[::samples]) == "acefbd"


@pytest.mark.engine(LLAMA)
def test_a_run_cut_between_waiting_samples_is_resumed_whole(llm, tmp_path, monkeypatch):
    options = {"params": greedy(20, n=2, temperature=1, top_k=1), "layers": 1, "progress": False}
    commit, cuts = RequestWriter.commit, []

    def commit_and_copy(writer, *arguments):
        commit(writer, *arguments)
        if writer.waiting % 2:
            cuts.append(shutil.copytree(tmp_path / "t", tmp_path / str(len(cuts))))

    with monkeypatch.context() as patch, after_each_sync(lambda sink: None):
        patch.setattr(writer_thread, "COMMIT_SECONDS", 0)
        patch.setattr(writer_thread, "_BATCH_REQUESTS", 1)
        patch.setattr(RequestWriter, "commit", commit_and_copy)
        whole = collect(llm, CORPUS[:3], tmp_path / "t", **options)
    # Once as prompt 2 begins to wait, and once as it takes its turn.
    assert [len(open_trace(cut)) for cut in cuts] == [3, 6]
    for cut in cuts:
        trace = collect(llm, CORPUS[:3], cut, **options)
        pd.testing.assert_frame_equal(trace.requests, whole.requests)
        np.testing.assert_allclose(trace.dataset.resid_post, whole.dataset.resid_post, atol=1e-4)


@pytest.mark.engine(MIXTRAL, MIXTRAL_HERE)
def test_order_finished_numbers_requests_as_they_end(llm, engine, tmp_path):
    waited = []
    with (
        after_each_sync(lambda sink: waited.append(sink._thread.requests.waiting)),
        capture(llm, order="finished") as trace,
    ):
        outputs = generate_behind_a_long_one(llm, 40)
    indexes = trace.requests.prompt_index.tolist()
    assert (indexes[-1], sorted(indexes), any(waited)) == (0, list(range(1 + SHORT)), False)
    assert_matches(trace, [outputs[index] for index in indexes], engine.path)


@pytest.mark.engine(LLAMA)
def test_order_finished_keeps_labels_and_interventions_with_their_prompts(llm):
    options = {"params": greedy(20), "layers": 1, "progress": False, "order": "finished"}
    steer = Steer(1, np.ones(128), requests=1)
    with pytest.warns(LensWarning, match="order submitted"):
        trace = collect(
            llm, CORPUS[:3], None, labels={"n": [0, 1, 2]}, interventions=steer, **options
        )
    table = trace.requests
    assert table.prompt_index.tolist() == table.n.tolist() == [0, 2, 1]
    assert table.interventions.tolist() == ["", "", "0"]
    with pytest.warns(LensWarning, match="not in the order of their prompts"):
        trace.label(m=[0, 1, 2])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        trace.label(m=pd.Series(list("abcd")).rename_axis("prompt_index"))
    assert trace.requests.m.tolist() == ["a", "c", "b"]
    with pytest.raises(UsageError, match="'submitted' or 'finished'"), capture(llm, order="done"):
        pass
