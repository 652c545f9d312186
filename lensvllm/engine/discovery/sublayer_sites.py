"""Learning from one real forward pass what happens inside each decoder layer.

What attention and the MLP add to the stream are those outputs of the layer's children, times one
of its multipliers, that turn the layer's input into its output. Names play no part.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import combinations, product
from typing import Any

import numpy as np
import torch
from torch import nn

from lensvllm.engine.discovery.attention import attention_findings
from lensvllm.engine.discovery.structure import (
    ModelStructure,
    as_items,
    flat_rows,
    given_items,
    is_linear,
    sketch,
)
from lensvllm.engine.protocol import Point
from lensvllm.engine.taps import ModuleTap, Tap, TapGuard

_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
_MOST_MULTIPLIERS = 5

Tensors = dict[Any, torch.Tensor]
Term = tuple[list[int], float]
"""Tensors, by their place in a list, and what their sum is multiplied by."""


@dataclass
class _Call:
    name: str
    inputs: Tensors
    outputs: Tensors = field(default_factory=dict)


class LayerSiteFinder:
    """Each layer is judged as it ends, so that only one layer's tensors are held."""

    def __init__(self, structure: ModelStructure, guard: TapGuard) -> None:
        self.findings: dict[int, dict[str, Any]] = {}
        """By layer: for each site a point or the reason for none, and the attention rule."""
        self._structure, self._guard = structure, guard
        self._names = {module: name for name, module in structure.modules.items()}
        self._open: list[_Call] = []
        self._inputs: Tensors = {}
        self._children: list[tuple[int, _Call]] = []
        self._linears: list[tuple[int, _Call]] = []
        self._mixers: list[tuple[int, _Call]] = []

    def taps(self) -> Iterator[Tap]:
        guarded, structure = self._guard.guarded, self._structure
        for number, layer in structure.layers.items():
            yield ModuleTap(
                layer, guarded(self._begin_layer), guarded(partial(self._end_layer, number))
            )
            for child in layer.children():
                yield ModuleTap(child, *self._notes(child, self._children))
            for linear in filter(is_linear, layer.modules()):
                yield ModuleTap(linear, *self._notes(linear, self._linears))
        for mixer in structure.mixers:
            yield ModuleTap(mixer, *self._notes(mixer, self._mixers))

    def _notes(self, module: nn.Module, calls: list[tuple[int, _Call]]) -> tuple[Any, Any]:
        """Hooks that add each call to ``calls``, with the child of the layer that it ran in."""

        def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._open.append(_Call(self._names[module], self._rows(given_items(args, kwargs))))
            calls.append((len(self._children) - (calls is not self._children), self._open[-1]))

        def after(output: Any) -> None:
            place = max(i for i, call in enumerate(self._open) if call.name == self._names[module])
            self._open.pop(place).outputs = self._rows(dict(enumerate(as_items(output))))

        return self._guard.guarded(before), self._guard.guarded(after)

    def _rows(self, given: dict[Any, Any]) -> Tensors:
        count = self._guard.padded_rows
        rows = {key: flat_rows(value, count) for key, value in given.items()}
        return {key: t.to("cpu", copy=True) for key, t in rows.items() if t is not None}

    def _begin_layer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs = self._rows(given_items(args, kwargs))
        for calls in (self._children, self._linears, self._mixers):
            calls.clear()

    def _end_layer(self, number: int, output: Any) -> None:
        outputs = self._rows(dict(enumerate(as_items(output))))
        found: dict[str, Any] = {}
        judges: dict[tuple[str, ...], Callable[[], dict[str, Any] | str]] = {
            ("attn_out", "mlp_out", "resid_mid"): partial(self._additions, number, outputs),
            ("q", "k", "v", "z"): self._attention,
            ("mlp_hidden",): partial(self._mlp_hidden, number),
        }
        for sites, judge in judges.items():
            try:
                result = judge()
            except Exception as error:
                # An odd layer must cost only these sites, which are then refused with the reason.
                result = f"examining it failed ({type(error).__name__}: {error})"
            found |= dict.fromkeys(sites, result) if isinstance(result, str) else result
        self.findings[number] = found

    def _attention(self) -> dict[str, Any] | str:
        if len(self._mixers) != 1:
            return f"it calls {len(self._mixers)} attention modules, not one"
        call = self._mixers[0][1]
        module = self._structure.modules[call.name]
        return attention_findings(module, call.name, call.inputs, call.outputs)

    def _mlp_hidden(self, number: int) -> dict[str, Any] | str:
        if number in self._structure.experts:
            return "the MLP is a mixture of experts"
        attention = {child for child, _ in self._mixers}
        calls = [call for child, call in self._linears if child not in attention]
        downs = [c for c in calls[1:] if 0 in self._streams(c.outputs) and len(c.inputs) == 1]
        # A rank's share of an up projection may be as wide as the stream too.
        downs = [c for c in downs if not _same(c.inputs, calls[0].inputs)]
        if len(downs) != 1:
            return f"it has {len(downs)} projections that could be an MLP's last, not one"
        ((item, rows),) = downs[0].inputs.items()
        point = Point(downs[0].name, [item], rows.shape[1], is_input=True)
        return {"mlp_hidden": {"point": asdict(point), "sketch": sketch(rows)}}

    def _additions(self, number: int, outputs: Tensors) -> dict[str, Any] | str:
        if not self._mixers:
            return "it has no attention"
        calls = [call for _, call in self._children[self._mixers[0][0] :]]
        calls = [call for call in calls if 0 in self._streams(call.outputs)]
        tensors: list[torch.Tensor] = []

        def options(given: Tensors) -> dict[tuple[Any, ...], list[int]]:
            streams = self._streams(given)
            places = {key: len(tensors) + i for i, key in enumerate(streams)}
            tensors.extend(streams.values())
            keys = [(key,) for key in streams] + ([tuple(streams)] if len(streams) == 2 else [])
            return {some: [places[key] for key in some] for some in keys}

        before, after = options(self._inputs), options(outputs)
        added = [options({0: call.outputs[0]})[(0,)] for call in calls]
        taken = [options(call.inputs) for call in calls]
        fit, scales = _Fit(tensors), self._multipliers(number)
        # vLLM may rescale the stream on its way into layer 0.
        starts = [
            (places, s) for places in before.values() for s in scales[: 1 if number else None]
        ]
        ways = list(product(starts, combinations(range(len(calls)), 2), scales, scales, after))
        sums = [[start, (added[a], x), (added[m], y)] for start, (a, m), x, y, _ in ways]
        if (best := fit.best(sums, [after[way[-1]] for way in ways])) is None:
            return (
                "no two outputs of its parts add up to what it adds to the stream, as when ranks "
                "hold partial sums or the layer rescales the stream"
            )
        _, (a, m), x, y, items = ways[best]
        hidden, found = self._structure.hidden, {"stream_items": list(items)}
        points = {"attn_out": Point(calls[a].name, [0], hidden, scale=x)}
        points["mlp_out"] = Point(calls[m].name, [0], hidden, scale=y)
        readers = [(i, keys) for i in range(a + 1, m + 1) for keys in taken[i]]
        for i, keys in readers:
            if fit.best([sums[best][:2]], [taken[i][keys]]) is not None:
                points["resid_mid"] = Point(calls[i].name, list(keys), hidden, is_input=True)
                break
        absent = "attention and the MLP run side by side, so there is no stream between them"
        return found | {"resid_mid": absent} | {s: {"point": asdict(p)} for s, p in points.items()}

    def _streams(self, given: Tensors) -> Tensors:
        return {key: rows for key, rows in given.items() if rows.shape[1] == self._structure.hidden}

    def _multipliers(self, number: int) -> list[float]:
        own = [
            value for value in vars(self._structure.layers[number]).values() if type(value) is float
        ]
        scales = [1.0, *(scale for value in own if value for scale in (value, 1 / value))]
        return list(dict.fromkeys(scales))[:_MOST_MULTIPLIERS]


