"""``lensvllm check URL``: prove a deployment from a notebook's side, with short requests."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import httpx
import numpy as np

from lensvllm.engine.client.server.client import ServerClient
from lensvllm.engine.server_messages import ROOT
from lensvllm.errors import LensWarning, ServerError, UnsupportedError
from lensvllm.interventions.classes import Steer
from lensvllm.recording.capture import capture
from lensvllm.trace import Trace

_PROMPT = "The lighthouse keeper climbed the stairs each evening."
_NEW_TOKENS = 6
_ROUNDING = {"float32": 1e-3, "float16": 0.03}
"""Of a median log-probability, or a row's relative error. Coarser types have ``_COARSE``."""
_COARSE = 0.15

Verdict = tuple[bool, str]


def check_server(url: str, api_key: str | None, reference: str | None) -> Iterator[Verdict]:
    """Whether each part passed, and a sentence about it."""
    server = _Server(url, api_key)
    parts: dict[str, Callable[[], Verdict]] = {
        "the rows, against the server's own log-probabilities": server.check_rows,
        "the rows, against Transformers": partial(server.check_reference, reference),
        "steering": server.check_steering,
        "the guards": server.check_guards,
    }
    for name, part in parts.items():
        try:
            with warnings.catch_warnings(action="ignore", category=LensWarning):
                verdict = part()
        except UnsupportedError as error:
            if part == server.check_steering:
                raise
            verdict = True, f"Not checked: {name}. {error}"
        yield verdict


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._client = client = ServerClient(url, api_key)
        self._facts, self._url, self._http = (
            client.facts,
            client.connection.url,
            client.connection.http,
        )
        self._capture = partial(capture, url, api_key=api_key, progress=False)
        model = self._facts.settings.model
        self._rounding = (
            _COARSE if model["quantization"] else _ROUNDING.get(model["dtype"], _COARSE)
        )
        tapped = (n for site, n in self._facts.compiled_places or () if site == "resid_post")
        self._layer = max((n or 0 for n in tapped), default=self._facts.layer_count - 1)

    def check_rows(self) -> Verdict:
        with self._capture(sites="next_logprob") as trace:
            answers = self._answers(trace.base_url)
        gaps = abs(trace.dataset["next_logprob"] - np.concatenate(answers)).compute()
        error = float(gaps.groupby("generated").median().max())
        return verdict_of(
            error < self._rounding,
            f"the last layer's rows give the server's own log-probabilities within {error:.2g}, "
            f"on {len(answers)} engine{'s' * (len(answers) > 1)}.",
        )

    def check_reference(self, reference: str | None) -> Verdict:
        if reference is None or not self._facts.settings.generates:
            raise UnsupportedError("For a model that generates, name one with --reference.")
        from lensvllm.experiments.check import check_sites

        def run(**options: Any) -> tuple[Trace, np.ndarray]:
            with self._capture(**options) as trace:
                return trace, np.concatenate(self._answers(trace.base_url))

        result = check_sites(self._facts, run, reference)
        return result.ok, result.summary

    def check_steering(self) -> Verdict:
        """A layer's rows do not depend on what was added to its earlier ones."""
        record = partial(self._capture, sites="resid_post", layers=self._layer)
        alone = self._answers(f"{self._url}/v1")
        with record() as plain:
            self._answers(plain.base_url)
        rows = plain.dataset["resid_post"].to_numpy()
        signs = np.random.default_rng(0).choice([-1.0, 1.0], rows.shape[-1])
        vector = signs * np.median(rows.std(-1))
        with record(interventions={"x": Steer(self._layer, vector / 2)}) as moved:
            steered = self._answers(moved.base_url_with(interventions={"x": 2}))
            beside = self._answers(f"{self._url}/v1")
        gaps = np.linalg.norm(moved.dataset["resid_post"].to_numpy() - rows - vector, axis=-1)
        by_part = (
            gaps[plain.dataset["generated"] == g] for g in set(plain.dataset["generated"].values)
        )
        error = max(np.median(part) for part in by_part) / np.linalg.norm(vector)
        change, drift = (np.median(np.abs(np.subtract(one, alone))) for one in (steered, beside))
        speed = (
            "eagerly, which slows every user" if moved.steps["eager"].any() else "in compiled code"
        )
        return verdict_of(
            bool(error < self._rounding and drift <= min(self._rounding, change / 4) and change),
            f"steering layer {self._layer} is off by {error:.2g}. It moves the block's answers by "
            f"{change:.2g}, and another user's by {drift:.2g}. It ran {speed}.",
        )

    def check_guards(self) -> Verdict:
        with self._capture(sites="resid_post", layers=self._layer) as trace:
            key = trace.base_url.split("/")[-2]
            without_secret = self._post(f"{self._url}{ROOT}/blocks/{key}/stop").status_code
        closed = self._post(*self._request(trace.base_url)).status_code
        without_key = self._post(f"{self._url}{ROOT}/tokens", None, {"authorization": "Bearer ?"})
        is_open = without_key.status_code != 401
        return verdict_of(
            (without_secret, closed) == (403, 410),
            f"a block gives {without_secret} without its secret, and {closed} once it has ended. "
            + ("The server has no API key, so anyone" if is_open else "Only holders of the API key")
            + " can open one.",
        )

    def _answers(self, base_url: str) -> list[np.ndarray]:
        """From each engine: the log-probabilities of fixed tokens, or an embedding."""
        found = []
        for rank in range(self._client.reply.engines):
            reply = self._post(*self._request(base_url), {"x-data-parallel-rank": str(rank)})
            if reply.status_code != 200:
                raise ServerError(f"The server refuses a request: {reply.text:.500}")
            if self._facts.settings.generates:
                found.append(np.array(reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]))
            else:
                found.append(np.ravel(reply.json()["data"][0]["data"]))
        return found

    def _request(self, base_url: str) -> tuple[str, dict[str, Any]]:
        if not self._facts.settings.generates:
            return f"{base_url.removesuffix('/v1')}/pooling", {"input": _PROMPT}
        forced = {"allowed_token_ids": [self._facts.vocabulary_size // 8], "ignore_eos": True}
        asked = {"max_tokens": _NEW_TOKENS, "temperature": 0, "echo": True, "logprobs": 0}
        return f"{base_url}/completions", {"prompt": _PROMPT, **asked, **forced}

    def _post(self, url: str, body: Any = None, headers: Any = None) -> httpx.Response:
        try:
            return self._http.post(url, json=body, headers=headers, timeout=300)
        except httpx.RequestError as error:
            raise ServerError(
                f"The server at {self._url} has stopped answering ({error})."
            ) from None


def verdict_of(passed: bool, sentence: str) -> Verdict:
    return passed, f"{'Passed' if passed else 'FAILED'}: {sentence}"
