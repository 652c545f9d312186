"""Reading a request's body within a limit, and answering with an error as OpenAI's API does."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import lensvllm
from lensvllm.engine.server_messages import MOST_BODY_BYTES, VERSION_HEADER, status_of
from lensvllm.errors import LensError, TooLargeError
from lensvllm.units import format_bytes


async def limited_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MOST_BODY_BYTES:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                break
        else:
            return bytes(body)
    raise TooLargeError(
        f"A block, or a request to one, is at most {format_bytes(MOST_BODY_BYTES)}. Send fewer "
        "prompts, directions or patched rows at a time."
    )


def error_response(error: LensError, status: int | None = None) -> Response:
    status = status or status_of(error)
    # It may quote half of a surrogate pair.
    message = str(error).encode(errors="backslashreplace").decode()
    body = {"message": message, "type": type(error).__name__, "param": None, "code": status}
    headers = {
        VERSION_HEADER: lensvllm.__version__,
        **({"retry-after": "1"} if status == 429 else {}),
    }
    return JSONResponse({"error": body}, status, headers)
