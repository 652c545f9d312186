"""A tap is a function that sees a tensor as the model runs. A back end puts taps in place."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lensvllm.engine.protocol import Point
from lensvllm.engine.rpc import as_value


@dataclass(frozen=True)
class ModuleTap:
    module: Any
    before: Callable[[tuple[Any, ...], dict[str, Any]], None] | None = None
    """Sees the module's arguments."""
    after: Callable[[Any], None] | None = None
    """Sees its output."""
    method: str = ""
    """The method to tap, in the place of the module's call."""
    fills_arguments: bool = False
    """``after`` sees the arguments, by place and by name, in the place of the output."""

    @classmethod
    def at(cls, module: Any, point: Point, see: Callable[[Any], None]) -> ModuleTap:
        """``see`` gets what holds the point's items: the output, or a dict of the arguments."""
        if point.is_input:
            return cls(module, lambda args, kw: see(given_items(args, kw)), method=point.method)
        return cls(module, None, see, point.method, point.fills_arguments)


@dataclass(frozen=True)
class RouterTap:
    runner: Any
    """One of vLLM's fused MoE layers."""
    see_logits: Callable[[Any], None] | None
    see_choice: Callable[..., None]
    """Sees the weights, the logical ids and, except in compiled code, the experts' input."""


Tap = ModuleTap | RouterTap


def given_items(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    return {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]


class TapGuard:
    """An exception inside a step would kill the engine, so the first one is kept as ``fault``."""

    def __init__(self) -> None:
        self.fault: dict[str, Any] | None = None
        self.padded_rows = 0
        """The rows of the step in progress, or 0 while taps must do nothing."""

    def attempt(self, function: Callable[..., Any], *args: Any) -> None:
        try:
            function(*args)
        except Exception as error:
            self.fault = self.fault or as_value(error)

    def unless_failed(self, function: Callable[..., Any], *args: Any) -> None:
        if self.fault is None:
            self.attempt(function, *args)

    def guarded(
        self, function: Callable[..., None], is_collective: bool = False
    ) -> Callable[..., None]:
        """``function``, called only during a step and never raising.

        It stops at the first fault, unless other ranks may be waiting for it in a collective.
        """

        def call(*args: Any) -> None:
            # This runs for every layer of every step, on a cold cache: each call saved shows.
            if self.padded_rows and (is_collective or self.fault is None):
                try:
                    function(*args)
                except Exception as error:
                    self.fault = self.fault or as_value(error)

        return call
