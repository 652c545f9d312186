"""Seeing ``llm.chat`` render its messages, so that rows can carry their role and turn."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from lensvllm.engine.monkeypatch import wrap
from lensvllm.plan.roles import Conversation, align_roles, outline
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.request import Request

_RENDER = "_preprocess_chat_one"
_REMEMBERED_TEMPLATES = 256


class ChatWatch:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._templates: dict[str, bytes | None] = {}
        self._latest: tuple[Any, Callable[[Request], Request]] | None = None

    def install(self, undo: ExitStack, llm: Any) -> None:
        if hasattr(llm, _RENDER):
            wrap(undo, llm, _RENDER, self._render)

    def labeller(self, prompt_ids: list[int]) -> Callable[[Request], Request] | None:
        """What adds roles to this prompt's requests, if a chat has just rendered it."""
        latest, self._latest = self._latest, None
        return latest[1] if latest and latest[0] == prompt_ids else None

    def _render(self, original: Any, messages: Any, *args: Any, **options: Any) -> Any:
        conversation, marked = outline(messages, options.get("continue_final_message", False))
        template = None
        if marked is not None:
            key = repr((marked, args, options))
            if key not in self._templates:
                if len(self._templates) == _REMEMBERED_TEMPLATES:
                    self._templates.clear()
                self._templates[key] = self._template(partial(original, marked, *args, **options))
            template = self._templates[key]
        rendered = original(messages, *args, **options)
        label = partial(self._label, conversation, template)
        self._latest = rendered.get("prompt_token_ids"), label
        return rendered

    def _template(self, render: Callable[[], Any]) -> bytes | None:
        try:
            return b"".join(self._vocabulary.pieces(render()["prompt_token_ids"]))
        except Exception:
            # A template may reject the stand-in texts. The roles are then stored as unknown.
            return None

    def _label(self, conversation: Conversation, template: bytes | None, item: Request) -> Request:
        pieces = self._vocabulary.pieces(item.prompt_ids.tolist())
        roles, turns = align_roles(conversation, template, pieces, len(item.output_ids))
        return replace(item, roles=roles, turns=turns)
