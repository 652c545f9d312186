"""Serving vLLM's own API under each block's URL. This sits behind vLLM's check of the API key."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lensvllm.engine.api_server.cores import HOME
from lensvllm.engine.api_server.requests import current_call
from lensvllm.engine.server_messages import ROOT
from lensvllm.errors import LensError, UnsupportedError
from lensvllm.server.blocks import Blocks
from lensvllm.server.calls import BlockCall
from lensvllm.server.replies import Reply
from lensvllm.server.responses import error_response, limited_body

_PREFIX = f"{ROOT}/b/"
_RUNNING = {
    "/v1/chat/completions": None,
    "/v1/chat/completions/batch": "_",
    "/v1/completions": "-",
    "/v1/responses": "_",
    "/v1/messages": None,
    "/v1/embeddings": "-",
    "/pooling": "-",
    "/classify": "-",
}
"""The routes that run the model, and what parts a prompt's place from the id in each."""
_PASSING = re.compile(
    r"GET /(v1/models|health|version|tokenizer_info|v1/responses/[\w-]+)"
    r"|POST /(tokenize|detokenize|v1/messages/count_tokens)"
)
_REFUSED = {
    "use_beam_search": "beam search, which sends a new request for each beam at every step",
    "background": "a background response, which vLLM answers before it has run",
}


class BlockUrls:
    def __init__(self, app: ASGIApp, blocks: Callable[[], Blocks]) -> None:
        self._app, self._blocks = app, blocks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A connection's next request can inherit the context of its last one.
        current_call.set(None)
        root = scope.get("root_path", "")
        path = scope["path"].removeprefix(root) if scope["type"] == "http" else ""
        if not path.startswith(_PREFIX):
            is_running = path in _RUNNING
            await self._app(
                scope, partial(_without_options, receive, []) if is_running else receive, send
            )
            return
        name, slash, route = path.removeprefix(_PREFIX).partition("/")
        route, method = slash + route, scope["method"]
        inner = {**scope, "path": root + route, "raw_path": (root + route).encode()}
        if method == "POST" and route in _RUNNING:
            await self._run(name, route, inner, receive, send)
        elif _PASSING.fullmatch(f"{method} {route}"):
            await self._pass(name, inner, receive, send)
        else:
            routes = ", ".join(_RUNNING)
            error = UnsupportedError(f"A block's URL has no such route. POST to one of {routes}.")
            await error_response(error, 404)(scope, receive, send)

    async def _pass(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._blocks().cores.call(
                HOME, "about", key=name.partition(".")[0], is_running=True
            )
        except LensError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _run(self, name: str, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await limited_body(Request(scope, receive))
            call = await self._call(name, route, _fields(body))
        except LensError as error:
            await error_response(error)(scope, receive, send)
            return
        except ClientDisconnect:
            return
        unread, reply = [{"type": "http.request", "body": body}], Reply(call, send)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        current_call.set(call)
        try:
            await self._app(scope, again, reply.send)
        except Exception:
            # Not every one of vLLM's streams turns an error into an event.
            if not call.failure:
                raise
            await reply.refuse(call.failure)

    async def _call(self, name: str, route: str, fields: dict[str, Any]) -> BlockCall:
        blocks, (key, _, in_url) = self._blocks(), name.partition(".")
        plan = await blocks.plan(key)
        options = plan.offer.options_in_url(in_url)
        if fields.get("lensvllm") is not None:
            options = plan.offer.options(fields["lensvllm"], options)
        for field, what in _REFUSED.items():
            if fields.get(field):
                raise UnsupportedError(f"lensvllm cannot follow {what}. Leave out {field}.")
        known = blocks.model.vocabulary, blocks.settings.spool_bytes
        return BlockCall(key, plan, options, _RUNNING[route], *known)


async def _without_options(receive: Receive, pieces: list[bytes]) -> Message:
    """vLLM ignores a field that it does not know, and would give an unchanged answer."""
    message = await receive()
    pieces.append(message.get("body", b""))
    if not message.get("more_body"):
        body = b"".join(pieces)
        pieces.clear()
        if b'"lensvllm"' in body and _fields(body).get("lensvllm") is not None:
            raise HTTPException(
                400, "The field 'lensvllm' is for a block. Send this to the block's base_url."
            )
    return message


def _fields(body: bytes) -> dict[str, Any]:
    """As vLLM reads them. It answers for a body that has none."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
