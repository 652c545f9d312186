"""How an attention layer turns its queries and keys into a pattern."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class AttentionRule:
    """One layer's rule. A trace keeps them in its attribute ``attention``, by layer number."""

    scale: float
    window: int | None = None
    """A token sees this many positions, its own included."""
    soft_cap: float | None = None
    sinks: list[float] | None = None
    """For each head, a score that takes part in the softmax and belongs to no position."""
    problem: str | None = None
    """Why ``q`` and ``k`` do not give this layer's pattern, if they do not."""

    def pattern(self, q: np.ndarray, k: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """(head, query, key), for queries at ``positions`` and the keys of positions 0 onwards.

        ``q`` is (query, head, head_dim) and ``k`` is (key, kv_head, head_dim).

        >>> q = k = np.ones((2, 1, 4))
        >>> AttentionRule(scale=0.5).pattern(q, k, np.arange(2)).tolist()
        [[[1.0, 0.0], [0.5, 0.5]]]
        """
        keys = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
        scores = q.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * self.scale
        if self.soft_cap:
            scores = np.tanh(scores / self.soft_cap) * self.soft_cap
        distance = np.asarray(positions)[:, None] - np.arange(len(k))
        scores[:, (distance < 0) | (distance >= (self.window or len(k)))] = -np.inf
        sinks = np.array(self.sinks or [-np.inf], scores.dtype)[:, None, None]
        peak = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - peak)
        return weights / (weights.sum(-1, keepdims=True) + np.exp(sinks - peak))
