import os
import shutil
import signal
import threading
import time
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from lensvllm import LensWarning, capture, collect, open_trace
from lensvllm.errors import StoreExistsError, UsageError
from tests.support.engines import Host, HostError, Unavailable
from tests.support.fleet import LLAMA, MIXTRAL, MIXTRALS
from tests.support.stores import files
from tests.support.truth import assert_matches, assert_values, generate, greedy, token_prompt

TEXTS = [f"Prompt number {n}" + " and more" * (n % 5) for n in range(150)]
QUIET = {"layers": 1, "progress": False}


def cut_after(prompts, count):
    yield from prompts[:count]
    raise KeyboardInterrupt


def assert_same_rows(trace, other):
    columns = ["prompt_index", "sample", "prompt", "output", "rows"]
    pd.testing.assert_frame_equal(trace.requests[columns], other.requests[columns])
    ours, theirs = (t.dataset.resid_post.reset_coords(drop=True) for t in (trace, other))
    xr.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.engine(*MIXTRALS)
def test_texts_token_ids_and_conversations_are_read_and_nothing_is_generated(llm, engine, tmp_path):
    ids = token_prompt(9)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    prompts = ["The cat sat.", ids, np.array([30, 31]), chat, {"messages": chat[:1]}]
    trace = collect(llm, iter(prompts), tmp_path / "t", labels={"n": range(5)})
    assert_values(trace, engine.path)
    table, tokenizer = trace.requests, llm.get_tokenizer()
    assert trace.complete
    assert table.prompt_index.tolist() == table.n.tolist() == list(range(5))
    assert (table.rows == table.prompt_tokens).all()
    assert {*table.finish_reason, *table.output, *table.output_tokens} == {"prompt_only", "", 0}
    assert [rows.next_token_id.values[-1] for rows in trace] == [-1] * 5
    assert trace.token_ids(0).tolist() == tokenizer.encode(prompts[0])
    assert trace.token_ids(1).tolist() == ids["prompt_token_ids"]
    assert table.prompt[3] == tokenizer.apply_chat_template(chat, tokenize=False)
    said = trace.select(role="assistant").dataset.token_text.values
    assert "".join(said) == "Hello"


@pytest.mark.engine(MIXTRAL)
def test_with_params_it_stores_what_generate_gives(llm, engine):
    trace = collect(llm, TEXTS[:3], None, params=greedy(4), progress=False)
    assert_matches(trace, generate(llm, TEXTS[:3], 4), engine.path)


@pytest.mark.engine(LLAMA)
def test_batches_stay_full_while_the_source_is_read_only_as_needed(llm, monkeypatch):
    monkeypatch.setattr("lensvllm.corpus.collect._FEED_SECONDS", 60)
    waiting = []

    def source():
        for number in range(200):
            waiting.append(llm.llm_engine.get_num_unfinished_requests())
            yield token_prompt(3, number)

    # Requests end at different steps, so waiting for a whole batch would leave it half empty.
    params = greedy(12, temperature=2, stop_token_ids=list(range(20, 70)))
    trace = collect(llm, source(), None, params=params, **QUIET)
    assert trace.requests.prompt_index.tolist() == list(range(200))
    assert trace.requests.output_tokens.nunique() > 5
    assert max(waiting) == 63
    assert (trace.steps.requests[:-13] == 32).all()


@pytest.mark.engine(MIXTRAL)
def test_an_interrupted_run_resumes_to_what_an_unbroken_one_gives(llm, tmp_path):
    options = {"params": greedy(3), "labels": {"group": ["a", "b", None] * 50}, **QUIET}
    with pytest.raises(KeyboardInterrupt):
        collect(llm, cut_after(TEXTS, 100), tmp_path / "t", **options)
    part = open_trace(tmp_path / "t")
    assert not part.complete
    assert 0 < len(part) < 100
    assert not llm.llm_engine.has_unfinished_requests()
    trace = collect(llm, iter(TEXTS), tmp_path / "t", **options)
    assert trace.complete
    assert_same_rows(trace, collect(llm, TEXTS, None, **options))
    assert trace.select(group="b").requests.prompt_index.tolist() == list(range(1, 150, 3))
    again = collect(llm, TEXTS, tmp_path / "t", **options)
    assert (len(again), len(again.steps)) == (150, len(trace.steps))


