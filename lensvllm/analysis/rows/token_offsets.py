"""Finding which characters of a prompt or output each of its tokens came from."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

import numpy as np

from lensvllm.analysis.rows.text import STRAY_BYTE, character_spans
from lensvllm.plan.vocabulary import Vocabulary

_BLANKS = re.compile(r"\s*")


class Alignment(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray
    """Like ``starts``, for each token. They are equal for a token that is not in the text."""
    reach: int
    """How many of the text's characters, from its start, the tokens account for."""


def align(vocabulary: Vocabulary, ids: np.ndarray, text: str) -> Alignment:
    """Walk the tokens along the text, for as long as they spell it.

    Tokenizers add special tokens and spaces and normalize Unicode, and an output loses its
    special tokens and its stop string. Any other difference ends the walk: nothing is guessed.
    """
    spelled, starts, stops = character_spans(vocabulary, ids)
    if spelled == text:
        return Alignment(starts, stops, len(text))
    special = vocabulary.is_special(ids)
    found, cursor = np.zeros((2, len(ids)), np.int64), 0
    # Tokens that share a character are matched as one.
    firsts = np.flatnonzero(starts >= np.append(0, stops[:-1])[: len(ids)]).tolist()
    for first, end in zip(firsts, [*firsts[1:], len(ids)], strict=False):
        piece = spelled[starts[first] : stops[end - 1]]
        if special[first]:
            # Of a doubled BOS, the first is the one that the tokenizer added.
            is_added = first == 0 and spelled.startswith(piece * 2) > text.startswith(piece * 2)
            at = cursor if text.startswith(piece, cursor) else _after_blanks(text, cursor)
            if text.startswith(piece, at) and not is_added:
                found[:, first], cursor = (at, at + len(piece)), at + len(piece)
            continue
        place = _find(piece, text, cursor)
        if place is None:
            break
        start, stop, shift = place
        if shift is None:
            found[:, first:end] = [[start], [stop]]
        else:
            own = np.stack([starts[first:end], stops[first:end]]) - starts[first]
            found[:, first:end] = np.clip(own + start - shift, start, stop)
        cursor = stop
    return Alignment(found[0], found[1], cursor)


def _find(piece: str, text: str, cursor: int) -> tuple[int, int, int | None] | None:
    """The piece's start and stop in the text, and how many of its first characters are not there.

    That last number is ``None`` where the characters do not correspond one to one.
    """
    shifts = (0, 1) if piece.startswith(" ") else (0,)
    for start in (cursor, _after_blanks(text, cursor)):
        for shift in shifts:
            rest = piece[shift:]
            ahead = text[start : start + len(rest)]
            # Equal, or the text ends inside the piece, as it does at a stop string.
            if rest.startswith(ahead):
                return start, start + len(ahead), shift
            if (stop := _equivalent_end(rest, text, start)) is not None:
                return start, stop, None
    return None


def _equivalent_end(piece: str, text: str, start: int) -> int | None:
    if STRAY_BYTE.search(piece):
        pattern = "\ufffd*".join(map(re.escape, STRAY_BYTE.split(piece)))
        match = re.compile(pattern).match(text, start)
        return match.end() if match else None
    for stop in range(start + 1, min(start + 4 * len(piece), len(text)) + 1):
        if piece in (unicodedata.normalize(form, text[start:stop]) for form in ("NFC", "NFKC")):
            return stop
    return None


def _after_blanks(text: str, cursor: int) -> int:
    match = _BLANKS.match(text, cursor)
    return match.end() if match else cursor
