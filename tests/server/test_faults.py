"""Limits, broken connections, and notebooks and servers that die."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import numpy as np
import openai
import pytest
from msgspec import msgpack

import lensvllm
from lensvllm import Steer, capture, intervene
from lensvllm.errors import ServerBusyError, ServerError, TooLargeError
from tests.server.by_hand import Network, Routes, block_spec
from tests.server.fleet import (
    AUTHORIZED,
    EMBEDDING,
    LEASE,
    MOE_035,
    VECTOR,
    WIDE,
    complete,
    ids,
    logprobs,
    on_all,
    on_both,
    on_one,
    wait_until,
)
from tests.support.servers import KEY, NAME
from tests.support.truth import assert_values


def is_idle(server):
    lines = httpx.get(f"{server.url}/metrics", timeout=60).text.splitlines()
    counts = ("vllm:num_requests_running{", "vllm:num_requests_waiting{")
    return all(line.endswith(" 0.0") for line in lines if line.startswith(counts))


@on_all
def test_a_block_past_the_limit_is_refused_until_one_ends(server, tmp_path):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(intervene(server.url, api_key=KEY))
        with (
            intervene(server.url, api_key=KEY),
            pytest.raises(ServerBusyError, match="5 open blocks"),
            capture(server.url, tmp_path / "run.zarr", api_key=KEY),
        ):
            pass
        with capture(server.url, tmp_path / "run.zarr", api_key=KEY):
            pass


@on_one
def test_what_is_too_large_is_refused(server):
    directions = np.ones((4096, 128))
    with pytest.raises(TooLargeError, match="1,028 changes"):  # noqa: SIM117
        with intervene(server.url, [Steer([0, 1, 2, 3], VECTOR)] * 257, api_key=KEY):
            pass
    routes = Routes(server)
    assert routes.post("blocks", bytes(33 << 20)).status_code == 413
    with capture(server.url, api_key=KEY, project=directions, layers=0) as trace:
        endless = (bytes(1 << 20) for _ in range(40))
        assert routes.http.post(f"{trace.base_url}/completions", content=endless).status_code == 413
        client = server.openai(trace.base_url)
        with pytest.raises(openai.APIStatusError, match=r"413.*of rows"):
            complete(client, ids(100), n=3, temperature=1, stream=True)
        with pytest.raises(openai.APIStatusError, match=r"413.*scores"):
            complete(client, ids(5), 300, {"scores": True}, n=2, temperature=1)
        complete(client, ids(5))
    assert len(trace) == 1


@on_all
def test_a_notebook_that_falls_behind_holds_up_only_its_own_requests(server):
    def status(block, length):
        block.call("lease")
        body = {"prompt": ids(length), "max_tokens": 1}
        return routes.http.post(f"{block.base_url}/completions", json=body).status_code

    # A row takes 66 kB, so the limit is 61 of them.
    routes = Routes(server)
    spec = block_spec(server, sites="resid_post", project=np.eye(4096, 128) + 1)
    with routes.block(spec) as block:
        assert [status(block, 50), status(block, 25)] == [200, 429]
        complete(server.openai(), ids(100))
        news = block.call("sync", block.start)
        cursor = _having_all(block.start, news)
        block.call("sync", cursor)
        wait_until(lambda: status(block, 25) == 200)
        with httpx.stream(
            "POST",
            f"{block.base_url}/completions",
            json={"prompt": ids(2), "max_tokens": 500, "n": 2, "ignore_eos": True, "stream": True},
            headers=AUTHORIZED,
            timeout=60,
        ) as stream:
            lines = [(line, block.call("lease"))[0] for line in stream.iter_text()]
        assert "fetches rows more slowly" in "".join(lines)
        assert block.call("sync", cursor).status_code == 200
    assert server.spools() == []


def _having_all(cursor, news):
    engines = [
        {
            "steps": 0,
            "spools": [
                {"rank": rank, "segment": extent[-1][0], "rows": extent[-1][1]["rows"]}
                for rank, extent in engine["extents"]
            ],
        }
        for engine in msgpack.decode(news.content)["engines"]
    ]
    return cursor | {"engines": engines}


@on_both
def test_clients_that_leave_at_random_moments_cost_no_other_request(server):
    rng = random.Random(0)

    async def ask(client, number):
        stream, n, is_patient = rng.random() < 0.5, rng.choice([1, 1, 3]), number % 3 == 0
        options = {"labels": {"number": number}, "scores": True}
        more = {"stream": stream, "n": n, "temperature": 1, "extra_headers": {"x-request-id": "a"}}
        seconds, length = None if is_patient else rng.random() ** 3, 4 if is_patient else 500
        await asyncio.sleep(rng.random())
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                reply = await complete(client, [ids(5, number)] * 2, length, options, **more)
                if stream:
                    async with reply:
                        _ = [chunk async for chunk in reply]
            return [number] * 2 * n
        return []

    async def crowd(url):
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
            return await asyncio.gather(*(ask(client, number) for number in range(24)))

    with capture(server.url, api_key=KEY, project=VECTOR, sites="resid_post") as trace:
        answered = asyncio.run(crowd(trace.base_url))
        wait_until(lambda: is_idle(server))
    assert sorted(trace.requests.number) == [number for some in answered for number in some]
    assert trace.requests.output_tokens.tolist() == [4] * len(trace)
    assert trace.complete


@on_all
def test_a_network_that_breaks_loses_no_row(server):
    network, rng = Network(server), random.Random(0)
    with capture(network.url, api_key=KEY, sites=["resid_post", "logprobs"]) as trace:
        client = server.openai(trace.base_url.replace(network.url, server.url))
        network.passes = lambda data: rng.random() > 0.2
        replies = [complete(client, ids(40, seed)) for seed in range(4)]
        assert len(trace) == 4
        network.passes = lambda data: False
        replies += [complete(client, ids(40, seed)) for seed in range(4, 6)]
        time.sleep(LEASE / 4)
        network.passes = lambda data: True
    network.close()
    assert network.cuts > 3
    assert trace.requests.api_id.tolist() == [reply.id for reply in replies]
    assert trace.steps.index.tolist() == list(range(len(trace.steps)))
    assert_values(trace, server.path)


@pytest.mark.server(WIDE, matrix=[MOE_035])
def test_a_notebook_that_dies_leaves_nothing(server, tmp_path):
    script = f"""
