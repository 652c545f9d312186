"""The client's side of reading vectors as tokens through the model's head."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lensvllm.engine.client.connect import AnyClient
from lensvllm.engine.client.server.client import ServerClient
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.protocol import pack, unpack
from lensvllm.engine.server_messages import most_vectors

_PIECE_BYTES = 8 << 20


def read_out(
    client: AnyClient,
    facts: ModelFacts,
    vectors: np.ndarray,
    targets: np.ndarray,
    candidates: int,
    logit_tokens: Sequence[int] = (),
    norm: bool = True,
) -> dict[str, np.ndarray]:
    """What ``worker/unembed.py`` finds of (..., hidden) vectors with a token id each, or -1."""
    shape = vectors.shape[:-1]
    vectors, targets = vectors.reshape(-1, facts.hidden), np.broadcast_to(targets, shape).ravel()
    options = {"candidates": candidates, "logit_tokens": list(logit_tokens), "norm": norm}
    count, parts = max(_PIECE_BYTES // (4 * facts.hidden), 1), []
    if isinstance(client, ServerClient):
        count = most_vectors(facts, candidates + len(logit_tokens))
    for start in range(0, len(vectors), count):
        piece = vectors[start : start + count] / np.float32(facts.stream_scale if norm else 1)
        given = {"vectors": pack(piece), "targets": pack(targets[start : start + count])}
        (reply,) = filter(None, client.ask("unembed", **given, **options))
        parts.append({name: unpack(values) for name, values in reply.items()})
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: values.reshape(shape + values.shape[1:]) for name, values in joined.items()}


def divergence(
    client: AnyClient, facts: ModelFacts, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """KL(first, second) between the predictions of each pair of last streams."""
    count, parts = max(_PIECE_BYTES // (8 * facts.hidden), 1), []
    for start in range(0, len(first), count):
        own, other = (
            pack(one[start : start + count] / np.float32(facts.stream_scale))
            for one in (first, second)
        )
        (reply,) = filter(None, client.ask("divergence", first=own, second=other))
        parts.append(unpack(reply))
    return np.concatenate(parts)
