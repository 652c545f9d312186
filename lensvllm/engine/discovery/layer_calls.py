"""Noting what goes into and comes out of the parts of a decoder layer, in one forward pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from lensvllm.engine.discovery.structure import (
    ModelStructure,
    as_items,
    flat_rows,
    is_linear,
)
from lensvllm.engine.taps import ModuleTap, Tap, TapGuard, given_items

Tensors = dict[Any, torch.Tensor]
"""Copies of the arguments or outputs that have a row for each token."""


@dataclass(eq=False)
class Call:
    module: nn.Module
    name: str
    method: str
    """Empty, unless the layer calls a method such as ``forward_cuda`` directly."""
    inputs: Tensors
    outputs: Tensors = field(default_factory=dict)
    fills_arguments: bool = False
    """It returned nothing, so ``outputs`` are its arguments as it left them."""


@dataclass
class LayerCalls:
    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    children: list[Call] = field(default_factory=list)
    linears: list[Call] = field(default_factory=list)
    mixers: list[Call] = field(default_factory=list)


class CallWatcher:
    """``judge`` gets each layer's calls as it ends, so that only one layer's tensors are held."""

    def __init__(
        self, structure: ModelStructure, guard: TapGuard, judge: Callable[[int, LayerCalls], None]
    ) -> None:
        self._structure, self._guard, self._judge = structure, guard, judge
        self._names = structure.names
        self._layer = LayerCalls()
        self._open: dict[tuple[str, nn.Module], tuple[Call, dict[Any, Any], int]] = {}
        """Each call in progress, its arguments, and how many of the module's methods it is in."""

    def taps(self) -> Iterator[Tap]:
        guarded = self._guard.guarded
        for number, layer in self._structure.layers.items():
            end = guarded(partial(self._end_layer, number), is_collective=True)
            yield ModuleTap(layer, guarded(self._begin_layer), end)
            for child in layer.children():
                yield from (self._tap("children", child, name) for name in ("", *_forwards(child)))
            for linear in filter(is_linear, layer.modules()):
                yield self._tap("linears", linear)
        for mixer in self._structure.mixers:
            yield self._tap("mixers", mixer)

    def _tap(self, kind: str, module: nn.Module, method: str = "") -> ModuleTap:
        def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if (kind, module) not in self._open:
                given = given_items(args, kwargs)
                call = Call(module, self._names[module], method, self._rows(given))
                getattr(self._layer, kind).append(call)
                self._open[kind, module] = call, given, 0
            call, given, depth = self._open[kind, module]
            self._open[kind, module] = call, given, depth + 1

        def after(output: Any) -> None:
            call, given, depth = self._open.pop((kind, module))
            if depth > 1:
                self._open[kind, module] = call, given, depth - 1
            else:
                call.fills_arguments = output is None
                call.outputs = self._rows(given if output is None else _numbered(output))

        guarded = self._guard.guarded
        return ModuleTap(module, guarded(before), guarded(after), method)

    def _rows(self, given: dict[Any, Any]) -> Tensors:
        rows = {key: flat_rows(value, self._guard.padded_rows) for key, value in given.items()}
        return {key: t.to("cpu", copy=True) for key, t in rows.items() if t is not None}

    def _begin_layer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._layer = LayerCalls(self._rows(given_items(args, kwargs)))

    def _end_layer(self, number: int, output: Any) -> None:
        calls, self._layer = self._layer, LayerCalls()
        calls.outputs = self._rows(_numbered(output))
        self._judge(number, calls)


def _forwards(module: nn.Module) -> list[str]:
    names = (name for name in dir(type(module)) if name.startswith("forward_"))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(module, name))]


def _numbered(output: Any) -> dict[int, Any]:
    return dict(enumerate(as_items(output)))
