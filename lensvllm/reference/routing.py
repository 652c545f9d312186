"""The routing sites of a Transformers model."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from lensvllm.plan.sites import ROUTER
from lensvllm.reference.hooks import Call, once, unsupported, watch


class Routers:
    def __init__(self, model: Any, layers: list[Any], hooks: ExitStack) -> None:
        self._model = model
        self._calls = {
            number: (watch(block[0], hooks), watch(block[1], hooks), expert_count(block[1]))
            for number, layer in enumerate(layers)
            if (block := _moe_block(model, layer))
        }

    def sites(self, tokens: int) -> dict[str, np.ndarray]:
        """Nothing for a dense model."""
        model = self._model
        routed = [
            _routing(model, once(model, gate), once(model, experts), count, tokens)
            for gate, experts, count in self._calls.values()
        ]
        if not routed:
            return {}
        sites = {name: np.stack([one[i] for one in routed], 1) for i, name in enumerate(ROUTER)}
        return sites | {"moe_layer": np.array(list(self._calls))}


def expert_count(module: Any) -> int:
    """How many experts a module holds, as stacked matrices or as a list of MLPs. Else 0."""
    from torch import nn

    if isinstance(module, nn.ModuleList):
        return len(module)
    # Transformers stacks each projection of all experts; a convolution has only one such tensor.
    stacked = [len(p) for p in module.parameters(recurse=False) if p.ndim == 3]
    return stacked[0] if len(stacked) > 1 and len(set(stacked)) == 1 else 0


def _moe_block(model: Any, layer: Any) -> tuple[Any, Any] | None:
    """A layer's (gate, experts): siblings, the gate's one matrix having a row for each expert."""
    found = []
    for parent in layer.modules():
        for experts in parent.children():
            if count := expert_count(experts):
                gates = [
                    child
                    for child in parent.children()
                    if [len(p) for p in child.parameters() if p.ndim > 1] == [count]
                ]
                found.append((gates, experts))
    if not found:
        return None
    if len(found) > 1 or len(found[0][0]) != 1:
        raise unsupported(model, "a layer does not have one set of experts with one gate")
    (gate,), experts = found[0]
    # A gate around a linear layer may return probabilities; the layer gives the raw scores.
    linear = [child for child in gate.children() if getattr(child, "out_features", None)]
    return (linear or [gate])[0], experts


def _routing(
    model: Any, gate: Call, experts: Call, count: int, tokens: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One layer's raw scores, and the ids and weights that its experts were handed."""
    ids = [a for a in experts.inputs[1:] if a.dtype.kind == "i" and a.shape[:-1] == (tokens,)]
    floats = [a for a in experts.inputs[1:] if a.dtype.kind == "f"]
    if not ids and (sparse := _sparse_weights(gate, count, tokens)):
        gate = Call([], [a for a in gate.outputs if a is not sparse[0]])
        ids, floats = [sparse[1]], [np.take_along_axis(*sparse, 1)]
    if len(ids) != 1 or [a.shape for a in floats] != [ids[0].shape]:
        raise unsupported(model, "its experts are not handed one set of ids and weights")
    scores = [a for a in gate.outputs if a.dtype.kind == "f" and a.size == tokens * count]
    # When every expert is used, the weights have the scores' shape.
    scores = [a for a in scores if not np.array_equal(a, floats[0])]
    if len(scores) != 1:
        raise unsupported(model, "its gate does not return one raw score for each expert")
    order = np.lexsort((ids[0], -floats[0]))
    return (
        scores[0].reshape(tokens, count),
        np.take_along_axis(ids[0], order, 1),
        np.take_along_axis(floats[0], order, 1),
    )


def _sparse_weights(gate: Call, count: int, tokens: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Llama 4 runs every expert, with weights that are 0 but for the chosen. Those and the ids."""
    for weights in (a for a in gate.outputs if a.shape == (tokens, count)):
        used = np.count_nonzero(weights, axis=1)
        if (used == used[0]).all() and 0 < used[0] < count:
            return weights, weights.nonzero()[1].reshape(tokens, -1)
    return None
