"""Which chat message, and which part of it, each token of a rendered prompt belongs to."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lensvllm.plan.conversation import MARKER, Chat, Conversation, Text
from lensvllm.plan.media import Medium, unexpanded
from lensvllm.plan.message_parts import (
    NO_PART,
    REASONING,
    TOOL_CALL,
    UNKNOWN,
    Delimiters,
    delimiters_of,
    tokens_within,
)
from lensvllm.plan.vocabulary import Vocabulary

TEMPLATE, ASSISTANT = "template", "assistant"
_HEADER = re.compile(rb"\s*(?:assistant|model)?\s*")
_LONGEST_DELIMITER = 256


@dataclass(frozen=True)
class _Found:
    text: Text
    start: int
    stop: int


def chat_labels(
    vocabulary: Vocabulary,
    chat: Chat,
    prompt_ids: np.ndarray,
    output_ids: np.ndarray,
    media: Sequence[Medium] = (),
) -> dict[str, Any]:
    """The ``roles``, ``turns`` and ``parts`` of a ``Request``, for prompt plus output."""
    conversation, count = chat.conversation, len(prompt_ids)
    ids, places = unexpanded(prompt_ids, media)
    template = b"".join(vocabulary.pieces(chat.template_ids or ()))
    prompt = _Prompt(vocabulary, conversation, ids, template)
    turns = np.full(count + len(output_ids), -1, np.int32)
    roles, parts = (np.full(len(turns), UNKNOWN, object) for _ in range(2))
    continues = conversation.continues and bool(conversation.roles)
    turns[count:] = last = len(conversation.roles) - continues
    opening = prompt.delimiters.opening(prompt.bytes)
    if (texts := _find_texts(conversation, template, prompt.bytes)) is not None:
        # One more, for the tokens that vLLM has put in.
        own_turns, own_parts = np.full(len(ids) + 1, -1), np.full(len(ids) + 1, NO_PART, object)
        for turn, part, start, stop in prompt.spans(texts):
            tokens = tokens_within(prompt.ends, start, stop)
            own_turns[tokens], own_parts[tokens] = turn, part
        turns[:count], parts[:count] = own_turns[places], own_parts[places]
        if len(media) == len(conversation.images):
            for medium, turn in zip(media, conversation.images, strict=True):
                for start, stop in medium["spans"]:
                    turns[start:stop] = turn
        roles[:count] = np.array([*conversation.roles, TEMPLATE], object)[turns[:count]]
        if len(begun := np.flatnonzero(own_turns == last)):
            opening = b"".join(vocabulary.pieces(ids[begun[0] :]))
    roles[count:] = role = conversation.roles[-1] if continues else ASSISTANT
    pieces = vocabulary.pieces(output_ids)
    reply = prompt.delimiters.of_reply(opening, pieces, conversation.has_tools)
    parts[count:] = reply if role == ASSISTANT else NO_PART
    return {"roles": roles, "turns": turns, "parts": parts}


class _Prompt:
    def __init__(
        self, vocabulary: Vocabulary, conversation: Conversation, ids: np.ndarray, template: bytes
    ) -> None:
        pieces, self._roles = vocabulary.pieces(ids), conversation.roles
        lengths = np.array([len(piece) for piece in pieces], int)
        self.bytes, self.ends = b"".join(pieces), lengths.cumsum()
        self.delimiters: Delimiters = delimiters_of(vocabulary, conversation.reasoning, template)
        self._special = np.stack([self.ends - lengths, self.ends])[:, vocabulary.is_special(ids)]
        self._stops = (self.ends - lengths)[np.isin(ids, conversation.stops)]

    def spans(self, texts: list[_Found]) -> Iterator[tuple[int, str, int, int]]:
        """Turns and parts, by bytes. A later span takes the place of an earlier one."""
        last_turn, last_stop = -1, 0
        for found in self._with_whole_calls(texts):
            text, start, stop = found.text, found.start, found.stop
            if self._roles[text.turn] != ASSISTANT:
                yield text.turn, NO_PART, start, stop
                continue
            if text.part == REASONING:
                start, stop = self._with_delimiters(start, stop)
            elif self.bytes.endswith(lead := text.lead.encode(), 0, start):
                start -= len(lead)
            if last_turn == text.turn and not self.bytes[last_stop:start].strip():
                start = min(start, last_stop)
            if text.part:
                yield text.turn, text.part, start, stop
            else:
                for part, first, end in self.delimiters.spans(self.bytes[start:stop]):
                    yield text.turn, part, start + first, start + end
            last_turn, last_stop = text.turn, stop

    def _with_delimiters(self, start: int, stop: int) -> tuple[int, int]:
        """Gemma 4 writes "thought" after its delimiter."""
        opening = re.compile(rb"%b(?:thought)?\s*\Z" % self.delimiters.starts)
        before = opening.search(self.bytes, max(start - _LONGEST_DELIMITER, 0), start)
        after = re.compile(rb"\s*%b" % self.delimiters.ends).match(self.bytes, stop)
        return before.start() if before else start, after.end() if after else stop

    def _with_whole_calls(self, texts: list[_Found]) -> list[_Found]:
        """Only the functions' names are marked. A tool's reply may repeat them."""
        kept: list[_Found] = []
        named = set()
        for found in texts:
            if found.text.part != TOOL_CALL:
                kept.append(found)
            elif id(found.text) not in named:
                named.add(id(found.text))
                before = kept[-1].text if kept else None
                if before and (before.turn, before.part) == (found.text.turn, TOOL_CALL):
                    found = replace(kept.pop(), stop=found.stop)
                kept.append(found)
        for place, found in enumerate(kept):
            if found.text.part == TOOL_CALL:
                low = kept[place - 1].stop if place else 0
                high = kept[place + 1].start if place + 1 < len(kept) else len(self.bytes)
                start, stop = self._call_start(low, found.start), self._call_stop(found.stop, high)
                kept[place] = replace(found, start=start, stop=stop)
        return kept

    def _call_start(self, low: int, name: int) -> int:
        """At a delimiter, or else after the header of the message."""
        low = int(self._stops[self._stops < name].max(initial=low))
        if found := re.compile(self.delimiters.call_starts).search(self.bytes, low, name):
            return found.start()
        ends = self._special[1]
        header = _HEADER.match(self.bytes, int(ends[ends <= name].max(initial=low)), name)
        return header.end() if header else name

    def _call_stop(self, name: int, high: int) -> int:
        """At a delimiter, or else where the model would stop."""
        stop = int(self._stops[self._stops >= name].min(initial=high))
        if ends := list(re.compile(self.delimiters.call_ends).finditer(self.bytes, name, stop)):
            return ends[-1].end()
        starts = self._special[0]
        return stop if stop < high else int(starts[starts >= name].min(initial=high))


def _find_texts(conversation: Conversation, template: bytes, prompt: bytes) -> list[_Found] | None:
    first, *rest = MARKER.split(template)
    if not prompt.startswith(first):
        return None
    found, start = [], len(first)
    for number, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
        if number >= len(conversation.texts):
            return None
        text = conversation.texts[number]
        end = _end_of_text(text.text, following, prompt, start)
        if end is None:
            return None
        found.append(_Found(text, start, end))
        start = end + len(following)
    return found if start == len(prompt) else None


def _end_of_text(text: str, following: bytes, prompt: bytes, start: int) -> int | None:
    for form in (text, unicodedata.normalize("NFC", text)):
        for written in (form, form.strip(), form.rstrip(), form.lstrip()):
            data = written.encode(errors="replace")
            if prompt.startswith(data + following, start):
                return start + len(data)
    # The template changed the text, as by quoting it. What follows must then mark its end.
    if following.strip() and following not in text.encode(errors="replace"):
        end = prompt.find(following, start)
        return end if end >= 0 else None
    return None
