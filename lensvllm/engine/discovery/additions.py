"""Finding what a layer's token mixer and its MLP add to the stream.

They are those outputs of the layer's children, each times one of its multipliers, that turn the
layer's input into its output. Names play no part.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import nn

from lensvllm.engine.discovery.layer_calls import Call, LayerCalls, Tensors
from lensvllm.engine.discovery.rank_sums import summed
from lensvllm.engine.discovery.structure import ModelStructure
from lensvllm.engine.discovery.sum_fit import Sum, SumFit
from lensvllm.engine.protocol import Point

_MOST_START_SCALES = 5
_MOST_CHOICES = 1 << 10
_NO_FIT = (
    "no outputs of its parts add up to what it adds to the stream, as when the layer rescales the "
    "stream or adds something itself"
)
Choices = dict[tuple[Any, ...], list[int]]
"""From some of a call's arguments or outputs to the places of their tensors."""


@dataclass(frozen=True)
class _Term:
    call: Call
    item: Any
    place: int
    sublayer: Call
    """The mixer or MLP that it comes from, perhaps through a norm."""


class Additions:
    """Every tensor-parallel rank must make one for each layer."""

    def __init__(self, structure: ModelStructure, number: int, calls: LayerCalls) -> None:
        self._structure, self._number, self._calls = structure, number, calls.children
        self._tensors: list[torch.Tensor] = []
        self._before, self._after = self._choices(calls.inputs), self._choices(calls.outputs)
        self._taken = {call: self._choices(call.inputs) for call in self._calls}
        given = {call: self._places(_results(call)) for call in self._calls}
        self._tensors, self._is_partial = summed(self._tensors)
        self._terms = self._candidates(given)

    def findings(self) -> dict[str, Any] | str:
        """A point for each site that the layer has, or why there is none."""
        fit = SumFit(self._tensors)
        if (found := self._best(fit)) is None:
            return _NO_FIT
        start, terms, items = found
        of_mixer = {term: x for term, x in terms.items() if self._is_mixer(term.sublayer)}
        of_mlp = {term: x for term, x in terms.items() if term not in of_mixer}
        if not self._are_side_by_side(list(of_mixer), list(of_mlp)):
            return "besides one token mixer and one MLP, it adds a third term to the stream"
        parts = {"attn_out": of_mixer, "mlp_out": of_mlp}
        sites: dict[str, Any] = {site: self._point(own) for site, own in parts.items() if own}
        if of_mixer and of_mlp:
            middle = [*start, *(([term.place], x) for term, x in of_mixer.items())]
            sites["resid_mid"] = self._middle(fit, middle, [*of_mixer][-1], next(iter(of_mlp)))
        plain = {s: p if isinstance(p, str) else {"point": asdict(p)} for s, p in sites.items()}
        return plain | {"stream_items": list(items)}

    def _best(self, fit: SumFit) -> tuple[Sum, dict[_Term, float], tuple[Any, ...]] | None:
        scales = _multipliers(self._structure.layers[self._number])
        # vLLM may rescale the stream on its way into layer 0.
        first = scales[: 1 if self._number else _MOST_START_SCALES]
        starts = [[(places, scale)] for places in self._before.values() for scale in first]
        ways = list(product(starts, self._choices_of_terms(), self._after))
        sums = fit.completed(
            [start for start, _, _ in ways],
            [[term.place for term in terms] for _, terms, _ in ways],
            targets := [self._after[items] for _, _, items in ways],
            scales,
        )
        if (best := fit.best(sums, targets)) is None:
            return None
        start, terms, items = ways[best]
        return start, {term: x for term, (_, x) in zip(terms, sums[best][1:], strict=True)}, items

    def _choices_of_terms(self) -> list[list[_Term]]:
        """One term a sublayer at most, and one at least for each kind that the layer has."""
        sublayers = [call for call in self._calls if self._is_sublayer(call)]
        options = [[None, *(term for term in self._terms if term.sublayer is b)] for b in sublayers]
        if np.prod(list(map(len, options)), dtype=float) > _MOST_CHOICES:
            return []
        kinds = set(map(self._is_mixer, sublayers))
        choices = ([t for t in self._terms if t in chosen] for chosen in product(*options))
        return [terms for terms in choices if {self._is_mixer(t.sublayer) for t in terms} == kinds]

    def _candidates(self, given: dict[Call, dict[Any, int]]) -> list[_Term]:
        terms: list[_Term] = []
        latest = None
        for call in self._calls:
            sublayer = latest = call if self._is_sublayer(call) else latest
            if sublayer is not call:
                read = [self._tensors[place] for place, *_ in self._taken[call].values()]
                sources = (t for t in terms if any(map(self._tensors[t.place].equal, read)))
                sublayer = next((term.sublayer for term in sources), latest)
            if sublayer is not None:
                terms += [_Term(call, item, place, sublayer) for item, place in given[call].items()]
        return terms

    def _are_side_by_side(self, *kinds: list[_Term]) -> bool:
        """Sublayers count as one if the MLPs read one input, and none runs between mixers."""
        mixers, mlps = ([self._calls.index(term.sublayer) for term in terms] for terms in kinds)
        if any(min(mixers) < place < max(mixers) for place in mlps if mixers):
            return False
        inputs = [next(iter(self._calls[place].inputs.values()), None) for place in mlps]
        return all(one is not None and one.equal(inputs[0]) for one in inputs[1:])

    def _point(self, terms: dict[_Term, float]) -> Point:
        *earlier, last = (
            replace(
                self._point_of(term.call, {term.item: term.place}),
                scale=scale,
                fills_arguments=term.call.fills_arguments,
            )
            for term, scale in terms.items()
        )
        return replace(last, earlier=earlier)

    def _middle(self, fit: SumFit, middle: Sum, mixer: _Term, mlp: _Term) -> Point | str:
        between = self._calls[self._calls.index(mixer.call) + 1 : self._calls.index(mlp.call) + 1]
        for call in between:
            for items, places in self._taken[call].items():
                is_readable = sum(self._is_partial[place] for place in places) < 2
                if is_readable and fit.best([middle], [places]) is not None:
                    point = self._point_of(call, dict(zip(items, places, strict=True)))
                    return replace(point, is_input=True)
        return (
            "none of its parts is given the stream between attention and the MLP, as when the two "
            "run side by side"
        )

    def _point_of(self, call: Call, places: dict[Any, int]) -> Point:
        items = sorted(places, key=lambda item: not self._is_partial[places[item]])
        is_partial = self._is_partial[places[items[0]]]
        return Point(
            call.name, items, self._structure.hidden, is_partial=is_partial, method=call.method
        )

    def _is_mixer(self, call: Call) -> bool:
        return bool(self._structure.mixers_in(call.module))

    def _is_sublayer(self, call: Call) -> bool:
        return self._is_mixer(call) or self._structure.is_mlp(call.module)

    def _places(self, given: Tensors) -> dict[Any, int]:
        streams = {k: rows for k, rows in given.items() if rows.shape[1] == self._structure.hidden}
        self._tensors += streams.values()
        return {key: place for place, key in enumerate(streams, len(self._tensors) - len(streams))}

    def _choices(self, given: Tensors) -> Choices:
        """The stream is one of them, or the sum of two."""
        places = self._places(given)
        keys = [(key,) for key in places] + [tuple(places)] * (len(places) == 2)
        return {some: [places[key] for key in some] for some in keys}


def _results(call: Call) -> Tensors:
    return (
        call.outputs if call.fills_arguments else {k: t for k, t in call.outputs.items() if not k}
    )


def _multipliers(layer: nn.Module) -> list[float]:
    own = [value for value in vars(layer).values() if type(value) is float and value]
    # MiniCPM works its multiplier out in every step.
    if depth := getattr(config := getattr(layer, "config", None), "scale_depth", None):
        own.append(depth / config.num_hidden_layers**0.5)  # type: ignore[union-attr]
    return list(dict.fromkeys([1.0, *(scale for value in own for scale in (value, 1 / value))]))
