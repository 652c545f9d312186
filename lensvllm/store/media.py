"""Whether a stored request held an image, a video or a sound."""

from __future__ import annotations

import re

import numpy as np

from lensvllm.plan.arguments import is_integer
from lensvllm.store.snapshot import Snapshot

_PLACEHOLDER = re.compile(r"(image|img|video|vision|audio)\w*_token_(id|index)")


def has_media(snapshot: Snapshot, request: int) -> bool:
    # From the store, since a label may have the column's name.
    place = int(snapshot.all_requests.index.searchsorted(request))
    (media,) = snapshot.stored.read("requests/media", (slice(place, place + 1),))
    if media:
        return bool(media != "[]")
    # Release 0.1.0 kept only the token ids.
    config = (snapshot.attributes.get("config") or {}).items()
    tokens = [token for name, token in config if _PLACEHOLDER.fullmatch(name) and is_integer(token)]
    prompt = snapshot.token_ids(request)[: snapshot.all_requests.at[request, "prompt_tokens"]]
    return bool(np.isin(prompt, tokens).any())
