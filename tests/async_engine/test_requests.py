"""Which requests of an ``AsyncLLM`` a block has, and what it stores of them."""

import asyncio
import random

import numpy as np
import pytest

from lensvllm import Steer, capture, intervene, open_trace
from lensvllm.errors import LensWarning, UnsupportedError, UsageError
from tests.support.async_requests import answer, answers, last, stream
from tests.support.engines import Engine
from tests.support.fleet import ASYNC, ASYNC_035
from tests.support.inspector import INSPECTED, on_workers
from tests.support.treated import PROMPT, REPORTED, adding, assert_logprobs, assert_recorded, vector
from tests.support.truth import PROMPTS, assert_matches, assert_values, token_prompt

ADDED = vector(128)
# With a seed, a chunked prefill would end the CPU build's engine.
HOT = {"temperature": 1}
PARALLEL = Engine("qwen2_moe", pp=2, is_async=True, options=INSPECTED)
POOLING = Engine("llama", is_async=True, options={"runner": "pooling", "convert": "embed"})


@pytest.mark.engine(ASYNC, ASYNC_035, PARALLEL)
async def test_concurrent_requests_match_transformers_in_the_order_that_they_began(
    llm, engine, tmp_path
):
    # Texts are tokenized in a thread, which rendered prompts would overtake.
    prompts = [PROMPTS[0], {"type": "token", **token_prompt(90)}, *PROMPTS[1:]]
    async with capture(llm, tmp_path / "run.zarr") as trace:
        asked = (answer(llm, one, 6 - i, f"id {i}") for i, one in enumerate(prompts))
        outputs = await asyncio.gather(*asked)
        assert len(trace) == len(prompts)
        trace.label(half=[0, 0, 1, 1])
    assert_matches(stored := open_trace(tmp_path / "run.zarr"), outputs, engine.path)
    assert stored.complete
    assert stored.requests.api_id.tolist() == ["id 0", "id 1", "id 2", "id 3"]
    assert stored.requests.half.tolist() == [0, 0, 1, 1]
    assert stored.requests.prompt[0] == PROMPTS[0]


@pytest.mark.engine(ASYNC, ASYNC_035)
async def test_streams_and_samples_with_one_id_are_each_stored_as_their_caller_saw_them(
    llm, engine
):
    from vllm.sampling_params import RequestOutputKind

    async def seen(kind, n=1, **options):
        ids, texts = [[]] * n, [""] * n
        options |= {"n": n, "output_kind": kind}
        async for output in stream(llm, PROMPTS[0], 7, "the same", **options):
            for one in output.outputs:
                is_delta = kind is RequestOutputKind.DELTA
                ids[one.index] = ids[one.index] * is_delta + list(one.token_ids)
                texts[one.index] = texts[one.index] * is_delta + one.text
        return list(zip(ids, texts, strict=True))

    _, text = (await seen(RequestOutputKind.FINAL_ONLY))[0]
    async with capture(llm) as trace:
        asked = [seen(kind, 2, **HOT) for kind in RequestOutputKind]
        stopped = seen(RequestOutputKind.DELTA, stop=text[3:5])
        samples = await asyncio.gather(*asked, stopped)
    table, samples = trace.requests, [one for some in samples for one in some]
    assert table.finish_reason[6] == "stop"
    assert table.prompt_index.tolist() == [0, 0, 1, 1, 2, 2, 3]
    assert set(table.api_id) == {"the same"}
    for number, (ids, text) in enumerate(samples):
        assert trace.token_ids(number)[table.prompt_tokens[number] :].tolist() == ids
        assert table.output[number] == text
    assert_values(trace, engine.path)


@pytest.mark.engine(ASYNC, ASYNC_035)
async def test_requests_cancelled_at_any_moment_leave_the_others_whole(llm, engine):
    chance = random.Random(0)

    async def cancelled(number):
        asking = answer(llm, token_prompt(30, number), 200, "cancelled", n=1 + number % 2, **HOT)
        task = asyncio.create_task(asking)
        await asyncio.sleep(chance.choice([0, 0, 0.002, 0.02, 0.1]))
        task.cancel()
        await asyncio.wait([task])

    async def kept(number):
        await cancelled(number)
        return await answer(llm, token_prompt(5 + number, number), 3, str(number))

    async with capture(llm) as trace:
        outputs = await asyncio.gather(*map(kept, range(12)))
        left = stream(llm, PROMPT, 200, "left")
        await anext(left)
        await left.aclose()
        aborted = stream(llm, PROMPT, 200, "aborted")
        await anext(aborted)
        await llm.abort("aborted")
        assert (await last(aborted)).outputs[0].finish_reason == "abort"
    assert sorted(map(int, trace.requests.api_id)) == list(range(12))
    assert_matches(trace, [outputs[int(name)] for name in trace.requests.api_id], engine.path)
    assert trace.complete


