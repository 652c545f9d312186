"""Changing a real server's answers, held against Transformers with the same changes."""

import json
from contextlib import ExitStack

import httpx
import numpy as np
import openai
import pytest

from lensvllm import (
    Ablate,
    BiasRouter,
    ForceRouting,
    Hook,
    LensWarning,
    MaskExperts,
    Patch,
    ScaleExperts,
    Steer,
    capture,
    intervene,
)
from lensvllm.errors import UnsupportedError, UsageError
from tests.server.fleet import (
    AUTHORIZED,
    OTHER,
    VECTOR,
    assert_steered,
    by_transformers,
    chat,
    complete,
    ids,
    logprobs,
    on_all,
    on_both,
    on_moes,
    on_one,
)
from tests.support.servers import KEY, NAME
from tests.support.truth import relative_error

NAMED = {"happy": Steer(1, VECTOR, 0.5), "calm": [Steer(0, OTHER), Steer(2, OTHER, -1)]}


@on_both
def test_each_request_chooses_its_interventions_and_their_factors(server):
    happy, calm, always = {1: 0.5 * VECTOR}, {0: OTHER, 2: -OTHER}, {3: VECTOR}
    choices = [
        (None, happy | calm),
        ([], {}),
        ("calm", calm),
        ({"happy": -3, "calm": 1}, {1: -1.5 * VECTOR} | calm),
        ({"calm": 0.25}, {0: OTHER / 4, 2: -OTHER / 4}),
    ]
    with intervene(server.url, NAMED, Steer(3, VECTOR), api_key=KEY) as block:
        client = server.openai(block.base_url)
        for chosen, added in choices:
            reply = complete(client, ids(70), options={"interventions": chosen}, logprobs=0)
            assert_steered(server, reply, added | always)
        by_url = server.openai(block.base_url_with(interventions={"happy": 2}))
        assert_steered(server, complete(by_url, ids(9), logprobs=0), {1: VECTOR} | always)
        # As lm-eval asks for a log-likelihood.
        echoed = complete(by_url, ids(70), 1, echo=True, logprobs=1).choices[0].logprobs
        truth = by_transformers(server.path, ids(70), {1: VECTOR} | always)[1]
        np.testing.assert_allclose(echoed.token_logprobs[1:-1], truth, atol=1e-4)
        assert_steered(server, complete(server.openai(), ids(70), logprobs=0), {})


@on_all
def test_a_role_is_steered_as_in_a_trace_of_its_rows(server):
    with capture(server.url, api_key=KEY, layers=0) as trace:
        chat(server.openai(trace.base_url), max_tokens=1)
    added = np.outer(trace.dataset.role == "user", VECTOR).astype(np.float32)
    with intervene(server.url, Steer(1, VECTOR, positions="user"), api_key=KEY) as block:
        reply = chat(client := server.openai(block.base_url), max_tokens=1, logprobs=True)
        with pytest.raises(openai.BadRequestError, match="needs the roles of a chat"):
            complete(client, ids(4))
    sequence = reply.prompt_token_ids + reply.choices[0].token_ids
    steered, plain = (by_transformers(server.path, sequence, a)[1][-1] for a in ({1: added}, {}))
    assert abs(reply.choices[0].logprobs.content[0].logprob - steered) < 1e-4 < abs(steered - plain)


@on_one
def test_the_trace_holds_what_each_request_got(server):
    with capture(server.url, api_key=KEY, sites="resid_post", interventions=NAMED) as trace:
        client = server.openai(trace.base_url)
        complete(client, ids(6), options={"interventions": {"happy": 4}})
        complete(client, ids(6), options={"interventions": ["calm"]})
    for number, added in enumerate([{1: 2 * VECTOR}, {0: OTHER, 2: -OTHER}]):
        truth = by_transformers(server.path, trace.token_ids(number), added)[0]
        assert relative_error(trace[number].resid_post.values, truth).max() < 1e-4
    assert trace.requests.interventions.tolist() == ["0", "1,2"]
    assert json.loads(trace.requests.settings[0])["interventions"] == {"happy": 4}
    names = [account["name"] for account in trace.dataset.attrs["interventions"]]
    assert names == ["happy", "calm", "calm"]


