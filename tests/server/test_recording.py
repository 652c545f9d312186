"""Recording a real server with the official client, held against Transformers."""

import asyncio
import json
import subprocess
import sys
from contextlib import nullcontext

import httpx
import numpy as np
import openai
import pytest

import lensvllm
from lensvllm import LensWarning, capture
from tests.server.fleet import (
    AUTHORIZED,
    CHAT,
    CLASSIFIER,
    EMBEDDING,
    MOE,
    MOE_WIDE,
    VECTOR,
    WIDE,
    chat,
    complete,
    ids,
    on_all,
    on_both,
    on_one,
)
from tests.support.servers import KEY, NAME
from tests.support.truth import assert_values


def text_of(rows, role):
    return "".join(rows.token_text.values[rows.role.values == role])


@on_both
def test_every_kind_of_request_is_recorded_under_its_id(server, tmp_path):
    with capture(server.url, tmp_path / "run.zarr", api_key=KEY) as trace:
        client = server.openai(trace.base_url)
        talk = chat(client, n=2, temperature=1)
        complete(server.openai(), "Not for the block")
        batch = complete(client, [ids(70), ids(5)])
        chunks = list(chat(client, stream=True))
        scored = complete(client, ids(9), 0, echo=True, logprobs=1)
        answer = client.responses.create(model=NAME, input="Hi", max_output_tokens=16)
        events = list(
            client.responses.create(model=NAME, input="Ho", max_output_tokens=16, stream=True)
        )
        assert [model.id for model in client.models.list()] == [NAME]
    expected = [talk.id] * 2 + [batch.id] * 2 + [chunks[0].id, scored.id, answer.id]
    assert trace.requests.api_id.tolist() == [*expected, events[-1].response.id]
    assert trace.requests.prompt_index.tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
    assert [json.loads(s)["api_index"] for s in trace.requests.settings[2:4]] == [0, 1]
    sent = [talk.prompt_token_ids + choice.token_ids for choice in talk.choices]
    sent += [choice.prompt_token_ids + choice.token_ids for choice in batch.choices]
    assert [trace.token_ids(number).tolist() for number in range(4)] == sent
    assert trace.requests.output[4] == "".join(c.choices[0].delta.content or "" for c in chunks)
    assert_values(trace, server.path)
    assert [text_of(trace[4], role) for role in ("system", "user")] == [m["content"] for m in CHAT]
    assert text_of(trace[6], "user") == "Hi"
    assert set(trace[2].role.values) == {"unknown"}
    assert lensvllm.open_trace(tmp_path / "run.zarr").complete
    assert trace.steps.tokens.sum() >= trace.dataset.sizes["token"]
    assert set(trace.dataset.step.values) <= set(trace.steps.index)
    is_compiled = "--compile-taps" in server.engine.flags
    assert set(trace.steps.eager) == {not is_compiled}
    assert server.spools() == []


@on_all
def test_the_lens_and_inner_sites_match_while_others_are_served(server):
    sites = ["lens", "logprobs", "attn_out"]
    with complete(server.openai(), ids(3), 400, stream=True) as other:
        next(other)
        options = {"sites": sites, "layers": [0, -1], "logit_tokens": ["a", 40]}
        warns = pytest.warns(LensWarning, match="runs eagerly")
        is_tapped = "--compile-taps" in server.engine.flags
        with (
            warns if is_tapped else nullcontext(),
            capture(server.url, api_key=KEY, **options) as trace,
        ):
            complete(server.openai(trace.base_url), ids(90))
            assert trace[0].sizes["position"] == 92
    assert trace.vocabulary.texts(trace.dataset.logit_token.values[:1]) == ["a"]
    assert_values(trace, server.path)


@pytest.mark.server(MOE, matrix=[MOE_WIDE])
def test_experts_are_not_computed_again_from_one_engines_share(server):
    why_not = lensvllm.describe(server.url, api_key=KEY).sites.why_not["expert_output_norm"]
    assert ("other engines hold part" in why_not) if server.engine.dp > 1 else not why_not


@on_both
def test_a_request_that_has_returned_can_be_read_and_labelled_in_the_block(server):
    with capture(server.url, api_key=KEY, layers=1, sites="resid_post") as trace:
        for count in range(1, 7):
            # A new connection may reach another API server.
            complete(server.openai(trace.base_url), ids(4, count), 2)
            assert len(trace) == count
        trace.label(seen=True)
        trace.explore()
        assert not trace.complete
    assert trace.requests.seen.tolist() == [True] * 6
    assert_values(trace, server.path)