def _same(first: Tensors, second: Tensors) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first.values(), second.values()))


class _Fit:
    """Tries many sums of a few tensors, through their inner products for each token."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        stacked = torch.stack([tensor.double() for tensor in tensors], 1)
        self._products = (stacked @ stacked.mT).numpy()
        self._tolerance = max(_TOLERANCE.get(tensor.dtype, 0) for tensor in tensors)

    def best(self, sums: list[list[Term]], targets: list[list[int]]) -> int | None:
        """Which sum equals its target, more closely than its smallest term could explain."""
        if not sums:
            return None
        wholes = [[(target, 1.0)] for target in targets]
        gaps = [[*terms, (target, -1.0)] for terms, target in zip(sums, targets, strict=True)]
        with np.errstate(all="ignore"):
            lengths, gap_lengths = self._lengths(wholes), self._lengths(gaps)
            errors = np.nan_to_num(np.median(gap_lengths / lengths, 0), nan=np.inf)
            best = int(errors.argmin())
            terms = self._lengths([[term] for term in sums[best]])
            shares = np.median(gap_lengths[:, best, None] / terms, 0)
        return best if errors[best] < self._tolerance and shares.max() < 0.5 else None

    def _lengths(self, sums: list[list[Term]]) -> np.ndarray:
        weights = np.zeros((len(sums), self._products.shape[-1]))
        for row, terms in zip(weights, sums, strict=True):
            for places, scale in terms:
                row[places] += scale
        return np.sqrt(np.abs((weights @ self._products * weights).sum(-1)))
