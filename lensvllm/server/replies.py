"""Passing vLLM's reply to a block's call on to its client, or a refusal in its place."""

from __future__ import annotations

from typing import Any

import msgspec
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Send

from lensvllm.errors import LensError, UnsupportedError
from lensvllm.server.calls import BlockCall
from lensvllm.server.responses import error_response

_EVENT = b"data: {"


class Reply:
    """vLLM starts a stream before the engine has its request, so the start is held until then."""

    def __init__(self, call: BlockCall, send: Send) -> None:
        self._call, self._send = call, send
        self._start: Message = {}
        self._body = b""
        self._has_started = self._is_refused = False

    async def send(self, message: Message) -> None:
        call = self._call
        if self._is_refused:
            return
        if message["type"] == "http.response.start":
            self._start = message
            return
        self._body += message.get("body", b"")
        is_last = not message.get("more_body")
        if not self._has_started and (refusal := self._refusal(is_last)):
            await self.refuse(refusal)
            return
        has_scores = call.scores is not None and call.ended == call.admitted and not call.failure
        if not is_last and (not call.admitted or has_scores):
            return
        if has_scores and self._start["status"] == 200:
            self._add_scores({"scores": call.scores})
        if not self._has_started:
            self._has_started = True
            await self._send(self._start)
        body, self._body = self._body, b""
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def refuse(self, error: LensError) -> None:
        """A stream that has started gets an error event, which OpenAI's client raises."""
        response, was_refused, self._is_refused = error_response(error), self._is_refused, True
        if was_refused:
            return
        body = b"data: %b\n\n" % bytes(response.body) if self._has_started else response.body
        if not self._has_started:
            start = {"status": response.status_code, "headers": response.raw_headers}
            await self._send({"type": "http.response.start", **start})
        await self._send({"type": "http.response.body", "body": body})

    def _refusal(self, is_last: bool) -> LensError | None:
        call = self._call
        if call.failure or not is_last or self._start["status"] != 200:
            return call.failure
        # vLLM refuses a stream with an event, under status 200.
        if not call.admitted and not (self._is_stream and b'"error"' in self._body):
            return UnsupportedError(
                "vLLM answered this call by a way that lensvllm does not see, so nothing was "
                "recorded or changed. Send a plain request."
            )
        if call.scores is not None and not (self._is_stream or self._has_type("json")):
            return UnsupportedError("Scores need a reply in JSON. Change its encoding_format.")
        return None

    @property
    def _is_stream(self) -> bool:
        return self._has_type("event-stream")

    def _has_type(self, name: str) -> bool:
        return name in Headers(raw=self._start["headers"]).get("content-type", "")

    def _add_scores(self, field: Any) -> None:
        """To the reply's object, or to that of the stream's last event."""
        body, is_stream = self._body, self._is_stream
        end = len(body)
        if is_stream:
            if (start := body.rfind(b"\n" + _EVENT) + 1) == 0 and not body.startswith(_EVENT):
                return
            end = body.index(b"\n", start)
        end = body.rindex(b"}", 0, end)
        self._body = b'%b,"lensvllm":%b%b' % (body[:end], msgspec.json.encode(field), body[end:])
        if not is_stream:
            MutableHeaders(scope=self._start)["content-length"] = str(len(self._body))