@pytest.mark.engine(LLAMA)
def test_what_finished_behind_an_aborted_request_does_not_break_the_order(llm, tmp_path):
    # The middle prompt leaves room for 500 new tokens, the others for two.
    prompts = [token_prompt(510, 0), token_prompt(12, 1), token_prompt(510, 2)]
    options, step = {"params": greedy(30), **QUIET}, llm.llm_engine.step

    def interrupted():
        outputs = step()
        if llm.llm_engine.get_num_unfinished_requests() == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return outputs

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(llm.llm_engine), "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            collect(llm, prompts, tmp_path / "t", **options)
    assert open_trace(tmp_path / "t").requests.prompt_index.tolist() == [0, 2]
    table = collect(llm, prompts, tmp_path / "t", **options).requests
    assert table.prompt_index.tolist() == [0, 1, 2]
    assert table.output_tokens.tolist() == [2, 30, 2]


@pytest.mark.engine(LLAMA)
def test_a_run_cut_between_a_prompt_s_samples_resumes_with_the_missing_ones(llm, tmp_path):
    from lensvllm.store.writer import Writer

    options = {"params": greedy(4, temperature=1, n=3, seed=7), "labels": {"n": [0, 1, 2]}, **QUIET}
    append = Writer.append

    def failing(writer, values):
        if 4 in values.get("requests/request", ()):
            raise OSError("the disk is gone")
        append(writer, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Writer, "append", failing)
        patch.setattr("lensvllm.recording.writer_thread._BATCH_REQUESTS", 1)
        with pytest.raises(Exception, match="the disk is gone"):
            collect(llm, TEXTS[:3], tmp_path / "t", **options)
    assert open_trace(tmp_path / "t").requests["sample"].tolist() == [0, 1, 2, 0]
    trace = collect(llm, TEXTS[:3], tmp_path / "t", **options)
    assert_same_rows(trace, collect(llm, TEXTS[:3], None, **options))
    assert trace.requests.n.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert trace.requests.output.nunique() > 3


@pytest.mark.engine(LLAMA)
def test_other_prompts_or_settings_are_refused_and_the_store_is_unchanged(llm, tmp_path):
    options = {"params": greedy(2), "labels": {"n": range(4)}, **QUIET}
    collect(llm, TEXTS[:4], tmp_path / "t", **options)
    before = files(tmp_path / "t")
    for prompts, changes, said in [
        ([*TEXTS[:3], "another"], {}, "prompt 3 is now 'another'"),
        (TEXTS[3::-1], {}, "prompt 0 is now"),
        (TEXTS[:2], {"labels": {"n": [0, 1]}}, "there are 2 prompts"),
        (TEXTS[:4], {"params": greedy(3)}, "'max_tokens': 2.*'max_tokens': 3"),
        (TEXTS[:4], {"params": None}, "has no params"),
        (TEXTS[:4], {"labels": None}, r"labels \['n'\]"),
        (TEXTS[:4], {"layers": 0}, "layers="),
    ]:
        with pytest.raises(UsageError, match=said):
            collect(llm, prompts, tmp_path / "t", **options | changes)
    with pytest.raises(StoreExistsError):
        collect(llm, TEXTS[:4], tmp_path / "t", mode="w-", **options)
    assert files(tmp_path / "t") == before
    longer = collect(llm, TEXTS[:6], tmp_path / "t", **options | {"labels": {"n": range(6)}})
    assert longer.requests.n.tolist() == list(range(6))
    anew = collect(llm, ["x", "y"], tmp_path / "t", mode="w", labels={"m": "all"}, **QUIET)
    assert anew.requests[["prompt", "m"]].values.tolist() == [["x", "all"], ["y", "all"]]
    with capture(llm, tmp_path / "t", mode="a", **QUIET):
        generate(llm, ["z"], 1)
    with pytest.raises(UsageError, match=r"capture\(\) or save\(\) wrote"):
        collect(llm, ["x", "y", "z"], tmp_path / "t", **QUIET)


@pytest.mark.engine(*MIXTRALS)
def test_a_prompt_that_does_not_fit_is_reported_by_number_and_costs_nothing_else(llm, tmp_path):
    chat = [{"role": "user", "content": "word " * 900}]
    prompts = ["a", token_prompt(512), "b", "word " * 50_000, [], chat, "c"]
    options = {"labels": {"n": range(7)}, **QUIET}
    for _ in ("first", "resumed"):
        with pytest.warns(LensWarning) as caught:
            trace = collect(llm, prompts, tmp_path / "t", **options)
        assert [str(w.message).split()[1] for w in caught] == ["1", "3", "4", "5"]
        assert "at most 511 tokens" in str(caught[0].message)
        assert trace.requests.prompt_index.tolist() == trace.requests.n.tolist() == [0, 2, 6]
        assert trace.complete
    mended = collect(llm, ["a", "d", "b", "e", "f", "g", "c"], tmp_path / "t", **options).requests
    assert "".join(mended.sort_values("prompt_index").prompt) == "adbefgc"
    assert mended.n.tolist() == mended.prompt_index.tolist()


