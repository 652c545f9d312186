"""Accessors such as ``trace.experts`` are tables of functions that take a snapshot first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from lensvllm.store.snapshot import Snapshot

P = ParamSpec("P")
R = TypeVar("R")


class Accessor:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot


def method(
    function: Callable[Concatenate[Snapshot, P], R],
) -> Callable[Concatenate[Accessor, P], R]:
    """The function as an accessor's method, with its own signature and docstring."""

    @functools.wraps(function)
    def call(self: Accessor, /, *arguments: P.args, **options: P.kwargs) -> R:
        return function(self._snapshot, *arguments, **options)

    return call