@on_all
def test_steering_alone_shares_the_cache_only_among_equal_changes(server):
    def cached(url, added, **more):
        pinned = {"X-data-parallel-rank": "0"}
        reply = complete(server.openai(url), prompt, logprobs=0, extra_headers=pinned, **more)
        assert_steered(server, reply, added)
        return reply.usage.prompt_tokens_details.cached_tokens

    prompt, happy = ids(150, seed=7), {1: 0.5 * VECTOR}
    assert [cached(None, {}), cached(None, {})] == [0, 128]
    with intervene(server.url, {"happy": NAMED["happy"]}, api_key=KEY) as block:
        assert cached(block.base_url, happy) == 0
        prompt += ids(9)
        assert cached(block.base_url, happy) == 128
        assert cached(block.base_url_with(interventions={"happy": 2}), {1: VECTOR}) == 0
        assert cached(block.base_url, happy, extra={"cache_salt": "another tenant"}) == 0
        assert cached(None, {}) == 128
    with intervene(server.url, Steer(1, OTHER), api_key=KEY) as block:
        assert cached(block.base_url, {1: OTHER}) == 0
    with intervene(server.url, Steer(1, OTHER, positions=-30), api_key=KEY) as block:
        # The changed position moves with the prompt's length, and lies in the cached part.
        for prompt in (ids(140), ids(141)):
            added = np.zeros((len(prompt) + 2, 128), np.float32)
            added[len(prompt) - 30] = OTHER
            assert cached(block.base_url, {1: added}) == 0
        assert cached(block.base_url, {1: added}) == 128
    with capture(server.url, api_key=KEY, layers=0) as trace:
        assert [cached(trace.base_url, {}), cached(trace.base_url, {})] == [0, 0]


@on_moes
@pytest.mark.filterwarnings("ignore:This block runs eagerly")
def test_every_kind_of_intervention_but_a_hook_reaches_a_server(server):
    with capture(server.url, api_key=KEY, sites=["resid_post", "router"]) as source:
        complete(server.openai(source.base_url), ids(6, seed=1), 1)
    every = {"positions": "all"}
    changes = {
        "patch": Patch(source, 1),
        "zero": Ablate(1, "mlp_out", **every),
        "away": Ablate(1, direction=VECTOR),
        "head": Ablate(1, head=2),
        "mask": MaskExperts({1: [0, 1]}, **every),
        "bias": BiasRouter({1: [3]}, 50.0, **every),
        "scale": ScaleExperts({1: range(source.dataset.sizes["expert"])}, 0.0, **every),
        "force": ForceRouting(source, 1, weights=True),
    }
    sites = ["resid_post", "mlp_out", "z", "router"]
    with capture(server.url, api_key=KEY, sites=sites, layers=1, interventions=changes) as trace:
        for chosen in ([], *changes, {"bias": -1}):
            complete(server.openai(trace.base_url), ids(6), 1, options={"interventions": chosen})
    names = ["plain", *changes, "against"]
    got = {name: rows.isel(layer=0, moe_layer=0) for name, rows in zip(names, trace, strict=True)}
    theirs = source[0].sel(layer=1, moe_layer=1)
    np.testing.assert_allclose(got["patch"].resid_post, theirs.resid_post, atol=1e-6)
    assert abs(got["plain"].mlp_out).max() > 0.1
    assert not got["zero"].mlp_out.any()
    assert not got["scale"].mlp_out.any()
    assert abs(got["away"].resid_post.values @ VECTOR).max() < 1e-3
    assert got["head"].z.any(["position", "head_dim"]).values.tolist() == [True, True, False, True]
    assert got["mask"].expert_ids.min() > 1
    assert (got["bias"].expert_ids[:, 0] == 3).all()
    np.testing.assert_allclose((got["plain"] - got["against"]).router_logits[:, 3], 50, atol=1e-3)
    np.testing.assert_array_equal(got["force"].expert_ids, theirs.expert_ids)