@pytest.mark.engine(LLAMA)
def test_many_skipped_prompts_are_listed_in_one_warning(llm):
    with pytest.warns(LensWarning) as caught:
        collect(llm, [token_prompt(600)] * 8 + ["a"], None, **QUIET)
    assert len(caught) == 6
    assert "8 prompts are left out: 0, 1, 2, 3, 4, 5, 6, 7." in str(caught[-1].message)


@pytest.mark.engine(LLAMA)
def test_a_bad_prompt_stops_the_run_and_keeps_all_before_it(llm, tmp_path):
    for name, bad, said in (("a", None, "Prompt 2 is None"), ("b", [10**7], "refuses prompt 2")):
        with pytest.raises(UsageError, match=said):
            collect(llm, ["a", "b", bad, "c"], tmp_path / name, **QUIET)
        assert open_trace(tmp_path / name).requests.prompt.tolist() == ["a", "b"]
        assert len(collect(llm, ["a", "b", "x", "c"], tmp_path / name, **QUIET)) == 4


@pytest.mark.engine(LLAMA)
def test_bad_arguments_are_refused_before_a_store_is_made(llm, tmp_path):
    for prompts, options, said in [
        ("one text", {}, "Put one prompt in a list"),
        (pd.DataFrame({"question": ["a"]}), {}, "column= chooses"),
        ([], {}, "no prompts"),
        (["a"], {"params": [greedy(1)] * 2}, "params has 2 values, and there are 1"),
        (["a"], {"tokens": "generated"}, "nothing is generated"),
        (["a"], {"labels": ["x"]}, "dict of lists"),
        (["a"], {"labels": {"n": [1, 2]}}, "2 values, and there are 1 prompts"),
        (["a"], {"labels": {"position": [1]}}, "cannot be called"),
        (["a", "b"], {"labels": {"n": [1, "x"]}}, "all text"),
        (["a"], {"mode": "x"}, "mode='x'"),
    ]:
        with pytest.raises(UsageError, match=said):
            collect(llm, prompts, tmp_path / "t", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.engine(LLAMA)
def test_a_corpus_too_large_for_the_disk_is_warned_of_before_the_first_step(llm, tmp_path):
    class Huge:
        def __len__(self):
            return shutil.disk_usage(tmp_path).free

        def __iter__(self):
            return iter(TEXTS)

    with warnings.catch_warnings():
        warnings.simplefilter("error", LensWarning)
        with pytest.raises(LensWarning, match="will take about"):
            collect(llm, Huge(), tmp_path / "huge", **QUIET)
        assert not len(open_trace(tmp_path / "huge").steps)
        collect(llm, TEXTS, tmp_path / "small", **QUIET)


def slow_collect(llm, store, pause):
    def source():
        for text in TEXTS:
            time.sleep(pause)
            yield text

    labels = {"n": range(len(TEXTS))}
    return collect(llm, source(), store, params=greedy(2), labels=labels, **QUIET).path


@pytest.mark.starts_engine
def test_a_killed_engine_s_store_has_its_recent_work_and_resumes(tmp_path):
    store = tmp_path / "t"

    def kill_after_a_commit(group):
        start = time.monotonic()
        while time.monotonic() - start < 60:
            if (store / "zarr.json").exists() and len(open_trace(store)):
                break
            time.sleep(0.1)
        os.killpg(group, signal.SIGKILL)

    host = Host(LLAMA.but(compiled=False))
    try:
        host.start()
    except Unavailable as reason:
        pytest.skip(str(reason))
    with host:
        killer = threading.Thread(target=kill_after_a_commit, args=(host.pid,))
        killer.start()
        with pytest.raises(HostError, match="died"):
            host.run(slow_collect, store, 0.3)
        killer.join()
        part = open_trace(store)
        part.verify()
        assert not part.complete
        # The source gives a prompt every 0.3 s, so this is a commit within 10 s.
        assert 0 < len(part) <= 10 / 0.3
        assert part.requests.n.tolist() == list(range(len(part)))
        host.run(slow_collect, store, 0)
        host.run(slow_collect, tmp_path / "unbroken", 0)
    assert_same_rows(open_trace(store), open_trace(tmp_path / "unbroken"))
    assert open_trace(store).requests.n.tolist() == list(range(len(TEXTS)))
