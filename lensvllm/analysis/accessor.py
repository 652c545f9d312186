"""Accessors such as ``trace.experts`` are tables of functions that take a snapshot first."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from lensvllm.plan.arguments import flag, plain
from lensvllm.store.snapshot import Snapshot

P = ParamSpec("P")
R = TypeVar("R")


class Accessor:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot


class Measures(Accessor):
    _subject: ClassVar[str]

    def __repr__(self) -> str:
        names = [name for name in vars(type(self)) if not name.startswith("_")]
        return f"<Measures of {self._subject}: {', '.join(names)}>"


def method(
    function: Callable[Concatenate[Snapshot, P], R],
) -> Callable[Concatenate[Accessor, P], R]:
    """The function as an accessor's method, with its own signature and docstring.

    Arguments annotated as ``bool`` are checked here, and numpy's scalars become Python's.
    """
    parameters = list(inspect.signature(function).parameters.values())[1:]
    names = [parameter.name for parameter in parameters]
    flags = {parameter.name for parameter in parameters if parameter.annotation == "bool"}

    def read(name: str, value: Any, advice: str = "") -> Any:
        return flag(value, name, advice) if name in flags else plain(value)

    @functools.wraps(function)
    def call(self: Accessor, /, *arguments: P.args, **options: P.kwargs) -> R:
        # counts("domain", "role") puts the second name in the place of a flag.
        advice = " Several names go in a list: by=[...]." * ("by" in names)
        given: Any = [
            read(n, v, advice) for n, v in zip(chain(names, repeat("")), arguments, strict=False)
        ]
        named: Any = {name: read(name, value) for name, value in options.items()}
        return function(self._snapshot, *given, **named)

    return call
