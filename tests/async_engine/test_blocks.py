"""How an async block starts, fails and ends, and what it leaves of the loop and the engine."""

import asyncio
import gc
import threading
from contextlib import AsyncExitStack

import pytest

from lensvllm import Steer, capture, describe, intervene, open_trace
from lensvllm.errors import EngineError, LensWarning, StoreError, UsageError, WrongTypeError
from lensvllm.recording import trace_sink
from lensvllm.store.request_writer import RequestWriter
from tests.support.async_requests import answer, answers, last, stream
from tests.support.fleet import ASYNC, ASYNC_035, MIXTRAL
from tests.support.inspector import on_workers
from tests.support.treated import PROMPT, REPORTED, assert_logprobs, vector
from tests.support.truth import PROMPTS, assert_matches

STEER = Steer(1, vector(128))


async def footprint(engine):
    for thread in threading.enumerate():
        if thread.name == "lensvllm-block":
            await asyncio.to_thread(thread.join, 30)
    tasks = [task for task in asyncio.all_tasks() if "AsyncAdapter" in repr(task)]
    return {
        "workers": await on_workers(engine, "footprint"),
        "marks": await on_workers(engine, "open_marks"),
        "wrapped": sorted([*vars(engine), *vars(engine.output_processor)]),
        "running": [t.name for t in threading.enumerate() if "lensvllm" in t.name] + tasks,
    }


async def after_a_plain_block(engine):
    async with capture(engine):
        await answer(engine, PROMPT)
    found = await footprint(engine)
    assert found["running"] == []
    return found


class SlowWriter:
    """The writer stores nothing until ``go`` is set."""

    def __init__(self, monkeypatch):
        self.go, self.is_waiting = threading.Event(), threading.Event()
        append = RequestWriter.append

        def waiting(*args):
            self.is_waiting.set()
            assert self.go.wait(30), "the event loop was blocked"
            return append(*args)

        monkeypatch.setattr(RequestWriter, "append", waiting)


@pytest.mark.engine(ASYNC)
async def test_the_engine_serves_others_while_the_store_is_finished(llm, engine, monkeypatch):
    before, writer, stack = (
        await after_a_plain_block(llm),
        SlowWriter(monkeypatch),
        AsyncExitStack(),
    )
    trace = await stack.enter_async_context(capture(llm, interventions=STEER))
    await answer(llm, PROMPT)
    # As a later cell of a notebook would, in a task of its own.
    leaving = asyncio.create_task(stack.aclose())
    while "add_request" in vars(llm):
        await asyncio.sleep(0.01)
    assert_logprobs(engine.path, await answer(llm, PROMPT, **REPORTED), [])
    leaving.cancel()
    await asyncio.sleep(0.1)
    assert not leaving.done()
    writer.go.set()
    await asyncio.wait([leaving])
    assert (leaving.cancelled(), trace.complete, len(trace)) == (True, True, 1)
    assert await footprint(llm) == before


@pytest.mark.engine(ASYNC)
async def test_a_slow_disk_holds_back_the_blocks_new_requests_alone(llm, engine, monkeypatch):
    other = stream(llm, PROMPT, 400)
    await anext(other)
    monkeypatch.setattr(trace_sink, "BACKLOG_BYTES", 0)
    writer = SlowWriter(monkeypatch)
    async with capture(llm) as trace:
        first = asyncio.create_task(answer(llm, PROMPTS[0], 1))
        await asyncio.to_thread(writer.is_waiting.wait)
        await asyncio.sleep(0.1)
        second = asyncio.create_task(answer(llm, PROMPTS[1], 1))
        assert len((await last(other)).outputs[0].token_ids) == 400
        assert not llm.output_processor.has_unfinished_requests()
        assert trace._source.sink.block.ledger.submitted == 1
        writer.go.set()
        outputs = await asyncio.gather(first, second)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(ASYNC, ASYNC_035)
async def test_a_fault_in_a_last_step_raises_in_the_blocks_requests_and_in_no_other(
    llm, engine, tmp_path
):
    before = await after_a_plain_block(llm)
    other = asyncio.create_task(answer(llm, PROMPT, 100, **REPORTED))
    await asyncio.sleep(0)
    stack = AsyncExitStack()
    await stack.enter_async_context(capture(llm, tmp_path / "run.zarr"))
    try:
        output = await answer(llm, PROMPTS[0])
        await on_workers(llm, "fail_from_step", 0, "raise")
        asked = answer(llm, PROMPT, 1), answer(llm, PROMPT, 300)
        errors = await asyncio.gather(*asked, return_exceptions=True)
        errors += await asyncio.gather(answer(llm, PROMPT), return_exceptions=True)
    finally:
        await on_workers(llm, "unpatch")
    errors += await asyncio.gather(stack.aclose(), return_exceptions=True)
    for error in errors:
        assert isinstance(error, EngineError)
        assert "planted in a tap" in str(error)
        assert "keeps 1 whole requests" in str(error)
    assert_logprobs(engine.path, await other, [])
    assert_matches(open_trace(tmp_path / "run.zarr"), [output], engine.path)
    assert await footprint(llm) == before


