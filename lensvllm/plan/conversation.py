"""A chat's texts, and the same chat with a marker in the place of each.

Searching a prompt for a message's text would find "user" in the template's own words. So the chat
is rendered once more with the markers, which shows what the template adds.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lensvllm.plan.message_parts import REASONING, REASONING_DELIMITERS, TOOL_CALL, UNKNOWN, Pair

MARKER = re.compile(rb"lensvllmtext(\d+)end")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_IMAGE_KEYS = {"image_url", "image_pil"}


@dataclass(frozen=True)
class Text:
    turn: int
    text: str
    part: str = ""
    """Known for reasoning, and for the name of a function that is called."""
    lead: str = ""
    """Empty reasoning that its message has before it."""


@dataclass(frozen=True)
class Conversation:
    roles: list[str] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    images: list[int] = field(default_factory=list)
    """The turn of each."""
    continues: bool = False
    """The model continues the last message instead of starting a new one."""
    has_tools: bool = False
    stops: list[int] = field(default_factory=list)
    """The tokens that end what the model writes."""
    reasoning: Pair | None = None
    """The delimiters of the engine's reasoning parser."""


@dataclass(frozen=True)
class Chat:
    conversation: Conversation
    template_ids: list[int] | None
    """What the template renders around the markers."""


def outline(messages: Any, **facts: Any) -> tuple[Conversation, list[dict[str, Any]] | None]:
    """The conversation, and its marked messages, unless some part is neither text nor image."""
    marking = _Marking(Conversation(**facts))
    if not all(isinstance(message, dict) for message in messages):
        return marking.conversation, None
    marked = [marking.message(message) for message in messages]
    return marking.conversation, marked if marking.is_whole else None


class _Marking:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation, self.is_whole = conversation, True
        self._call_ids: dict[str, str] = {}

    def message(self, given: dict[str, Any]) -> dict[str, Any]:
        self.conversation.roles.append(str(given.get("role", UNKNOWN)))
        marked, content = dict(given), given.get("content")
        for key in _REASONING_KEYS:
            if isinstance(given.get(key), str):
                marked[key] = self._mark(given[key], REASONING)
        if isinstance(content, list | tuple):
            marked["content"] = [self._part(part) for part in content]
        elif content is not None:
            marked["content"] = self._part(content)
        if isinstance(calls := given.get("tool_calls"), list | tuple):
            marked["tool_calls"] = [self._call(call) for call in calls]
        elif isinstance(calls, Iterable):
            # Reading it would leave nothing for vLLM.
            self.is_whole = False
        if (answered := str(given.get("tool_call_id"))) in self._call_ids:
            marked["tool_call_id"] = self._call_ids[answered]
        return marked

    def _part(self, part: Any) -> Any:
        if isinstance(part, str):
            return self._content(part)
        if isinstance(part, Mapping):
            if isinstance(part.get("text"), str):
                return {**part, "text": self._content(part["text"])}
            if isinstance(part.get("thinking"), str):
                return {**part, "thinking": self._mark(part["thinking"], REASONING)}
            if _IMAGE_KEYS & part.keys():
                # vLLM loads nothing for an image that has only an id.
                self.conversation.images.append(len(self.conversation.roles) - 1)
                return {"type": "image_pil", "image_pil": None, "uuid": "lensvllm"}
        self.is_whole = False
        return part

    def _content(self, text: str) -> str:
        """A template may look for reasoning in the text, so its delimiters stay."""
        pairs = (*filter(None, [self.conversation.reasoning]), *REASONING_DELIMITERS)
        for start, end in pairs if self.conversation.roles[-1] == "assistant" else ():
            before, found, answer = text.partition(end)
            if found:
                thought = before.lstrip().removeprefix(start).strip()
                lead, rest = text[: len(text) - len(answer.lstrip())], answer.lstrip()
                if not thought:
                    return lead + self._mark(rest, lead=lead.lstrip())
                head, _, tail = before.rpartition(thought)
                marked = head + self._mark(thought, REASONING) + tail + lead[len(before) :]
                return marked + self._mark(rest)
        return self._mark(text)

    def _call(self, call: Any) -> Any:
        function = call.get("function") if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
            return call
        marker = self._mark(name, TOOL_CALL)
        marked = {**call, "function": {**function, "name": marker}}
        # Kimi's template writes the id alone, which holds the name.
        if isinstance(given := call.get("id"), str) and given.startswith(f"functions.{name}:"):
            marked["id"] = self._call_ids[given] = f"functions.{marker}{given[10 + len(name) :]}"
        return marked

    def _mark(self, text: str, part: str = "", lead: str = "") -> str:
        # Templates treat an empty text in their own ways, and it has no tokens to label.
        if not text.strip():
            return text
        texts = self.conversation.texts
        texts.append(Text(len(self.conversation.roles) - 1, text, part, lead))
        return f"lensvllmtext{len(texts) - 1}end"