import time, lensvllm
with lensvllm.capture({server.url!r}, "run.zarr", api_key={KEY!r}) as trace:
    print(trace.base_url, flush=True)
    time.sleep(300)
"""
    env = os.environ | {"LENSVLLM_SPOOL_DIR": str(tmp_path)}
    options = {"cwd": tmp_path, "env": env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **options) as notebook:
        try:
            client = server.openai(notebook.stdout.readline().strip())
            time.sleep(LEASE + 2)
            complete(client, ids(4))
            assert server.spools()
        finally:
            notebook.kill()
    wait_until(lambda: not server.spools())
    with pytest.raises(openai.APIStatusError, match=r"410.*lost its lease"):
        complete(client, ids(4))


def tell_vllm(server, route, **body):
    httpx.post(
        f"{server.url}/{route}", json=body, headers=AUTHORIZED, timeout=60
    ).raise_for_status()


@on_one
def test_weights_that_change_are_noticed_and_the_next_block_has_the_new_ones(server):
    def record(during=lambda: None):
        with capture(server.url, api_key=KEY, sites="logprobs") as trace:
            served = logprobs(server.openai(trace.base_url), ids(6))
            during()
        return served, trace.dataset.next_logprob[-3:]

    scale = partial(tell_vllm, server, "collective_rpc", method="scale_final_norm")
    try:
        with pytest.warns(lensvllm.LensWarning, match="weights changed inside the block"):
            before, _ = record(partial(scale, args=["2"]))
        served, recorded = record()
        np.testing.assert_allclose(recorded, served, atol=1e-4)
        assert abs(served - before).max() > 0.1
    finally:
        scale(args=["0.5"])


@on_one
def test_a_sleeping_server_says_so_and_takes_blocks_once_it_wakes(server):
    def cell(lens):
        with capture(server.url, api_key=KEY, sites=lens) as trace:
            complete(server.openai(trace.base_url), ids(6))
            tell_vllm(server, "sleep?level=0")
        return trace

    try:
        assert_values(cell("resid_post"), server.path)
        with pytest.raises(ServerBusyError, match="asleep"):
            cell("resid_post")
        tell_vllm(server, "wake_up")
        with pytest.raises(ServerBusyError, match="asleep"):
            cell("lens")
    finally:
        tell_vllm(server, "wake_up")
    assert server.spools() == []


@pytest.mark.server(EMBEDDING, matrix=[EMBEDDING.but(runner="0.35")])
def test_a_block_that_ends_amid_embeddings_leaves_the_server_well(server):
    async def cell():
        async with intervene(server.url, Steer(1, VECTOR), api_key=KEY) as block:
            client = openai.AsyncOpenAI(base_url=block.base_url, api_key=KEY, max_retries=0)
            call = asyncio.create_task(
                client.embeddings.create(model=NAME, input=[ids(500)] * 1000)
            )
            await asyncio.to_thread(wait_until, lambda: not is_idle(server))
        with pytest.raises(openai.APIStatusError, match="410"):
            await call

    with pytest.warns(lensvllm.LensWarning, match="unfinished requests"):
        asyncio.run(cell())
    assert server.openai().embeddings.create(model=NAME, input="Hi").data


@pytest.mark.server(EMBEDDING, fresh=True)
def test_a_server_that_dies_leaves_whole_requests(server, tmp_path):
    def cell():
        with capture(server.url, tmp_path / "run.zarr", api_key=KEY) as trace:
            client = server.openai(trace.base_url_with(labels={"part": "first"}))
            client.embeddings.create(model=NAME, input=[ids(20), ids(30)])
            assert len(trace) == 2
            with suppress(openai.APITimeoutError):
                client.embeddings.create(model=NAME, input=[ids(300)] * 6, timeout=0.05)
            os.killpg(server.pid, signal.SIGKILL)

    with pytest.raises(ServerError, match=r"(?s)has not answered for 4 seconds.*whole requests"):
        cell()
    trace = lensvllm.open_trace(tmp_path / "run.zarr")
    assert (trace.requests.part.tolist()[:2], trace.complete) == (["first"] * 2, False)
    trace.verify()
    assert_values(trace, server.path)
