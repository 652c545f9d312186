"""The images, videos and sounds of stored requests."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

import numpy as np

from lensvllm.plan.arguments import is_integer
from lensvllm.plan.media import Medium
from lensvllm.store.schema import THUMBNAILS
from lensvllm.store.snapshot import Snapshot

_READ_AT_ONCE = 1024
_PLACEHOLDER = re.compile(r"(image|img|video|vision|audio)\w*_token_(id|index)")


def read_media(snapshot: Snapshot, requests: Sequence[int]) -> list[list[Medium] | None]:
    """``None`` for a request of release 0.1.0 that had some: it kept only the token ids."""
    config = (snapshot.attributes.get("config") or {}).items()
    tokens = [token for name, token in config if _PLACEHOLDER.fullmatch(name) and is_integer(token)]

    def unknown(request: int) -> list[Medium] | None:
        length = snapshot.all_requests.at[request, "prompt_tokens"]
        return (
            None if tokens and np.isin(snapshot.token_ids(request)[:length], tokens).any() else []
        )

    # From the store, since a label may have the column's name.
    texts = _read(snapshot, "requests/media", requests)
    return [json.loads(t) if t else unknown(n) for n, t in zip(requests, texts, strict=True)]


def each_thumbnail(snapshot: Snapshot, requests: Sequence[int]) -> Iterator[list[str]]:
    """For each request, and each of its media, a data URL or an empty text."""
    for start in range(0, len(requests), _READ_AT_ONCE):
        for text in _read(snapshot, THUMBNAILS, requests[start : start + _READ_AT_ONCE]):
            yield json.loads(text or "[]")


def _read(snapshot: Snapshot, path: str, requests: Sequence[int]) -> list[str]:
    places = snapshot.all_requests.index.searchsorted(np.asarray(requests, np.int64))
    return list(snapshot.stored.read(path, (places,)))
