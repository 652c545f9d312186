"""Seeing ``llm.chat`` render its messages, so that rows can carry their role and turn."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lensvllm.engine.monkeypatch import wrap
from lensvllm.plan.chat_roles import REMEMBERED_TEMPLATES, Conversation, outline
from lensvllm.plan.vocabulary import Vocabulary

_RENDER = "_preprocess_chat_one"


Chat = tuple[Conversation, bytes | None]
"""A conversation, and what its template renders around stand-ins for the messages."""


class ChatRoles:
    def __init__(self, llm: Any, vocabulary: Vocabulary, undo: ExitStack) -> None:
        self._vocabulary = vocabulary
        self._templates: dict[str, bytes | None] = {}
        self._latest: tuple[Any, Chat] | None = None
        if hasattr(llm, _RENDER):
            wrap(undo, llm, _RENDER, self._render)

    def take(self, prompt_ids: list[int]) -> Chat | None:
        """The chat that has just been rendered, if it gave this prompt."""
        latest, self._latest = self._latest, None
        return latest[1] if latest and latest[0] == prompt_ids else None

    def _render(self, original: Any, messages: Any, *args: Any, **options: Any) -> Any:
        conversation, marked = outline(messages, options.get("continue_final_message", False))
        template = None
        if marked is not None:
            key = repr((marked, args, options))
            if key not in self._templates:
                if len(self._templates) == REMEMBERED_TEMPLATES:
                    self._templates.clear()
                self._templates[key] = self._template(partial(original, marked, *args, **options))
            template = self._templates[key]
        rendered = original(messages, *args, **options)
        self._latest = rendered.get("prompt_token_ids"), (conversation, template)
        return rendered

    def _template(self, render: Callable[[], Any]) -> bytes | None:
        try:
            return b"".join(self._vocabulary.pieces(render()["prompt_token_ids"]))
        except Exception:
            # A template may reject the stand-in texts. The roles are then stored as unknown.
            return None