@pytest.mark.server(WIDE, matrix=[WIDE.but(runner="0.35")])
def test_the_steps_of_two_engines_share_one_table(server):
    with capture(server.url, api_key=KEY) as trace:
        for rank in (1, 0, 1):
            pinned = {"X-data-parallel-rank": str(rank)}
            complete(server.openai(trace.base_url), ids(5 + rank), 4, extra_headers=pinned)
    assert_values(trace, server.path)
    assert trace.steps.index.tolist() == list(range(12))
    assert [trace.steps.tokens[int(rows.step[0])] for rows in trace] == [6, 5, 6]
    assert len(set(trace.dataset.step.values)) == 12
    assert trace.dataset.attrs["parallel"]["data"] == 2


@on_all
def test_labels_come_from_the_body_and_the_url(server, tmp_path):
    with capture(server.url, tmp_path / "run.zarr", api_key=KEY, tokens="last") as trace:
        client = server.openai(trace.base_url_with(labels={"task": "<b>é", "shot": 0}))
        complete(client, ids(4), n=2, temperature=1)
        chat(client, options={"labels": {"shot": 2.5, "right": True}})
        with pytest.raises(openai.BadRequestError, match="'shot' holds numbers in this block"):
            chat(client, options={"labels": {"shot": "two"}})
        with pytest.raises(openai.BadRequestError, match="cannot be called 'prompt'"):
            chat(client, options={"labels": {"prompt": "x"}})
        complete(server.openai(trace.base_url), ids(4))
    found = lensvllm.open_trace(tmp_path / "run.zarr").requests
    assert found.task.tolist()[:3] == ["<b>é"] * 3
    assert found.task.isna().tolist() == [False, False, False, True]
    np.testing.assert_array_equal(found.shot, [0, 0, 2.5, np.nan])
    assert found.right.tolist() == [None, None, True, None]
    assert len(trace.select(task="<b>é")) == 3


@on_one
def test_appending_goes_on_with_the_labels_and_keeps_one_that_does_not_fit(server, tmp_path):
    def run(**labels):
        with capture(server.url, tmp_path / "run.zarr", api_key=KEY, mode="a") as trace:
            complete(server.openai(trace.base_url), ids(4), options={"labels": labels})
        return trace

    run(task="a", shot=1)
    with pytest.warns(LensWarning, match="label 'shot' is only in trace.requests.settings"):
        trace = run(task="b", shot="one")
    assert trace.requests.task.tolist() == ["a", "b"]
    assert json.loads(trace.requests.settings[1])["labels"]["shot"] == "one"
    assert_values(trace, server.path)


