"""The servers that these tests share, and what they all do with one."""

import time

import numpy as np
import pytest

from tests.support.servers import KEY, NAME, Served

LEASE = 4
_OPTIONS = {
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": True,
    "enable_prompt_tokens_details": True,
    "worker_extension_cls": "tests.support.shims.reweighted.Reweighted",
}
_LIMITS = ("--lease-seconds", str(LEASE), "--max-blocks=5", "--max-spool-mb", "4")

MOE = Served("mixtral", options=_OPTIONS, flags=_LIMITS)
WIDE = MOE.but(model="llama", dp=2, compiled=True, flags=(*_LIMITS, "--compile-taps"))
"""Two engines and two API servers."""
_ELSEWHERE = {"worker_extension_cls": "tests.support.shims.elsewhere.Elsewhere"}
EMBEDDING = Served(
    "llama", options={"runner": "pooling", "convert": "embed", **_ELSEWHERE}, flags=_LIMITS
)
"""Its API server cannot see the spools."""
_TWO_WAY = {"classifier_from_token": ["a", "b"], "method": "from_2_way_softmax"}
CLASSIFIER = EMBEDDING.but(
    options={"runner": "pooling", "convert": "classify", "hf_overrides": _TWO_WAY}
)
NAMED = Served("llama", opts_in=False, env={"VLLM_PLUGINS": "lensvllm"})
"""Started by vLLM's own command."""

MOE_035 = MOE.but(runner="0.35", compiled=True, options=_OPTIONS | {"async_scheduling": True})
MOE_TAPS = MOE.but(compiled=True, flags=WIDE.flags, options=_OPTIONS | {"api_server_count": 2})
MOE_WIDE = MOE.but(dp=2)
MOES = (
    MOE_035,
    MOE_TAPS,
    MOE.but(tp=2),
    MOE.but(pp=2, options=_OPTIONS | _ELSEWHERE),
    MOE_WIDE,
    MOE_WIDE.but(ep=True),
)

on_one = pytest.mark.server(MOE, matrix=[MOE_035])
on_moes = pytest.mark.server(MOE, matrix=MOES)
_REST = (*MOES, WIDE.but(runner="0.35"))
on_all = pytest.mark.server(MOE, matrix=[WIDE, *_REST])
on_both = pytest.mark.server(MOE, WIDE, matrix=_REST)
"""For what several engines or API servers are likely to break."""

VECTOR, OTHER = np.random.default_rng(0).normal(size=(2, 128)).astype(np.float32)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The cat sat"}]
AUTHORIZED = {"authorization": f"Bearer {KEY}"}


def ids(length, seed=0):
    return np.random.default_rng(seed).integers(20, 250, length).tolist()


def complete(client, prompt, max_tokens=3, options=None, extra=None, **more):
    extra = {"ignore_eos": True, "return_token_ids": True, **(extra or {})}
    extra |= {} if options is None else {"lensvllm": options}
    more = {"temperature": 0, "max_tokens": max_tokens, "extra_body": extra} | more
    return client.completions.create(model=NAME, prompt=prompt, **more)


def chat(client, messages=CHAT, options=None, **more):
    extra = {"ignore_eos": True, "return_token_ids": True, "lensvllm": options}
    more = {"temperature": 0, "max_tokens": 3, "extra_body": extra} | more
    return client.chat.completions.create(model=NAME, messages=messages, **more)


def logprobs(client, prompt, max_tokens=3, **more):
    """Of the generated tokens."""
    reply = complete(client, prompt, max_tokens, logprobs=0, **more)
    return np.array(reply.choices[0].logprobs.token_logprobs)


def by_transformers(path, token_ids, added=None):
    """Each layer's stream, and each next token's log-probability. ``added`` is by layer."""
    import torch

    from tests.support.truth import reference

    model, streams, hooks = reference(path), [], []

    def add(layer, output):
        streams.append(output + torch.as_tensor((added or {}).get(layer, 0.0)))
        return streams[-1]

    for number, layer in enumerate(model.model.layers):
        hooks.append(layer.register_forward_hook(lambda _, __, out, n=number: add(n, out)))
    given = torch.tensor(np.asarray(token_ids)).long()
    with torch.no_grad():
        logits = model(input_ids=given[None, :-1]).logits[0]
    for hook in hooks:
        hook.remove()
    found = logits.log_softmax(-1).gather(1, given[1:, None])[:, 0]
    return torch.stack(streams, 2)[0].numpy(), found.numpy()


def assert_steered(server, reply, added):
    """The reply's log-probabilities are those of Transformers with these vectors added."""
    choice = reply.choices[0]
    truth = by_transformers(server.path, choice.prompt_token_ids + choice.token_ids, added)[1]
    found = choice.logprobs.token_logprobs
    np.testing.assert_allclose(found, truth[-len(found) :], atol=1e-4)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.05)
