"""``lensvllm check``: prove on one engine each path that depends on the device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from lensvllm.compiled_taps.timing import check_compiled_taps
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import next_token_logprobs, run_greedy
from lensvllm.engine.client.support_checks import check_compilable
from lensvllm.errors import UnsupportedError
from lensvllm.experiments.check import PROMPTS, check
from lensvllm.experiments.check_server import verdict_of
from lensvllm.interventions.classes import Steer
from lensvllm.recording.capture import capture

_SITES = ("attn_out", "mlp_out", "z", "next_logprob")
_NEW_TOKENS = 4
_ROUNDING = 0.05


def check_machine(llm: Any) -> Iterator[tuple[bool, str]]:
    """Whether each part passed, and a sentence about it."""
    client = Client(llm)

    def logprobs() -> np.ndarray:
        return next_token_logprobs(run_greedy(client, [PROMPTS[0]], _NEW_TOKENS)[0])

    before = logprobs()
    result = check(llm, sites=_SITES)
    yield result.ok, result.summary

    options: dict[str, Any] = {"sites": "embed", "tokens": "prompt", "progress": False}
    with capture(llm, **options) as plain:
        logprobs()
    rows = plain.dataset["embed"].to_numpy()
    vector = np.full(discover(client).hidden, rows.std())
    with capture(
        llm, pool="mean", interventions=Steer(0, vector, site="embed"), **options
    ) as moved:
        logprobs()
    gap = np.linalg.norm(moved.pool("embed").to_numpy() - rows.mean(0) - vector)
    error = float(gap / np.linalg.norm(vector))
    yield verdict_of(
        error < _ROUNDING and bool(moved.steps["eager"].all()),
        f"steering, and a mean taken in the worker, are off by {error:.2g}.",
    )

    cost = plain.steps["seconds"]
    yield verdict_of(
        bool((cost > 0).all()), f"{len(cost)} steps were timed, at {cost.sum():.3g} s in all."
    )

    try:
        check_compilable(client.config)
    except UnsupportedError as error:
        yield True, f"Not checked: compiled taps. {error}"
    else:
        yield verdict_of(*check_compiled_taps(client))

    drift = float(np.abs(logprobs() - before).max())
    yield verdict_of(
        drift < 1e-3, f"afterwards, the engine's log-probabilities have moved by {drift:.2g}."
    )
