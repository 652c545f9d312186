"""A prompt's images, videos and sounds, and the rows that they fill."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import Any, NotRequired, TypedDict

import numpy as np

from lensvllm.plan.tokens import shared_start

TEXT = "text"
MODALITIES = (TEXT, "image", "video", "audio")

Change = tuple[int, int, list[int]]
"""A start and a stop in a prompt, and the tokens that stood there before vLLM expanded it."""


class Tile(TypedDict):
    """A grid of an image's rows, which follow each other line by line."""

    lines: int
    columns: int
    box: list[float]
    """Its left, top, right and bottom edge, as shares of the image's width and height."""


class Medium(TypedDict):
    modality: str
    hash: str
    spans: list[list[int]]
    """The start and stop of each run of positions whose embeddings it gives."""
    replaced: NotRequired[list[Change]]
    size: NotRequired[list[int]]
    tiles: NotRequired[list[Tile]]
    options: NotRequired[dict[str, Any]]
    """Those of the model's processor."""


def modalities(media: Iterable[Medium], length: int) -> np.ndarray:
    """
    >>> modalities([{"modality": "image", "hash": "", "spans": [[1, 3]]}], 4).tolist()
    ['text', 'image', 'image', 'text']
    """
    found = np.full(length, TEXT, object)
    for medium in media:
        found[positions_of(medium)] = medium["modality"]
    return found


def positions_of(medium: Medium) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(*span) for span in medium["spans"])])


def expansion(given: list[int], expanded: list[int], ranges: list[range]) -> list[Change]:
    """How a processor changed a prompt, whose items fill these ``ranges`` of the result.

    >>> expansion([5, 9, 6], [1, 5, 9, 9, 9, 6], [range(2, 5)])
    [(0, 1, []), (2, 5, [9])]
    """
    kept, ids = np.ones(len(expanded), bool), np.array(expanded)
    for some in ranges:
        kept[some.start + 1 : some.stop], ids[some.start] = False, -1
    starts, short = [*np.flatnonzero(kept).tolist(), len(expanded)], ids[kept].tolist()
    # Matching takes the square of the length, and most of a long prompt lies at its ends.
    head = shared_start(given, short)
    tail = shared_start(given[head:][::-1], short[head:][::-1])
    old, new = given[head : len(given) - tail], short[head : len(short) - tail]
    return [
        (starts[head + start], starts[head + stop], old[first:end])
        for kind, first, end, start, stop in SequenceMatcher(None, old, new, False).get_opcodes()
        if kind != "equal"
    ]


def unexpanded(ids: np.ndarray, media: Sequence[Medium]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that the processor was given, and where each of ``ids`` is among them, or -1."""
    parts, places, at, count = [], np.full(len(ids), -1), 0, 0
    changes = [change for medium in media for change in medium.get("replaced", ())]
    for start, stop, before in [*changes, (len(ids), len(ids), [])]:
        places[at:start] = count + np.arange(start - at)
        parts += [ids[at:start], np.array(before, ids.dtype)]
        at, count = stop, count + start - at + len(before)
    return np.concatenate(parts), places
