"""Seeing an API server render chats, so that rows can carry their role and turn."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from lensvllm.plan.chat_roles import REMEMBERED_TEMPLATES, Conversation, outline


@dataclass(frozen=True)
class Rendered:
    prompt_ids: list[int] | None
    conversation: Conversation
    template_ids: list[int] | None
    """What the template renders around stand-ins for the messages."""


class ChatTemplates:
    def __init__(self) -> None:
        self._known: dict[bytes, list[int] | None] = {}

    async def render(
        self, original: Any, chats: Any, params: Any, *args: Any, **kwargs: Any
    ) -> tuple[Any, list[Rendered]]:
        """The result of vLLM's ``render_chat_async``, and what is needed of each of its chats."""
        continues = bool(params.chat_template_kwargs.get("continue_final_message"))
        outlines = [outline(messages, continues) for messages in chats]
        result, found = await original(chats, params, *args, **kwargs), []
        for (conversation, marked), prompt in zip(outlines, result[1], strict=True):
            template = marked and await self._template(original, marked, params, *args)
            found.append(Rendered(prompt.get("prompt_token_ids"), conversation, template or None))
        return result, found

    async def _template(self, original: Any, marked: Any, *args: Any) -> Any:
        key = hashlib.sha256(ascii((marked, args)).encode()).digest()
        if key in self._known:
            return self._known[key]
        try:
            ids = list((await original([marked], *args))[1][0]["prompt_token_ids"])
        except Exception:
            # A template may reject the stand-in texts. The roles are then stored as unknown.
            ids = None
        if len(self._known) >= REMEMBERED_TEMPLATES:
            self._known.clear()
        self._known[key] = ids
        return ids
