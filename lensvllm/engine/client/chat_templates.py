"""Seeing vLLM render chats, so that rows can carry their role, turn and part."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import Any

from lensvllm.plan.conversation import Chat, Conversation, outline

Rendered = list[tuple[list[int] | None, Chat]]
"""Each chat, after its prompt's ids."""

_REMEMBERED = 256


class ChatTemplates:
    """Its two ``render`` methods wrap those of the engine's renderer.

    The marked messages are only rendered and tokenized. Processing them as a prompt would change
    vLLM's cache of images, which the engine mirrors.
    """

    def __init__(self, engine: Any) -> None:
        self._renderer, self._known = engine.renderer, dict[bytes, list[int] | None]()
        config = engine.vllm_config
        stops = config.model_config.try_get_generation_config().get("eos_token_id") or []
        stops = [*(stops if isinstance(stops, list) else [stops])]
        if (tokenizer := self._renderer.tokenizer) is not None:
            stops.append(tokenizer.eos_token_id)
        self._facts: dict[str, Any] = {"stops": [stop for stop in stops if stop is not None]}
        if (parser := config.reasoning_config) and parser.enabled:
            ends = parser.reasoning_start_token_ids, parser.natural_reasoning_end_token_ids
            self._facts["reasoning"] = tuple(tokenizer.decode(ids).strip() for ids in ends)

    def render(
        self, original: Any, chats: Any, params: Any, tok_params: Any = None, **kwargs: Any
    ) -> tuple[Any, Rendered]:
        outlines, renderer, templates = self._outlines(chats, params), self._renderer, []
        result = original(chats, params, tok_params, **kwargs)
        for _, marked in outlines:
            if (key := self._key(marked, params, tok_params)) not in self._known:
                ids = None
                # A template may reject the markers. The roles are then stored as unknown.
                with suppress(Exception):
                    prompt = renderer.render_messages(marked, params)[1]
                    how = tok_params or renderer.default_chat_tok_params
                    ids = list(renderer.tokenize_prompt(prompt, how)["prompt_token_ids"])
                self._remember(key, ids)
            templates.append(self._known[key])
        return result, _paired(result, outlines, templates)

    async def render_async(
        self, original: Any, chats: Any, params: Any, tok_params: Any = None, **kwargs: Any
    ) -> tuple[Any, Rendered]:
        outlines, renderer, templates = self._outlines(chats, params), self._renderer, []
        result = await original(chats, params, tok_params, **kwargs)
        for _, marked in outlines:
            if (key := self._key(marked, params, tok_params)) not in self._known:
                ids = None
                with suppress(Exception):
                    prompt = (await renderer.render_messages_async(marked, params))[1]
                    how = tok_params or renderer.default_chat_tok_params
                    ids = list(
                        (await renderer.tokenize_prompt_async(prompt, how))["prompt_token_ids"]
                    )
                self._remember(key, ids)
            templates.append(self._known[key])
        return result, _paired(result, outlines, templates)

    def _outlines(self, chats: Any, params: Any) -> list[tuple[Conversation, Any]]:
        options = params.chat_template_kwargs
        facts = {"continues": bool(options.get("continue_final_message"))} | self._facts
        return [outline(chat, has_tools=bool(options.get("tools")), **facts) for chat in chats]

    def _key(self, marked: Any, *params: Any) -> bytes:
        if marked is None:
            self._known[b""] = None
            return b""
        return hashlib.sha256(ascii((marked, params)).encode()).digest()

    def _remember(self, key: bytes, ids: list[int] | None) -> None:
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        self._known[key] = ids


def chat_of(rendered: Rendered, prompt_ids: list[int]) -> Chat | None:
    return next((chat for ids, chat in rendered if ids == prompt_ids), None)


def _paired(result: Any, outlines: list[Any], templates: list[list[int] | None]) -> Rendered:
    return [
        (prompt.get("prompt_token_ids"), Chat(conversation, template))
        for prompt, (conversation, _), template in zip(result[1], outlines, templates, strict=True)
    ]
