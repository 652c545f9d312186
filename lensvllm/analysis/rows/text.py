"""Tokens as text that reads properly, even where a character is split across tokens."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from lensvllm.plan.vocabulary import Vocabulary

STRAY_BYTE = re.compile("[\udc80-\udcff]")
"""How ``character_spans`` writes a byte that is part of no character."""


def character_spans(
    vocabulary: Vocabulary, ids: Iterable[int]
) -> tuple[str, np.ndarray, np.ndarray]:
    """The tokens' text, and for each token the start and stop of the characters it has bytes of."""
    pieces = vocabulary.pieces(np.fromiter(ids, np.int64).tolist())
    text = b"".join(pieces).decode(errors="surrogateescape")
    points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, "right")
    widths[(points >= 0xDC80) & (points <= 0xDCFF)] = 1
    character_ends = widths.cumsum()
    edges = np.cumsum([0, *map(len, pieces)])
    starts = np.searchsorted(character_ends, edges[:-1], "right")
    stops = np.searchsorted(character_ends, edges[1:], "left") + 1
    return text, starts, np.where(np.diff(edges) > 0, stops, starts)


def display_texts(vocabulary: Vocabulary, ids: Iterable[int], *, repeat: bool = False) -> list[str]:
    """One string for each of a run of consecutive tokens.

    A split character goes to the token that completes it, so that the strings join to the text
    and some may be empty. With ``repeat``, every token shows each character that it has a part
    of, which suits axis labels. A byte that is part of no character shows as a ``\\x`` escape.

    >>> vocabulary = Vocabulary.from_pieces([b"caf\\xc3", b"\\xa9", b"!"])
    >>> display_texts(vocabulary, [0, 1, 2]), display_texts(vocabulary, [0, 1], repeat=True)
    (['caf', 'é', '!'], ['café', 'é'])
    """
    text, starts, stops = character_spans(vocabulary, ids)
    if not repeat:
        stops = np.append(starts[1:], len(text))[: len(starts)]
    return [printable(text[start:stop]) for start, stop in zip(starts, stops, strict=True)]


def in_context(
    vocabulary: Vocabulary, ids: np.ndarray, position: int, context: int
) -> tuple[str, str, str]:
    """The text before a token, its own whole characters, and the text after it."""
    # A character has at most four bytes, so three more tokens complete those at the edges.
    first = max(position - context - 3, 0)
    text, starts, stops = character_spans(vocabulary, ids[first : position + context + 4])
    at = position - first
    left, right = starts[max(at - context, 0)], stops[min(at + context, len(stops) - 1)]
    before, own, after = (
        text[left : starts[at]],
        text[starts[at] : stops[at]],
        text[stops[at] : right],
    )
    return printable(before), printable(own), printable(after)


def printable(text: str) -> str:
    return STRAY_BYTE.sub(lambda match: f"\\x{ord(match[0]) - 0xDC00:02x}", text)
