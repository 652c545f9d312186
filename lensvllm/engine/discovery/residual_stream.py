"""Learning from one real forward pass how a model's layers pass on the residual stream.

A layer may return the stream, or two tensors whose sum it is, or the stream and a leftover.
Nothing in a signature tells these apart, but the next norm does: only the true stream, run
through that norm again, gives what the norm gave in the model. A tensor in which the ranks differ
is tried as a partial sum.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch

from lensvllm.engine.discovery.layer_kinds import LayerKind
from lensvllm.engine.discovery.rank_sums import summed
from lensvllm.engine.discovery.structure import ModelStructure, as_items, as_rows, is_norm
from lensvllm.engine.taps import ModuleTap, Tap, TapGuard

_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class _Reader:
    """Something that took in the stream, and what it made of it."""

    function: Callable[[torch.Tensor], Any]
    output: torch.Tensor


class StreamFinder:
    def __init__(self, structure: ModelStructure, guard: TapGuard) -> None:
        self._structure = structure
        self._guard = guard
        self._inputs: dict[int | str, torch.Tensor] = {}
        self._outputs: dict[int, list[dict[int, torch.Tensor]]] = defaultdict(list)
        self._partial: dict[int, list[int]] = defaultdict(list)
        """By layer: the outputs in which the ranks differ. ``_outputs`` has their sums."""
        self._readers: dict[int, list[_Reader]] = defaultdict(list)
        self._first_residuals: list[torch.Tensor] = []
        self._latest: int | None = None

    def taps(self) -> Iterator[Tap]:
        structure, guarded = self._structure, self._guard.guarded
        for number, layer in structure.layers.items():
            before = guarded(self._see_inputs) if number == 0 else None
            after = guarded(partial(self._see_layer, number), is_collective=True)
            yield ModuleTap(layer, before, after)
        for norm in filter(is_norm, structure.model.modules()):
            yield ModuleTap(
                norm, guarded(self._see_residual), guarded(partial(self._see_reader, norm))
            )
        yield ModuleTap(structure.model, after=guarded(self._see_output))

    def findings(self) -> dict[str, Any]:
        """Plain data, which the client joins with the other workers'."""
        dtypes = {t.dtype for calls in self._outputs.values() for c in calls for t in c.values()}
        dtypes |= {tensor.dtype for tensor in self._inputs.values()}
        return {
            "layers": [self._layer_findings(number) for number in self._structure.layers],
            "embed_argument": self._embed_argument(),
            "dtype": str(dtypes.pop() if len(dtypes) == 1 else torch.float32).split(".")[1],
            "scale": self._scale(),
        }

    def final_norm(self) -> Any:
        """The norm that turns the last layer's stream into the model's output, if one does."""
        readers = self._readers.get(self._structure.layer_count - 1, [])
        outputs = [reader.output for reader in readers if reader.function is _as_it_is]
        for reader in readers:
            is_last = outputs and torch.equal(reader.output, outputs[0])
            if is_last and self._proven_by(reader, self._structure.layer_count - 1):
                return reader.function
        return None

    def _streams(self, values: Any) -> dict[Any, torch.Tensor]:
        shape = self._guard.padded_rows, self._structure.hidden
        rows = {key: as_rows(value, *shape) for key, value in values}
        return {k: t.clone() for k, t in rows.items() if t is not None and t.is_floating_point()}

    def _see_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs = self._streams([*enumerate(args), *kwargs.items()])

    def _see_layer(self, number: int, output: Any) -> None:
        own = self._streams(enumerate(as_items(output)))
        whole, differs = summed(list(own.values()))
        self._outputs[number].append(dict(zip(own, whole, strict=True)))
        self._partial[number] = list(compress(own, differs))
        self._latest = number

    def _see_output(self, output: Any) -> None:
        self._see_reader(_as_it_is, output)
        # A kernel that fuses an all-reduce with the final norm only borrows that norm's weights.
        if self._latest == self._structure.layer_count - 1:
            called = {reader.function for reader in self._readers[self._latest]}
            for norm in self._structure.norms_beside_layers:
                if norm not in called:
                    self._see_reader(norm, output)

    def _see_residual(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._latest is None:
            self._first_residuals += self._streams(enumerate(args[1:])).values()

    def _see_reader(self, function: Any, output: Any) -> None:
        seen = self._streams(enumerate(as_items(output)))
        if self._latest is None or 0 not in seen:
            return
        readers = self._readers[self._latest]
        # Within a layer only the first norm can have read the last layer's output as it was.
        if not readers or self._latest == self._structure.layer_count - 1:
            readers.append(_Reader(function, seen[0]))

    def _layer_findings(self, number: int) -> dict[str, Any]:
        calls, layer = self._outputs[number], self._structure.layers[number]
        tensors = calls[0] if len(calls) == 1 else {}
        proofs = (self._proven_by(reader, number) for reader in self._readers[number])
        proven = next(filter(None, proofs), None)
        return {
            "number": number,
            "module": self._structure.names[layer],
            "class": type(layer).__name__,
            "calls": len(calls),
            "items": list(tensors),
            "proven": proven,
            "lengths": _lengths([tensors[item] for item in proven or tensors]),
            "partial": self._partial[number],
            "kind": str(LayerKind.of(self._structure, number)),
        }

    def _proven_by(self, reader: _Reader, number: int) -> list[int] | None:
        """The items of the layer's output whose sum the reader read."""
        calls = self._outputs[number]
        tensors = calls[0] if len(calls) == 1 else {}
        options = [[item] for item in tensors] + ([list(tensors)] if len(tensors) == 2 else [])
        streams = [sum(tensors[i] for i in option) for option in options]
        verdict = self._verdict(reader, streams)
        # If a layer adds less than rounding shows, its residual alone ties with the sum.
        if verdict is None and len(tensors) == 2:
            first, _, both = streams
            return options[-1] if self._verdict(reader, [first, both]) == 1 else None
        return None if verdict is None else options[verdict]

    def _verdict(self, reader: _Reader, streams: list[Any]) -> int | None:
        """Which of the streams the reader read, if that is clear."""
        errors = []
        for stream in streams:
            try:
                again = as_items(reader.function(stream.to(reader.output.dtype, copy=True)))[0]
                errors.append(_distance(again.reshape(reader.output.shape), reader.output))
            except Exception:
                # This norm needs more than the stream, so it proves nothing.
                return None
        ranked = sorted(range(len(errors)), key=errors.__getitem__)
        if not ranked or errors[ranked[0]] > _TOLERANCE.get(reader.output.dtype, 1e-4):
            return None
        is_clear = len(ranked) == 1 or errors[ranked[1]] > 2 * errors[ranked[0]]
        return ranked[0] if is_clear else None

    def _embed_argument(self) -> int | str | None:
        given = {key: tensor for key, tensor in self._inputs.items() if tensor.any()}
        tensors = list(given.values())
        agree = tensors and all(torch.equal(tensor, tensors[0]) for tensor in tensors)
        return next(iter(given)) if agree else None

    def _scale(self) -> float:
        """What undoes the division by which vLLM keeps DeepSeek's stream inside float16."""
        factor = getattr(self._structure.layers.get(0), "routed_scaling_factor", 1.0)
        if (argument := self._embed_argument()) is None or factor in (None, 1.0):
            return 1.0
        embed = self._inputs[argument]
        divided = (_distance(r.float() * factor, embed) < 4e-3 for r in self._first_residuals)
        return float(factor) if any(divided) else 1.0


def _as_it_is(stream: torch.Tensor) -> torch.Tensor:
    return stream


def _distance(value: torch.Tensor, truth: torch.Tensor) -> float:
    errors = (value.float() - truth.float()).norm(dim=-1) / truth.float().norm(dim=-1)
    return float(errors.nan_to_num(float("inf")).median())


def _lengths(parts: list[torch.Tensor]) -> list[float]:
    """The length of their sum at the first token, and its median at the others."""
    if not parts or len(parts[0]) < 2:
        return [0.0, 0.0]
    lengths = torch.stack([part.float() for part in parts]).sum(0).norm(dim=-1)
    return [float(lengths[0]), float(lengths[1:].median())]
