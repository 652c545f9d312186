"""How an MoE layer turns its gate's logits into experts and weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.vectors import as_array, shape_of

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
UNKNOWN = "unknown"
MASKED = -16384.0
"""The logit of an expert that ``MaskExperts`` forbids. Every floating-point type holds it."""


@dataclass(frozen=True)
class RoutingRule:
    """One layer's rule. Its methods take arrays whose last axis is the expert.

    >>> ids, weights = RoutingRule(experts=4, top_k=2).choose(np.log([[1.0, 3.0, 0.5, 0.1]]))
    >>> ids.tolist(), weights.round(2).tolist()
    ([[1, 0]], [[0.75, 0.25]])
    """

    experts: int
    top_k: int
    scoring: str = "softmax"
    """One of ``SCORINGS``, or ``UNKNOWN`` where no rule here reproduces the model's choices."""
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    bias: tuple[float, ...] | None = None
    """Added to the scores to choose experts, but not to weigh them."""
    recomputed: bool = False
    """A fused kernel routes internally, so the recorded ids come from vLLM's router run again."""

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """The scores from which weights are taken."""
        logits = self._logits(logits)
        if self.scoring == "softmax":
            shifted = np.exp(logits - logits.max(-1, keepdims=True))
            return shifted / shifted.sum(-1, keepdims=True)
        if self.scoring == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
        if self.scoring == "sqrtsoftplus":
            return np.sqrt(np.logaddexp(0, logits))
        raise UnsupportedError(f"There is no formula for scoring={self.scoring!r}.")

    @staticmethod
    def is_masked(logits: Any) -> Any:
        if not hasattr(logits, "detach"):
            # A tensor stays on its device, and an array of floats keeps its labels.
            is_floats = getattr(getattr(logits, "dtype", None), "kind", "") == "f"
            logits = logits if is_floats else as_array(logits, "logits", np.float64, finite=False)
        # A later bias may have moved it a little.
        return logits < MASKED / 2

    def ranking(self, logits: np.ndarray) -> np.ndarray:
        """What the top k are taken of: scores plus bias, and -inf in the groups left out."""
        ranking = self.scores(logits)
        if self.bias is not None:
            ranking = np.where(self.is_masked(logits), MASKED, ranking + np.asarray(self.bias))
        if self.top_groups >= self.groups:
            return ranking
        grouped = ranking.reshape(*ranking.shape[:-1], self.groups, self.experts // self.groups)
        # A biased router rates a group by its best two experts, an unbiased one by its best.
        rating = np.sort(grouped, -1)[..., -1 if self.bias is None else -2 :].sum(-1)
        place = np.argsort(np.argsort(-rating, -1, kind="stable"), -1)
        return np.where(place[..., None] < self.top_groups, grouped, -np.inf).reshape(ranking.shape)

    def weights(self, logits: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The mixing weights of the given experts."""
        scores, shape = self.scores(logits), shape_of(ids, "ids")
        ids = np.asarray(ids if len(shape) == scores.ndim else 0.0)
        if (
            ids.dtype.kind not in "iu"
            or any(n not in (1, own) for n, own in zip(shape[:-1], scores.shape, strict=False))
            or ((ids < 0) | (ids >= self.experts)).any()
        ):
            raise UsageError(
                f"ids must be experts from 0 to {self.experts - 1}, of shape "
                f"{(*scores.shape[:-1], 'slot')}, to go with these logits."
            )
        weights = np.take_along_axis(scores, ids, -1)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdims=True)
        return weights * self.scale

    def choose(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Expert ids and their weights, in the stored order."""
        ids = np.argsort(-self.ranking(logits), -1, kind="stable")[..., : self.top_k]
        return heaviest_first(ids, self.weights(logits, ids))

    def _logits(self, given: Any) -> np.ndarray:
        if (shape := shape_of(given, "logits"))[-1:] != (self.experts,):
            raise UsageError(
                f"logits has shape {shape}, and its last axis must be the {self.experts} experts."
            )
        return as_array(given, "logits", np.float64, finite=False)

    def __str__(self) -> str:
        parts = [f"top {self.top_k} of {self.experts} by {self.scoring} scores"]
        if self.bias is not None:
            parts.append("with a correction bias")
        if self.top_groups < self.groups:
            parts.append(f"within the best {self.top_groups} of {self.groups} groups")
        if self.renormalize and self.scoring != UNKNOWN:
            parts.append("renormalized")
        if self.scale != 1:
            parts.append(f"scaled by {self.scale:g}")
        if self.recomputed:
            parts.append("ids recomputed outside a fused kernel")
        return ", ".join(parts)


def heaviest_first(ids: np.ndarray, weights: np.ndarray, *others: np.ndarray) -> tuple[Any, ...]:
    """Order each token's experts by falling weight, and ties by id."""
    order = np.lexsort((ids, -weights), axis=-1)
    return tuple(np.take_along_axis(values, order, -1) for values in (ids, weights, *others))