@on_both
def test_replies_carry_the_scores_that_are_stored(server):
    def scores_of(reply):
        return reply.model_extra["lensvllm"]["scores"]

    project = {"one": VECTOR, "two": -VECTOR[::-1]}
    with capture(server.url, api_key=KEY, project=project, layers=[0, 3]) as trace:
        client, asked = server.openai(trace.base_url), {"scores": True}
        found = scores_of(complete(client, [ids(70), ids(5)], options=asked, n=2, temperature=1))
        *early, last = chat(client, options=asked, stream=True, stop=["e"], max_tokens=9)
        found += scores_of(last)
        options = {"model": NAME, "input": "Hi", "max_output_tokens": 16, "stream": True}
        *_, done = server.openai(trace.base_url_with(scores=True)).responses.create(**options)
        found += scores_of(done)
        assert not any("lensvllm" in one.model_extra for one in (*early, complete(client, ids(3))))
    assert [(one["index"], one["sample"]) for one in found[:4]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len(found) == 6
    for scores, rows in zip(found, trace, strict=False):
        np.testing.assert_array_equal(scores["resid_post_projection"], rows.resid_post_projection)
        for name in ("position", "token_id", "token_text", "layer", "direction"):
            assert scores[name] == rows[name].values.tolist()
    with capture(server.url, api_key=KEY, layers=[0, 3], sites="resid_post") as whole:
        complete(server.openai(whole.base_url), trace.token_ids(0)[:-1].tolist(), 1)
    assert_values(whole, server.path)
    expected = whole[0].resid_post.values @ VECTOR / np.linalg.norm(VECTOR)
    np.testing.assert_allclose(
        np.array(found[0]["resid_post_projection"])[..., 0], expected, atol=1e-4
    )


@on_one
def test_other_routes_that_run_the_model_are_recorded(server):
    with capture(server.url, api_key=KEY, pool="mean", tokens="all_but_first") as trace:
        body = {"model": NAME, "max_tokens": 2}
        bodies = {"messages": CHAT[1:], "chat/completions/batch": [CHAT, CHAT[1:]]}
        replies = [
            httpx.post(f"{trace.base_url}/{route}", json=body | {"messages": m}, headers=AUTHORIZED)
            for route, m in bodies.items()
        ]
    first, second = (reply.raise_for_status().json()["id"] for reply in replies)
    assert trace.requests.api_id.tolist() == [first, second, second]
    assert trace.dataset.resid_post_mean.shape == (3, 4, 128)


@pytest.mark.server(EMBEDDING, matrix=[EMBEDDING.but(runner="0.35")])
def test_embeddings_are_recorded_and_steered(server):
    def embed(url=None, **more):
        reply = server.openai(url).embeddings.create(model=NAME, input=[ids(6), ids(9)], **more)
        return reply, np.array([one.embedding for one in reply.data])

    with capture(server.url, api_key=KEY) as trace:
        reply, plain = embed(trace.base_url)
    assert trace.requests.api_id.tolist() == [reply.id] * 2
    assert_values(trace, server.path)
    steer = lensvllm.Steer(3, 1e4 * VECTOR)
    with capture(server.url, api_key=KEY, interventions=steer, project=VECTOR, layers=3) as trace:
        reply, steered = embed(trace.base_url, extra_body={"lensvllm": {"scores": True}})
        np.testing.assert_allclose(embed()[1], plain, atol=1e-6)
    # The vector drowns the stream, so both prompts give the same embedding.
    assert abs(steered[0] - steered[1]).max() < 1e-3 < abs(plain[0] - plain[1]).max()
    assert [len(one["position"]) for one in reply.model_extra["lensvllm"]["scores"]] == [6, 9]


@pytest.mark.server(EMBEDDING, matrix=[CLASSIFIER])
def test_the_pooling_routes_outside_v1_are_recorded(server):
    route = "classify" if server.engine == CLASSIFIER else "pooling"
    with capture(server.url, api_key=KEY) as trace:
        url, body = f"{trace.base_url.removesuffix('/v1')}/{route}", {"input": ["The cat", "Hi"]}
        reply = httpx.post(url, json=body, headers=AUTHORIZED, timeout=60).raise_for_status()
    assert trace.requests.api_id.tolist() == [reply.json()["id"]] * 2
    assert_values(trace, server.path)


@on_one
def test_a_block_can_be_entered_in_a_running_loop(server):
    async def cell():
        async with capture(f"{server.url}/v1/", api_key=f"{KEY}\n", layers=2) as trace:
            async with openai.AsyncOpenAI(base_url=trace.base_url, api_key=KEY) as client:
                await asyncio.gather(*(complete(client, ids(4 + n)) for n in range(4)))
            assert len(trace) == 4
        return trace

    assert_values(asyncio.run(cell()), server.path)


@on_one
def test_the_notebook_needs_neither_torch_nor_vllm(server, tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "vllm", "transformers", "fastapi", "starlette"]))
import httpx, lensvllm
steer = lensvllm.Steer(1, [0.0] * 128)
print(lensvllm.describe({server.url!r}, api_key={KEY!r}).facts["Hook"])
with lensvllm.capture(
    {server.url!r}, "run.zarr", api_key={KEY!r}, sites=["lens", "router", "q"], interventions=steer
) as trace:
    body = {{"prompt": "The cat", "max_tokens": 2}}
    httpx.post(trace.base_url + "/completions", json=body, headers={AUTHORIZED!r}, timeout=60)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout == "not allowed: a server takes only plain data\n", run.stderr
    assert run.returncode == 0, run.stderr
    assert_values(lensvllm.open_trace(tmp_path / "run.zarr"), server.path)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.json"))
    assert KEY.encode() not in stored
