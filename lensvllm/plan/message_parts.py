"""Which of the assistant's text is reasoning, a tool call or the answer, by its delimiters."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from lensvllm.plan.vocabulary import Vocabulary, ids_with_text

REASONING, TOOL_CALL, ANSWER, NO_PART, UNKNOWN = (
    "reasoning",
    "tool_call",
    "answer",
    "none",
    "unknown",
)
PARTS = (REASONING, TOOL_CALL, ANSWER)

Pair = tuple[str, str]
"""What starts a part and what ends it. With no end, it lasts to the end of the message."""
Span = tuple[str, int, int]
"""A part, and its start and stop in bytes."""

REASONING_DELIMITERS: tuple[Pair, ...] = (
    ("<think>", "</think>"),
    ("<mm:think>", "</mm:think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
TOOL_DELIMITERS: tuple[Pair, ...] = (
    ("<tool_call>", "</tool_call>"),
    ("<tool_calls>", "</tool_calls>"),
    ("<function_calls>", "</function_calls>"),
    ("<minimax:tool_call>", "</minimax:tool_call>"),
    ("<seed:tool_call>", "</seed:tool_call>"),
    ("<|tool_call>", "<tool_call|>"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ("<|START_ACTION|>", "<|END_ACTION|>"),
    ("<\uff5ctool\u2581calls\u2581begin\uff5c>", "<\uff5ctool\u2581calls\u2581end\uff5c>"),
    *(
        (f"<\uff5cDSML\uff5c{name}>", f"</\uff5cDSML\uff5c{name}>")
        for name in ("function_calls", "tool_calls", " calls")
    ),
    ("[TOOL_CALLS]", ""),
    ("<|tool_call|>", ""),
)
# gpt-oss writes several messages in a row, each with a channel and perhaps a recipient.
_HARMONY = re.compile(rb"(?:<\|start\|>)?[^<]*<\|channel\|>.*?(?:<\|(?:end|call)\|>|\Z)", re.DOTALL)
_OTHER_DELIMITER = re.compile(rb"think|thought|reason|tool|function|channel", re.IGNORECASE)
_TAIL_TOKENS = 8


class Delimiters:
    """Those of one model. One that is no token counts only where text is unlikely to quote it."""

    def __init__(
        self, vocabulary: Vocabulary, parsed: Pair | None, shown: tuple[Pair, ...]
    ) -> None:
        def own(pairs: Sequence[Pair]) -> list[Pair]:
            return [p for p in pairs if p in (parsed, *shown) or ids_with_text(vocabulary, p[0])]

        every = [*filter(None, [parsed]), *REASONING_DELIMITERS]
        thoughts, calls = own(every), own(TOOL_DELIMITERS)
        self.knows_calls = bool(calls)
        self.starts, self.ends = (_any_of([pair[side] for pair in every]) for side in (0, 1))
        self.call_starts, self.call_ends = (_any_of([p[side] for p in calls]) for side in (0, 1))
        self._tail = re.compile(rb"(?:%b|%b)\s*\Z" % (self.starts, self.ends))
        forms = []
        for pair in every:
            (start, end), lead = map(_escaped, pair), b"" if pair in thoughts else rb"\A\s*"
            # As in vLLM's parsers, a call ends reasoning that is never closed.
            forms.append(rb"%b%b(?:.*?%b|.*?(?=%b|\Z))" % (lead, start, end, self.call_starts))
        for start, end in (map(_escaped, pair) for pair in thoughts):
            forms.append(rb"\A(?:(?!%b).)*?%b" % (start, end))
        call = [rb"%b.*?(?:%b|\Z)" % (_escaped(a), _any_of([b])) for a, b in calls] or [_NOTHING]
        pattern = rb"(?P<reasoning>%b)|(?P<tool_call>%b)" % (b"|".join(forms), b"|".join(call))
        self._parts = re.compile(pattern, re.DOTALL)
        known = b" ".join(text.encode() for pair in (*every, *TOOL_DELIMITERS) for text in pair)
        special = vocabulary.pieces(np.flatnonzero(vocabulary.special))
        others = [t.decode() for t in special if _OTHER_DELIMITER.search(t) and t not in known]
        self._others = re.compile(_any_of(others))

    def spans(self, text: bytes) -> Iterator[Span]:
        """Of one message, from its start. A later span takes the place of an earlier one."""
        yield ANSWER, 0, len(text)
        if _HARMONY.match(text):
            for message in _HARMONY.finditer(text):
                header = message[0].partition(b"<|message|>")[0]
                part = REASONING if b"analysis" in header else ANSWER
                yield TOOL_CALL if b"to=" in header else part, *message.span()
            return
        for found in self._parts.finditer(text):
            yield str(found.lastgroup), *found.span()

    def opening(self, prompt: bytes) -> bytes:
        """What a prompt's end has already written of the reply, such as ``<think>``."""
        found = self._tail.search(prompt, max(len(prompt) - 256, 0))
        return found[0] if found else b""

    def of_reply(self, opening: bytes, pieces: list[bytes], has_tools: bool) -> np.ndarray:
        """The part of each generated token."""
        text = opening + b"".join(pieces)
        spans = list(self.spans(text))
        parts = np.full(len(pieces), ANSWER, object)
        ends = len(opening) + np.cumsum([len(piece) for piece in pieces], dtype=int)
        rest = text
        for part, start, stop in reversed(spans[1:]):
            parts[tokens_within(ends, start, stop, len(opening))] = part
            rest = rest[:start] + rest[stop:]
        if not _HARMONY.match(text):
            may_call = not self.knows_calls or rest.lstrip().startswith((b"{", b"["))
            if (has_tools and may_call) or self._others.search(rest):
                parts[parts == ANSWER] = UNKNOWN
        return parts


def delimiters_of(
    vocabulary: Vocabulary, parsed: Pair | None = None, template: bytes = b""
) -> Delimiters:
    """``parsed`` is from the engine's reasoning parser, and ``template`` may show others."""
    shown = (p for p in (*REASONING_DELIMITERS, *TOOL_DELIMITERS) if p[0].encode() in template)
    return _delimiters(vocabulary, parsed, tuple(shown))


def parts_of_completion(
    vocabulary: Vocabulary, prompt_ids: np.ndarray, output_ids: np.ndarray
) -> np.ndarray | None:
    """For the output of a prompt that was no chat, if it or the prompt's end has a delimiter."""
    delimiters, pieces = delimiters_of(vocabulary), vocabulary.pieces(output_ids)
    opening = delimiters.opening(b"".join(vocabulary.pieces(prompt_ids[-_TAIL_TOKENS:])))
    if len(list(delimiters.spans(opening + b"".join(pieces)))) == 1:
        return None
    return delimiters.of_reply(opening, pieces, has_tools=False)


def tokens_within(ends: np.ndarray, start: int, stop: int, first: int = 0) -> slice:
    """The tokens that overlap some bytes. They lie from ``first`` on, and end at ``ends``.

    >>> tokens_within(np.array([2, 4, 6]), 3, 5)
    slice(1, 3, None)
    """
    if stop <= max(start, first):
        return slice(0)
    return slice(int(ends.searchsorted(start, "right")), int(ends.searchsorted(stop)) + 1)


_NOTHING = rb"(?!)"
_delimiters = lru_cache(8)(Delimiters)


def _escaped(text: str) -> bytes:
    return re.escape(text.encode())


def _any_of(texts: Sequence[str]) -> bytes:
    return b"(?:%b)" % (b"|".join(_escaped(text) for text in texts if text) or _NOTHING)
