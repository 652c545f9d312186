"""A prompt's images, videos and sounds, and the rows that they fill."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np

TEXT = "text"
MODALITIES = (TEXT, "image", "video", "audio")


class Medium(TypedDict):
    modality: str
    hash: str
    spans: list[list[int]]
    """The start and stop of each run of positions whose embeddings it gives."""


def media_of(features: Iterable[Any] | None) -> list[Medium]:
    """From vLLM's ``mm_features``. The tokens that it puts between an image's parts are text."""
    return [
        Medium(
            modality=str(feature.modality),
            hash=str(feature.mm_hash or feature.identifier),
            spans=[[int(a), int(b) + 1] for a, b in feature.mm_position.extract_embeds_range()],
        )
        for feature in features or ()
    ]


def modalities(media: Iterable[Medium], length: int) -> np.ndarray:
    """
    >>> modalities([{"modality": "image", "hash": "", "spans": [[1, 3]]}], 4).tolist()
    ['text', 'image', 'image', 'text']
    """
    found = np.full(length, TEXT, object)
    for medium in media:
        for start, stop in medium["spans"]:
            found[start:stop] = medium["modality"]
    return found
