"""Which chat message each token of a rendered prompt belongs to.

Searching the prompt for a message's text would find "user" in the template's own words. So the
chat is rendered once more with a marker for each text, which shows what the template adds.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lensvllm.plan.vocabulary import Vocabulary

TEMPLATE, UNKNOWN = "template", "unknown"
REMEMBERED_TEMPLATES = 256
_MARKER = re.compile(rb"lensvllmtext(\d+)end")


@dataclass(frozen=True)
class Conversation:
    roles: list[str]
    texts: list[tuple[int, str]]
    """Each text with its message's number. A message may have several parts."""
    continues: bool
    """The model continues the last message instead of starting a new one."""


def outline(messages: Any, continues: bool) -> tuple[Conversation, list[dict[str, Any]] | None]:
    """The conversation, and its messages with markers for texts unless some part is no text."""
    conversation = Conversation([], [], continues)

    def mark(text: str) -> str:
        # Templates treat an empty text in their own ways, and it has no tokens to label.
        if not text.strip():
            return text
        conversation.texts.append((len(conversation.roles) - 1, text))
        return f"lensvllmtext{len(conversation.texts) - 1}end"

    marked, only_text = [], True
    for message in messages:
        if not isinstance(message, dict):
            return conversation, None
        conversation.roles.append(str(message.get("role", UNKNOWN)))
        content = message.get("content")
        if isinstance(content, str):
            message = {**message, "content": mark(content)}
        elif isinstance(content, list) and all(_is_text(part) for part in content):
            message = {**message, "content": [{**p, "text": mark(p["text"])} for p in content]}
        elif content is not None:
            only_text = False
        marked.append(message)
    return conversation, marked if only_text else None


def roles_of(
    vocabulary: Vocabulary,
    conversation: Conversation,
    template: bytes | None,
    prompt_ids: np.ndarray,
    output_length: int,
) -> dict[str, np.ndarray]:
    """The ``roles`` and ``turns`` of a ``Request``."""
    roles, turns = align_roles(conversation, template, vocabulary.pieces(prompt_ids), output_length)
    return {"roles": roles, "turns": turns}


def roles_from_ids(
    vocabulary: Vocabulary, conversation: Conversation, template_ids: list[int] | None
) -> Callable[[np.ndarray, int], dict[str, Any]]:
    """``roles_of`` for one chat, whose template is given as tokens."""
    template = b"".join(vocabulary.pieces(template_ids)) if template_ids else None
    return partial(roles_of, vocabulary, conversation, template)


def align_roles(
    conversation: Conversation, template: bytes | None, pieces: list[bytes], output_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """The role and turn of every token of prompt plus output. ``pieces`` is the prompt."""
    count = len(pieces)
    roles = np.full(count + output_length, UNKNOWN, object)
    turns = np.full(count + output_length, -1, np.int32)
    continues = conversation.continues and conversation.roles
    roles[count:] = conversation.roles[-1] if continues else "assistant"
    turns[count:] = len(conversation.roles) - bool(continues)
    spans = None if template is None else _find_texts(conversation, template, b"".join(pieces))
    if spans is not None:
        roles[:count] = TEMPLATE
        lengths = np.array([len(piece) for piece in pieces])
        ends = lengths.cumsum()
        for turn, start, end in spans:
            inside = np.flatnonzero((ends > start) & (ends - lengths < end))
            roles[inside], turns[inside] = conversation.roles[turn], turn
    return roles, turns


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _find_texts(
    conversation: Conversation, template: bytes, prompt: bytes
) -> list[tuple[int, int, int]] | None:
    first, *rest = _MARKER.split(template)
    if not prompt.startswith(first):
        return None
    spans, start = [], len(first)
    for number, following in zip(rest[::2], rest[1::2], strict=True):
        turn, text = conversation.texts[int(number)]
        end = _end_of_text(text, following, prompt, start)
        if end is None:
            return None
        spans.append((turn, start, end))
        start = end + len(following)
    return spans if start == len(prompt) else None


def _end_of_text(text: str, following: bytes, prompt: bytes, start: int) -> int | None:
    for form in (text, unicodedata.normalize("NFC", text)):
        for written in (form, form.strip(), form.rstrip(), form.lstrip()):
            data = written.encode(errors="replace")
            if prompt.startswith(data + following, start):
                return start + len(data)
    # The template changed the text, as by dropping reasoning. What follows must then mark its end.
    if following.strip() and following not in text.encode(errors="replace"):
        end = prompt.find(following, start)
        return end if end >= 0 else None
    return None
