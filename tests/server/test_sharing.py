"""Several users of one server: none can read, change or end another's requests."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import openai
import pytest
from msgspec import msgpack

from lensvllm import Steer, capture, describe, intervene
from lensvllm.errors import AccessError, ServerError, UnsupportedError
from lensvllm.server.routes import routes as served_routes
from tests.server.by_hand import Routes, block_spec
from tests.server.fleet import (
    AUTHORIZED,
    MOE,
    OTHER,
    VECTOR,
    assert_steered,
    by_transformers,
    complete,
    ids,
    logprobs,
    on_all,
    on_both,
    on_one,
)
from tests.support.servers import KEY, Served
from tests.support.truth import assert_values, relative_error


@on_both
@pytest.mark.filterwarnings("ignore:This block runs eagerly")
def test_three_users_and_a_bystander_share_steps(server):
    prompts = [ids(5 + 7 * n, seed=n) for n in range(3)]
    idle = [logprobs(server.openai(), prompt, 24) for prompt in prompts]
    start = threading.Barrier(12)

    def send(client, prompt, options):
        start.wait()
        return complete(client, prompt, 24, options, logprobs=0)

    with ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        plain, steered, block = map(
            stack.enter_context,
            (
                capture(server.url, api_key=KEY, sites=["embed", "mlp_out"], layers=[1, 3]),
                capture(
                    server.url, api_key=KEY, sites="resid_post", interventions=Steer(1, VECTOR)
                ),
                intervene(server.url, {"x": Steer(1, OTHER)}, api_key=KEY),
            ),
        )
        clients = [server.openai(one and one.base_url) for one in (None, block)]
        clients += [server.openai(trace.base_url) for trace in (plain, steered)]
        factors = [{"interventions": {"x": n + 1}} for n in range(3)]
        sent = [
            [
                pool.submit(send, client, prompt, factor if client is clients[1] else None)
                for prompt, factor in zip(prompts, factors, strict=True)
            ]
            for client in clients
        ]
        bystander, changed, *recorded = ([one.result() for one in some] for some in sent)
    for reply, expected in zip(bystander, idle, strict=True):
        np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs, expected, atol=1e-5)
    for factor, reply in enumerate(changed, 1):
        assert_steered(server, reply, {1: factor * OTHER})
    for trace, replies in zip((plain, steered), recorded, strict=True):
        assert set(trace.requests.api_id) == {reply.id for reply in replies}
        assert trace.steps.requests.max() > 3
    assert_values(plain, server.path)
    for number, rows in enumerate(steered):
        truth = by_transformers(server.path, steered.token_ids(number), {1: VECTOR})[0]
        assert relative_error(rows.resid_post.values, truth).max() < 1e-4


@on_all
@pytest.mark.filterwarnings("ignore:This block runs eagerly")
def test_rows_that_overflow_later_spoil_no_other_request(server):
    idle = logprobs(server.openai(), ids(20), 60)
    huge = [Steer(0, np.full(128, 3e38), site=site) for site in ("resid_mid", "mlp_out")]
    with intervene(server.url, huge, api_key=KEY) as block, ThreadPoolExecutor(4) as pool:
        beside = pool.submit(logprobs, server.openai(), ids(20), 60)
        body = {"prompt": ids(200), "max_tokens": 8, "temperature": 0}
        httpx.post(f"{block.base_url}/completions", json=body, headers=AUTHORIZED, timeout=60)
        # These get the KV cache's blocks that it has left.
        after = [pool.submit(logprobs, server.openai(), ids(20), 60) for _ in range(3)]
        for found in (beside, *after):
            np.testing.assert_allclose(found.result(), idle, atol=1e-5)


@on_one
def test_a_blocks_spool_and_steps_have_nothing_of_other_requests(server):
    routes = Routes(server)
    with routes.block(block_spec(server, sites="resid_post", layers=0)) as block:
        complete(server.openai(), ids(4))
        assert msgpack.decode(block.call("sync", block.start).content)["engines"][0]["steps"] == []
        with complete(server.openai(), ids(30), 400, stream=True) as other:
            name = next(other).id
            complete(server.openai(block.base_url), ids(5), 3)
        news = block.call("sync", block.start).content
        piece = {"engine": 0, "rank": 0, "segment": 0, "offset": 0, "size": 1 << 30}
        log, rows = (block.call("read", piece | {"part": part}).content for part in ("log", "rows"))
    assert name.encode() not in news + log
    assert [step["requests"] for step in msgpack.decode(news)["engines"][0]["steps"][:3]] == [2] * 3
    # A row has an index of 12 bytes, and each step's index is padded to 16.
    assert rows[60:64] == bytes(4)
    assert len(rows) == 64 + 5 * 512 + 2 * (16 + 512)


@on_all
def test_every_route_needs_the_api_key(server):
    with capture(server.url, api_key=KEY, layers=0) as trace:
        key = trace.base_url.split("/")[-2]
        calls = [(min(r.methods), r.path.format(key=key)) for r in served_routes(None)]
        calls += [
            ("POST", f"/v1/lensvllm/b/{key}{path}") for path in ("/v1/completions", "/tokenize")
        ]
        with httpx.Client(base_url=server.url, headers={"authorization": "Bearer no"}) as http:
            assert {http.request(method, path).status_code for method, path in calls} == {401}
            # vLLM lets this method through.
            assert {http.options(path).status_code for _, path in calls} == {404, 405}
    for key in (None, "wrong"):
        with pytest.raises(AccessError, match="needs its API key"):
            describe(server.url, api_key=key)


@on_all
def test_only_the_owner_can_read_or_end_a_block(server):
    routes, spec = Routes(server), block_spec(server, layers=0)
    names = [r.path.rpartition("/")[2] for r in served_routes(None) if "{key}" in r.path]
    with routes.block(spec) as theirs, routes.block(spec) as mine:
        assert theirs.secret not in theirs.base_url
        for secret in ("", theirs.key, mine.secret):
            replies = [routes.post(f"blocks/{theirs.key}/{n}", theirs.start, secret) for n in names]
            assert [reply.status_code for reply in replies] == [403] * 8
        for path in ("lensvllm/model", f"lensvllm/blocks/{theirs.key}/stop", "../sleep"):
            assert routes.http.post(f"{mine.base_url}/{path}").status_code == 404
        complete(server.openai(theirs.base_url), ids(4))
        counts = [msgpack.decode(block.call("lease").content) for block in (theirs, mine)]
    assert counts == [1, 0]


@on_one
def test_a_client_cannot_send_marks(server):
    forged = {"vllm_xargs": {"lensvllm": "served-0", "lensvllm_targets": [0]}}
    with intervene(server.url, Steer(1, VECTOR), api_key=KEY) as block:
        for url in (None, block.base_url):
            with pytest.raises(openai.BadRequestError, match="for the server's own use"):
                complete(server.openai(url), ids(4), extra=forged)
        rows = {"vllm_xargs": {"lensvllm_targets": [0]}}
        reply = complete(server.openai(block.base_url), ids(4), extra=rows, logprobs=0)
        assert_steered(server, reply, {1: VECTOR})
        # Requests on one connection share nothing either.
        with httpx.Client(headers=AUTHORIZED, timeout=60) as http:
            body = {"prompt": ids(4), "max_tokens": 1, "logprobs": 0, "temperature": 0}
            urls = [f"{server.url}/v1", block.base_url, f"{server.url}/v1"]
            found = [http.post(f"{url}/completions", json=body).json()["choices"] for url in urls]
    assert found[0] == found[2] != found[1]


@pytest.mark.server(Served("llama", opts_in=False))
def test_a_server_that_did_not_opt_in_has_no_route(server):
    with (
        pytest.raises(ServerError, match=r"status 404.*lensvllm serve"),
        capture(server.url, api_key=KEY),
    ):
        pass
    complete(server.openai(), ids(4), extra={"vllm_xargs": {"lensvllm": "served-0"}})


@pytest.mark.server(
    Served("llama", options={"kv_sharing_fast_prefill": True}),
    matrix=[MOE.but(dp=2, compiled=True)],
)
def test_a_server_that_cannot_be_recorded_serves_and_says_why(server):
    fix = "--enforce-eager" if server.engine.dp > 1 else "kv_sharing_fast_prefill=False"
    with pytest.raises(UnsupportedError, match=f"Start the server with {fix}"):
        describe(server.url, api_key=KEY)
    assert server.openai().models.list().data
