"""The routes that notebooks call. Their bodies are the ``server_messages``."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec import DecodeError, msgpack
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

import lensvllm
from lensvllm.engine import server_messages as messages
from lensvllm.errors import AccessError, LensError, UnsupportedError, UsageError
from lensvllm.server.blocks import Blocks
from lensvllm.server.responses import error_response, limited_body

_OF_A_BLOCK: dict[str, type | None] = {
    "lease": None,
    "load_weights": messages.WeightsPiece,
    "sync": messages.Cursor,
    "read": messages.Piece,
    "unembed": messages.Unembed,
    "weights_changed": None,
    "stop": None,
    "discard": None,
}
"""The methods of ``Blocks`` that need the block's secret, and the message that each takes."""

Handler = Callable[[Blocks, Request], Awaitable[Any]]


def routes(blocks: Callable[[], Blocks]) -> list[Route]:
    handlers: dict[tuple[str, str], Handler] = {
        ("GET", "model"): _model,
        ("GET", "vocabulary"): _vocabulary,
        ("POST", "tokens"): _tokens,
        ("POST", "blocks"): _open,
        **{("POST", f"blocks/{{key}}/{name}"): partial(_of_a_block, name) for name in _OF_A_BLOCK},
    }
    return [
        Route(f"{messages.ROOT}/{path}", partial(_answer, blocks, handler), methods=[method])
        for (method, path), handler in handlers.items()
    ]


async def _answer(blocks: Callable[[], Blocks], handler: Handler, request: Request) -> Response:
    try:
        own = lensvllm.__version__
        if request.headers.get(messages.VERSION_HEADER, own) != own:
            raise UnsupportedError(
                f"The server has lensvllm {own}, and the notebook needs the same. Run: pip install "
                f"lensvllm=={own}"
            )
        result = await handler(blocks(), request)
    except LensError as error:
        return error_response(error)
    except ClientDisconnect:
        return Response(status_code=400)
    body = result if isinstance(result, bytes) else msgpack.encode(result)
    return Response(body, media_type="application/octet-stream")


async def _model(blocks: Blocks, request: Request) -> bytes:
    with blocks.counted(None):
        return (await blocks.model.current()).reply


async def _vocabulary(blocks: Blocks, request: Request) -> bytes:
    return blocks.model.vocabulary_reply


async def _tokens(blocks: Blocks, request: Request) -> list[int]:
    return blocks.model.encode((await _message(request, messages.Text)).text)


async def _open(blocks: Blocks, request: Request) -> messages.BlockReply:
    spec = await _message(request, messages.BlockSpec)
    with blocks.counted(None):
        return await blocks.open(spec)


async def _of_a_block(name: str, blocks: Blocks, request: Request) -> Any:
    key, kind = request.path_params["key"], _OF_A_BLOCK[name]
    if not (await blocks.plan(key)).has_secret(request.headers.get(messages.SECRET_HEADER, "")):
        raise AccessError("Only the notebook that opened a block can read or end it.")
    given = [await _message(request, kind)] if kind else []
    with blocks.counted(key):
        return await getattr(blocks, name)(key, *given)


async def _message(request: Request, kind: Any) -> Any:
    body = await limited_body(request)
    try:
        return await asyncio.to_thread(msgpack.decode, body, type=kind)
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(
            f"The body is not a {kind.__name__} in MessagePack ({error}). These routes are for "
            "lensvllm.capture and lensvllm.intervene to call."
        ) from None
