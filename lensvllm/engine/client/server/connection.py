"""Calling a server's lensvllm routes over HTTP, through short breaks of the network."""

from __future__ import annotations

import math
import time
import weakref
from contextlib import suppress
from typing import Any

import httpx
from msgspec import DecodeError, msgpack

import lensvllm
from lensvllm.engine.rpc import worker_error
from lensvllm.engine.server_messages import ROOT, VERSION_HEADER
from lensvllm.errors import AccessError, LensError, ServerError, UsageError, WrongTypeError
from lensvllm.plan.arguments import short, valid_text

_CONNECT_SECONDS, _ANSWER_SECONDS, _RETRY_SECONDS = 10.0, 300.0, 0.2
_RETRIED_STATUSES = (429, 502, 503, 504)
"""The statuses of a busy server, and of a proxy that cannot reach it."""


class ServerLostError(ServerError):
    """It has not answered for as long as the caller would wait."""


class Connection:
    """Threads may share it."""

    def __init__(self, url: str, api_key: Any) -> None:
        self.url = _server_url(url)
        headers = {VERSION_HEADER: lensvllm.__version__}
        if api_key is not None:
            headers["authorization"] = f"Bearer {_checked_key(api_key)}"
        # vLLM closes a connection that has been idle for 5 seconds.
        self.http = httpx.Client(headers=headers, limits=httpx.Limits(keepalive_expiry=2))
        weakref.finalize(self, self.http.close)

    def call(
        self,
        method: str,
        route: str,
        message: Any = None,
        kind: Any = Any,
        *,
        headers: dict[str, str] | None = None,
        patience: float = 0.0,
        timeout: float = _ANSWER_SECONDS,
    ) -> Any:
        """The reply, as a ``kind``. A call that fails is repeated for ``patience`` seconds."""
        options: dict[str, Any] = {
            "content": None if message is None else msgpack.encode(message),
            "headers": headers,
            "timeout": httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
        }
        deadline: float | None = None
        while True:
            try:
                reply = self.http.request(method, f"{self.url}{ROOT}/{route}", **options)
                is_late = time.monotonic() >= (deadline or math.inf)
                # A server that is still busy says why.
                if (
                    reply.status_code not in _RETRIED_STATUSES
                    or not patience
                    or (is_late and _is_ours(reply))
                ):
                    return self._decoded(reply, kind)
                problem = f"status {reply.status_code}"
            except httpx.RequestError as error:
                problem = f"{type(error).__name__}: {error}"
                is_late = time.monotonic() >= (deadline or math.inf)
            deadline = deadline or time.monotonic() + patience
            if is_late or not patience:
                during = f" for {patience:g} seconds" if patience else ""
                raise ServerLostError(
                    f"The server at {self.url} has not answered{during} ({problem}). Check that "
                    "it is running, and that this machine can reach it."
                )
            time.sleep(_RETRY_SECONDS)

    def _decoded(self, reply: httpx.Response, kind: Any) -> Any:
        if reply.status_code == 200:
            with suppress(DecodeError):
                return reply.content if kind is bytes else msgpack.decode(reply.content, type=kind)
        raise self._refusal(reply)

    def _refusal(self, reply: httpx.Response) -> LensError:
        if reply.status_code == 401:
            return AccessError(
                f"The server at {self.url} needs its API key. Pass the one that it was started "
                "with, as api_key=."
            )
        if _is_ours(reply):
            error = reply.json()["error"]
            report = {"error": error["message"], "kind": error["type"], "traceback": ""}
            return worker_error(report, "The server")
        return ServerError(
            f"{self.url} does not answer as a server with lensvllm does: it gave status "
            f"{reply.status_code} and {short(reply.text)}. Check the URL. Start the server with "
            "lensvllm serve, or with VLLM_PLUGINS=lensvllm vllm serve, without the Rust front end."
        )


def _is_ours(reply: httpx.Response) -> bool:
    """Whether this is an error of lensvllm's routes, and not of vLLM or of a proxy."""
    return VERSION_HEADER in reply.headers and reply.is_error


def _server_url(given: str) -> str:
    """
    >>> _server_url("http://host:8000/v1/"), _server_url("https://host/llama")
    ('http://host:8000', 'https://host/llama')
    """
    text = valid_text(given, "The server's URL").strip().rstrip("/")
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.userinfo:
        raise UsageError("The server's URL has a user name or password. Pass api_key= instead.")
    if not url.host or "?" in text or "#" in text or (url.port or 0) not in range(1 << 16):
        raise UsageError(f"{short(given)} is not a server's URL. Give one like 'http://host:8000'.")
    if f"{ROOT}/" in url.path:
        raise UsageError(
            "This URL is a block's, and blocks cannot be nested. Give the server's own: "
            f"{text.partition(ROOT)[0]}."
        )
    return text.removesuffix("/v1")


def _checked_key(api_key: Any) -> str:
    """The messages do not quote it."""
    if not isinstance(api_key, str):
        raise WrongTypeError(f"api_key must be text, not a {type(api_key).__name__}.")
    if not (key := api_key.strip()) or not (key.isascii() and key.isprintable()):
        raise UsageError("api_key must be one line of ASCII. For a server without one, give None.")
    return key
