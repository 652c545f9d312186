"""The parameters of a model, and the FLOPs and bytes of some work, by component."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.cost.architecture import Architecture
from lensvllm.cost.parts import RoutedExperts, Weight
from lensvllm.cost.precision import Precision
from lensvllm.cost.work import Work
from lensvllm.errors import UsageError

ByComponent = dict[str, Any]


def expected_experts(layer: RoutedExperts, rows: Any, already: Any = 0) -> Any:
    """How many experts are in use once so many more rows have each chosen at random."""
    return layer.count - (layer.count - already) * (1 - layer.top_k / layer.count) ** rows


@dataclass(frozen=True)
class CostModel:
    """Every figure is one device's, of ``ranks`` that share the model by tensor parallelism."""

    model: Architecture
    precision: Precision
    ranks: int = 1

    def __post_init__(self) -> None:
        if not self._fits(self.ranks):
            fits = filter(self._fits, range(1, 129))
            raise UsageError(
                f"tensor_parallel={self.ranks} does not fit this model's heads "
                f"({self.model.summary}). Give one of {', '.join(map(str, fits))}."
            )

    def parameters(self, active: bool = False) -> ByComponent:
        """With ``active``, without the experts that a token does not visit."""
        return self._held(active, lambda weight: weight.matrix + weight.vector)

    def weight_bytes(self) -> ByComponent:
        return self._held(False, self._bytes)

    def cache_bytes(self, positions: int) -> float:
        """What a request with so many rows holds in the KV cache, besides its ``state_bytes``."""
        return self.precision.cache_bytes * sum(
            min(positions, self.model.window or positions if layer.slides else positions)
            * layer.cached
            * self._share(layer.cache_pieces)
            for layer in self.model.attention
            if layer.owns_cache
        )

    @property
    def state_bytes(self) -> float:
        """What a request of any length holds in the recurrent layers."""
        plain, layers = self.precision.plain_bytes, self.model.recurrences
        sizes = (
            one.state * (4 if one.is_float32 else plain) + one.window * plain for one in layers
        )
        return sum(sizes) / self.ranks

    def flops(self, work: Work) -> ByComponent:
        model, products = self.model, defaultdict[str, Any](float)
        for weight in model.weights:
            products[weight.component] += weight.matrix * self._share(weight.pieces)
        for experts in model.experts.values():
            products["experts"] += experts.top_k * experts.each.matrix / self.ranks
        products["recurrence"] += sum(layer.products for layer in model.recurrences) / self.ranks
        products = defaultdict(float, {name: n * work.tokens for name, n in products.items()})
        for layer, count in Counter(model.attention).items():
            width = np.where(work.is_decode, layer.decode_width, layer.width) / self.ranks
            pairs = work.window_attended if layer.slides else work.attended
            products["attention"] += count * width * pairs
        products["head"] = self._head.matrix / self.ranks * work.sampled
        return {name: 2 * count for name, count in products.items()}

    def bytes(self, work: Work, experts_read: Mapping[int, Any]) -> ByComponent:
        """``experts_read`` has, for each MoE layer, the experts in use, summed over the passes."""
        model, precision, moved = self.model, self.precision, defaultdict[str, Any](float)
        for weight in model.weights:
            moved[weight.component] += self._bytes(weight) * self._share(weight.pieces)
        moved = defaultdict(float, {name: size * work.passes for name, size in moved.items()})
        for number, experts in model.experts.items():
            moved["experts"] += self._bytes(experts.each) / self.ranks * experts_read[number]
        for layer, count in Counter(model.attention).items():
            size = layer.cached * precision.cache_bytes * self._share(layer.cache_pieces)
            read = work.window_context if layer.slides else work.context
            moved["attention"] += count * size * (read + layer.owns_cache * work.tokens)
        row = model.hidden * precision.plain_bytes
        moved["embedding"] = row * (1 / self.ranks + bool(model.positions)) * work.tokens
        others = sum(width for _, width in model.tables) * precision.plain_bytes / self.ranks
        moved["embedding"] += others * work.tokens
        moved["recurrence"] += 2 * self.state_bytes * work.requests
        moved["head"] = self._bytes(self._head) / self.ranks * work.passes * (work.sampled > 0)
        return dict(moved)

    @property
    def _head(self) -> Weight:
        return Weight("head", self.model.vocabulary * self.model.hidden)

    def _held(self, active: bool, measure: Any) -> ByComponent:
        model, held = self.model, defaultdict[str, float](float)
        tables = [
            Weight("embedding", self._head.matrix),
            Weight("embedding", model.positions * model.hidden, pieces=1),
            *(Weight("embedding", rows * width) for rows, width in model.tables),
        ]
        for weight in (*tables, *model.weights, *([] if model.tied else [self._head])):
            held[weight.component] += measure(weight) * self._share(weight.pieces)
        for experts in model.experts.values():
            count = experts.top_k if active else experts.count
            held["experts"] += count * measure(experts.each) / self.ranks
        return dict(held)

    def _bytes(self, weight: Weight) -> float:
        matrix = weight.matrix * self.precision.matrix_bytes(weight.component)
        return matrix + weight.vector * self.precision.plain_bytes

    def _fits(self, ranks: int) -> bool:
        caches = {layer.cache_pieces for layer in self.model.attention}
        return not (self.model.heads % ranks or any(n % ranks and ranks % n for n in caches))

    def _share(self, pieces: int | None) -> float:
        return 1 / min(self.ranks, pieces or self.ranks)