@pytest.mark.engine(ASYNC)
async def test_a_change_that_fails_never_returns_an_answer(llm):
    async def cell():
        async with intervene(llm, Steer(1, [3e38] * 128), Steer(1, [3e38] * 128)):
            returned.append(await answer(llm, PROMPT, 1))

    returned = []
    with pytest.raises(UsageError, match="gave NaN, an infinity") as raised:
        await cell()
    assert (returned, getattr(raised.value, "__notes__", [])) == ([], [])


@pytest.mark.engine(ASYNC)
async def test_a_failing_store_stops_the_block(llm, monkeypatch):
    def fail(*_):
        raise StoreError("planted in the writer")

    async def cell():
        async with capture(llm):
            for _ in range(100):
                await answer(llm, PROMPT, 1)
            pytest.fail("every request returned")

    before = await after_a_plain_block(llm)
    monkeypatch.setattr(RequestWriter, "append", fail)
    with pytest.raises(StoreError, match="planted in the writer"):
        await cell()
    assert await footprint(llm) == before


@pytest.mark.engine(ASYNC)
async def test_a_task_cancelled_at_any_moment_of_its_block_leaves_nothing_behind(
    llm, engine, tmp_path
):
    async def cell(store, outputs):
        async with capture(llm, store):
            outputs.append(await answer(llm, PROMPT))
            await answer(llm, PROMPT, 400)

    before = await after_a_plain_block(llm)
    for number, seconds in enumerate([0, 0.002, 0.01, 0.03, 0.1, None]):
        task = asyncio.create_task(cell(store := tmp_path / f"{number}.zarr", outputs := []))
        await asyncio.sleep(seconds or 0)
        while seconds is None and not outputs:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert await footprint(llm) == before
    assert_matches(trace := open_trace(store), outputs, engine.path)
    assert not trace.complete


@pytest.mark.engine(ASYNC)
async def test_a_dropped_block_ends_and_says_so(llm):
    before = await after_a_plain_block(llm)
    block = intervene(llm, STEER)
    await block.__aenter__()
    with pytest.warns(LensWarning, match="dropped"):  # noqa: PT031 (it warns in its thread)
        del block
        gc.collect()
        assert await footprint(llm) == before


@pytest.mark.engine(ASYNC)
async def test_wrong_ways_in_are_refused_by_name_and_harm_no_open_block(llm, engine):
    with pytest.raises(WrongTypeError, match="async with capture"), capture(llm):
        pass
    with pytest.raises(WrongTypeError, match=r"build a vllm\.LLM"):
        describe(llm)
    with pytest.raises(UsageError, match="resid_post"):
        await capture(llm, sites="resid_pots").__aenter__()
    blocks = [capture(llm), capture(llm)]
    async with AsyncExitStack() as stack:
        entered = await asyncio.gather(
            *map(stack.enter_async_context, blocks), return_exceptions=True
        )
        refusal, trace = sorted(entered, key=lambda one: not isinstance(one, UsageError))
        assert "cannot be nested" in str(refusal)
        with pytest.raises(UsageError, match="only once"):
            await stack.enter_async_context(blocks[entered.index(trace)])
        outputs = await answers(llm, PROMPTS)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(MIXTRAL)
async def test_an_offline_llm_is_refused_under_async_with(llm):
    with pytest.raises(WrongTypeError, match="plain `with`"):
        await capture(llm).__aenter__()


@pytest.mark.engine(ASYNC, fresh=True)
async def test_an_engine_that_dies_leaves_a_store_of_whole_requests(llm, engine, tmp_path):
    async def cell():
        async with capture(llm, tmp_path / "run.zarr"):
            outputs.append(await answer(llm, PROMPT))
            await asyncio.gather(answer(llm, PROMPT), return_exceptions=True)

    outputs = []
    await on_workers(llm, "fail_from_step", 4, "die")
    with pytest.raises(EngineError, match="keeps 1 whole requests"):
        await cell()
    assert_matches(open_trace(tmp_path / "run.zarr"), outputs, engine.path)