@on_both
@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_name_or_a_closed_block_gets_no_answer(server, stream):
    def status(url, **more):
        with pytest.raises(openai.APIStatusError) as refusal:
            chat(server.openai(url), stream=stream, **more)
        return refusal.value.status_code, refusal.value.message

    with intervene(server.url, NAMED, api_key=KEY) as block:
        code, message = status(block.base_url, options={"interventions": "hapy"})
        assert (code, "Did you mean 'happy'?" in message) == (400, True)
        code, message = status(None, options={"interventions": "happy"})
        assert (code, "block's base_url" in message) == (400, True)
        assert status(block.base_url.replace("/b/", "/b/0"))[0] == 410
        for _ in range(4):
            chat(server.openai(block.base_url))
    # Every API server remembers the block by now.
    assert {status(block.base_url)[0] for _ in range(6)} == {410}
    body = {"model": NAME, "input": "Hi", "stream": stream}
    reply = httpx.post(f"{block.base_url}/responses", json=body, headers=AUTHORIZED)
    assert (reply.status_code, reply.json()["error"]["type"]) == (410, "BlockEndedError")
    assert httpx.get(f"{block.base_url}/models", headers=AUTHORIZED).status_code == 410


@on_all
def test_leaving_ends_a_running_request_with_an_error(server):
    stack = ExitStack()
    trace = stack.enter_context(capture(server.url, api_key=KEY, interventions=Steer(1, VECTOR)))
    with pytest.warns(LensWarning, match="2 unfinished requests"), stack:  # noqa: PT031
        complete(client := server.openai(trace.base_url), ids(4))
        stream = complete(client, ids(4), 500, stream=True, n=2, temperature=1)
        next(stream)
    with pytest.raises(openai.APIError, match="block has ended"):
        list(stream)
    assert (len(trace), trace.complete) == (1, True)


@on_both
def test_a_change_that_fails_gives_no_answer_and_harms_no_other_block(server):
    before = logprobs(server.openai(), ids(8))

    def cell():
        with capture(server.url, api_key=KEY, interventions={"x": Steer(1, 1e30 * VECTOR)}) as own:
            client = server.openai(own.base_url)
            complete(client, ids(4), options={"interventions": []})
            with pytest.raises(openai.APIStatusError, match=r"410.*NaN, an infinity"):
                complete(client, ids(4), options={"interventions": {"x": 1e30}})
            with pytest.raises(openai.APIStatusError, match="410"):
                complete(client, ids(4))

    with intervene(server.url, Steer(2, OTHER), api_key=KEY) as other:
        with pytest.raises(UsageError, match=r"(?s)NaN, an infinity.*keeps 1 whole requests"):
            cell()
        reply = complete(server.openai(other.base_url), ids(8), logprobs=0)
    assert_steered(server, reply, {2: OTHER})
    np.testing.assert_array_equal(logprobs(server.openai(), ids(8)), before)


@on_one
def test_what_a_server_cannot_do_is_refused_before_a_store_is_made(server, tmp_path):
    refused = {
        "takes only plain data": Hook(lambda rows: None),
        "by their numbers": Steer(1, VECTOR, requests=[0]),
        "no fixed order": Steer(1, VECTOR, positions={0: [1]}),
    }
    for message, change in refused.items():
        with (
            pytest.raises(UnsupportedError, match=message),
            capture(server.url, tmp_path / "run.zarr", api_key=KEY, interventions=change),
        ):
            pass
    assert list(tmp_path.iterdir()) == []
    with intervene(server.url, {"mask": MaskExperts({1: [0]})}, api_key=KEY) as block:
        client = server.openai(block.base_url)
        wrong = {
            "takes no factor": {"options": {"interventions": {"mask": 2}}},
            "stores nothing to label": {"options": {"labels": {"a": 1}}},
            "no scores": {"options": {"scores": True}},
            "Did you mean 'interventions'": {"options": {"intervention": "mask"}},
            "beam search": {"extra": {"use_beam_search": True}},
        }
        for message, more in wrong.items():
            with pytest.raises(openai.BadRequestError, match=message):
                complete(client, ids(4), **more)
        with pytest.raises(openai.BadRequestError, match="background response"):
            client.responses.create(model=NAME, input="Hi", background=True)
        with pytest.raises(UsageError, match="no intervention 'other'"):
            block.base_url_with(interventions="other")
