"""Bodies that no notebook would send get a 4xx, or do no harm. The server lives on."""

import copy
import json
import random

import numpy as np
import pytest

from lensvllm import Ablate, ForceRouting, MaskExperts, ScaleExperts, Steer, capture
from lensvllm.engine.protocol import pack
from lensvllm.server.middleware import _RUNNING
from tests.server.by_hand import Opened, Routes, block_spec
from tests.server.fleet import CHAT, MOE, VECTOR, complete, ids, logprobs, on_moes, on_one
from tests.support.servers import KEY, NAME

ODD = [None, True, -1, 0, 1, 3, 7, 127, 128, 10**6, 2**63, 0.5, "", "all", "*", "../x", b"\x80"]
ODD += [[], [0], [-1], [10**6], [1, 1], [[]], {}, {"a": 1}, "expert_ids", "router_logits", "embed"]
ODD += ["hook", "set", "force", "scale", "mask", "project_out", "clamp", "int32"]
ODD += [pack(np.full(shape, x, np.float32)) for shape in ((1, 2), (3, 128)) for x in (99, np.nan)]
NO_MESSAGES = [b"", b"\xc1", b"{}", b"\x91" * 100_000, b"\xa2\xff\xff", b"\xdd\xff\xff\xff\xff"]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 9)):
            yield from places(value[key], (*path, key))


def spoiled(message, count, odd=ODD):
    """Copies with one part replaced in each."""
    rng = random.Random(0)
    every = [(path, value) for path in list(places(message))[1:] for value in odd]
    for (*path, last), value in rng.sample(every, min(count, len(every))):
        part = changed = copy.deepcopy(message)
        for key in path:
            part = part[key]
        part[last] = value
        yield changed


@on_moes
def test_a_malformed_block_is_refused_or_runs_soundly(server):
    send_malformed_blocks(server, 200)


@pytest.mark.long
@pytest.mark.server(MOE)
def test_so_are_thousands(server):
    send_malformed_blocks(server, 2500)


def send_malformed_blocks(server, count):
    before, routes, statuses = logprobs(server.openai(), ids(8)), Routes(server), set()
    every = {"positions": "all"}
    changes = [
        Steer(1, VECTOR, positions=slice(1, 4)),
        Ablate(2, head=1, positions=[-1, 2]),
        MaskExperts({0: [7]}, **every),
        ScaleExperts({1: [1]}, 2.0, **every),
        ForceRouting({2: [[0, 1], [2, 3]]}, positions=[1, 2]),
    ]
    spec = block_spec(server, changes, sites=["resid_post", "logprobs"], layers=[1], project=VECTOR)
    for body in (*NO_MESSAGES, *spoiled(spec, count)):
        statuses.add((reply := routes.post("blocks", body)).status_code)
        assert reply.status_code in (200, 400, 413), (reply.text, body)
        if reply.status_code == 200:
            block = Opened(routes, reply)
            call = {"prompt": ids(6), "max_tokens": 1}
            reply = routes.http.post(f"{block.base_url}/completions", json=call)
            block.call("discard")
            # A 410 would mean that it had got as far as a step.
            assert reply.status_code in (200, 400), (reply.text, body)
    assert statuses >= {200, 400}
    assert server.spools() == []
    np.testing.assert_array_equal(logprobs(server.openai(), ids(8)), before)


@on_one
def test_a_malformed_call_of_a_block_is_refused_or_answered(server):
    routes = Routes(server)
    with routes.block(block_spec(server, sites="logprobs")) as block:
        complete(server.openai(block.base_url), ids(4))
        spools = [{"rank": 0, "segment": 0, "rows": 0}]
        sound = {
            "sync": block.start | {"engines": [{"steps": 0, "spools": spools}]},
            "read": {"engine": 0, "rank": 0, "segment": 0, "part": "rows", "offset": 0, "size": 9},
            "unembed": {
                "vectors": pack(np.ones((2, 128), np.float32)),
                "targets": pack(np.array([5, -1])),
                "candidates": 2,
                "logit_tokens": [3],
                "norm": True,
            },
        }
        outside = sound["unembed"] | {"targets": pack(np.array([5, 10**6]))}
        assert block.call("unembed", outside).status_code == 400
        for name, message in sound.items():
            assert block.call(name, message).status_code == 200
            for body in (*NO_MESSAGES, *spoiled(message, 150)):
                block.call("lease", body)
                reply = block.call(name, body)
                assert reply.status_code in (200, 400), (reply.text, body)
        for body in (*NO_MESSAGES, *spoiled({"text": "a"}, 50)):
            assert routes.post("tokens", body).status_code in (200, 400)
        for name in ("weights_changed", "stop"):
            assert {block.call(name, body).status_code for body in NO_MESSAGES} == {200}
    other = {"x-lensvllm-version": "0.0.1"}
    assert "pip install lensvllm==" in routes.http.get(f"{routes.root}/model", headers=other).text


@on_one
@pytest.mark.filterwarnings("ignore:Intervention 0")
def test_a_malformed_request_to_a_block_is_refused_or_recorded(server):
    odd = [value for value in ODD if "\\x" not in repr(value)] + [
        np.nan,
        1e400,
        "\ud800",
        "a" * 2000,
    ]
    options = {"interventions": {"x": 2}, "labels": {"task": "a"}, "scores": True}
    sound = {"model": NAME, "messages": CHAT[1:], "max_tokens": 1, "lensvllm": options}
    routes, answered = Routes(server), 0
    with capture(
        server.url, api_key=KEY, interventions={"x": Steer(1, VECTOR)}, project=VECTOR
    ) as trace:
        root, json_type = trace.base_url.removesuffix("/v1"), {"content-type": "application/json"}
        for route in _RUNNING:
            for body in (*NO_MESSAGES, b"[" * 100_000, b"[]", b'{"lensvllm": 1}'):
                reply = routes.http.post(root + route, content=body, headers=json_type)
                assert 400 <= reply.status_code < 500, (route, body[:20], reply.text)
        for changed in spoiled({"lensvllm": options}, 120, odd):
            body = json.dumps(sound | changed)
            reply = routes.http.post(f"{root}/v1/chat/completions", content=body, headers=json_type)
            assert reply.status_code in (200, 400, 413), (reply.text, body)
            answered += reply.status_code == 200
        for tail in (".", ".x", ".e30x", ".W10", ".%ff", ".é"):
            reply = routes.http.post(f"{root}{tail}/v1/chat/completions", json=sound)
            assert reply.status_code == (200 if tail == "." else 400), tail
    assert len(trace) == answered + 1 > 5