@pytest.mark.engine(ASYNC, ASYNC_035, PARALLEL)
async def test_a_busy_engine_is_examined_as_an_idle_one_and_its_requests_are_left_alone(
    llm, engine
):
    await on_workers(llm, "forget_model")
    async with intervene(llm):
        idle = await on_workers(llm, "findings")
    await on_workers(llm, "forget_model")
    # More than the engine runs at once, so that some wait.
    count = engine.arguments()["max_num_seqs"] + 2
    lengths = [12, 12, 150] + [40] * (count - 3)
    others = [
        asyncio.create_task(answer(llm, token_prompt(8, i), length, **REPORTED))
        for i, length in enumerate(lengths)
    ]
    await asyncio.sleep(0.1)
    async with capture(llm, interventions=Steer(1, ADDED)) as trace:
        assert not others[2].done()
        output = await answer(llm, PROMPT, 3, **REPORTED)
    assert await on_workers(llm, "findings") == idle
    assert len(trace) == 1
    truth = assert_logprobs(engine.path, output, [adding("resid_post", 1, ADDED)])
    assert_recorded(trace[0].compute(), truth)
    for other, length in zip(await asyncio.gather(*others), lengths, strict=True):
        assert len(other.outputs[0].token_ids) == length
        assert_logprobs(engine.path, other, [])


@pytest.mark.engine(ASYNC)
async def test_intervene_changes_the_requests_that_it_names_and_none_after_it(llm, engine):
    async with intervene(llm, Steer(1, ADDED, requests=1)):
        first, second = await answers(llm, [PROMPT, PROMPT], **REPORTED)
    assert_logprobs(engine.path, first, [])
    assert_logprobs(engine.path, second, [adding("resid_post", 1, ADDED)])
    assert_logprobs(engine.path, await answer(llm, PROMPT, **REPORTED), [])


@pytest.mark.engine(ASYNC, ASYNC_035)
async def test_leaving_aborts_the_blocks_requests_and_warns_at_the_users_line(llm, engine):
    async def cell():
        async with capture(llm) as trace:
            long = asyncio.create_task(answer(llm, PROMPT, 400, n=2, **HOT))
            await asyncio.sleep(0)
            return trace, long, await answer(llm, PROMPTS[0])

    with pytest.warns(LensWarning, match=r"ended with 2 unfinished.*Await them") as said:
        trace, long, output = await cell()
    assert said[0].filename == __file__
    assert [one.finish_reason for one in (await long).outputs] == ["abort"] * 2
    assert_matches(trace, [output], engine.path)


@pytest.mark.engine(ASYNC)
async def test_a_request_that_began_in_the_block_never_runs_unchanged_after_it(llm, monkeypatch):
    process = llm.input_processor.process_inputs_async

    async def slowly(*args, **options):
        await asyncio.sleep(0.5)
        return await process(*args, **options)

    async with intervene(llm, Steer(1, ADDED)):
        monkeypatch.setattr(llm.input_processor, "process_inputs_async", slowly)
        late = [asyncio.create_task(answer(llm, text)) for text in PROMPTS[:2]]
        await asyncio.sleep(0)
    for task in late:
        with pytest.raises(UsageError, match="ended before this request"):
            await task


@pytest.mark.engine(ASYNC)
async def test_a_refused_request_names_the_fix_and_the_block_goes_on(llm, engine):
    from vllm.exceptions import VLLMClientError

    async def pieces():
        yield PROMPT

    async with capture(llm) as trace:
        with pytest.raises(UnsupportedError, match="streaming input"):
            await answer(llm, pieces())
        with pytest.raises(UsageError, match="A prompt"):
            await answer(llm, "\ud800")
        with pytest.raises(UsageError, match="cannot be stored"):
            await answer(llm, PROMPT, n=2, temperature=1, seed=2**63 - 1)
        with pytest.raises(VLLMClientError, match="maximum"):
            await answer(llm, token_prompt(600))
        output = await answer(llm, PROMPT)
    assert_matches(trace, [output], engine.path)


@pytest.mark.engine(ASYNC)
async def test_an_id_that_vllm_leaves_as_it_is_cannot_mix_two_requests_rows(
    llm, engine, monkeypatch
):
    monkeypatch.setattr("vllm.envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", True)
    async with capture(llm) as trace:
        first = asyncio.create_task(answer(llm, PROMPT, 60))
        await asyncio.sleep(0)
        second = await answer(llm, PROMPTS[0], 1, "twice")
        with pytest.raises(UsageError, match="still kept under the id 'twice'"):
            await answer(llm, PROMPTS[1], 1, "twice")
        await first
    assert_matches(trace, [first.result(), second], engine.path)


@pytest.mark.engine(ASYNC)
async def test_the_lens_is_read_out_while_requests_run(llm, engine):
    async with capture(llm, sites=["lens", "logprobs"]) as trace:
        outputs = await asyncio.gather(*(answer(llm, PROMPT, count) for count in (1, 9, 4)))
        with pytest.raises(UsageError, match=r"asyncio\.to_thread"):
            len(trace)
        rows = await asyncio.to_thread(lambda: trace[0].load())
    assert_matches(trace, outputs, engine.path)
    np.testing.assert_array_equal(rows.next_logprob, trace[0].next_logprob)


@pytest.mark.engine(POOLING)
async def test_embeddings_are_recorded_and_an_aborted_one_is_not(llm, engine):
    from vllm import PoolingParams

    params = PoolingParams(task="embed")
    async with capture(llm) as trace:
        await llm.add_request("aborted", token_prompt(200), params)
        await llm.abort("aborted")
        outputs = await asyncio.gather(*(last(llm.encode(one, params, "id")) for one in PROMPTS))
        with pytest.raises(UsageError, match="A prompt"):
            await last(llm.encode("\ud800", params, "id"))
    assert_matches(trace, outputs, engine.path)
