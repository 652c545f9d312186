"""Turning ``layers=`` and ``moe_layers=`` into layer numbers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import integer_slice, integers, items, short

Layers = int | slice | Iterable[int] | None
MOST_LAYERS = 1 << 14
"""How long a list of layers may be, repeats included."""


def resolve_layers(layers: Layers | str, count: int, model: str, argument: str) -> tuple[int, ...]:
    """Ascending layer numbers without repeats.

    >>> resolve_layers([-1, 2, 2], 12, "gpt2", "layers")
    (2, 11)
    """
    return tuple(sorted(layers_as_given(layers, count, model, argument)))


def are_numbers(layers: Layers | str) -> bool:
    """``None``, ``"all"`` and slices pass over layers that lack a site; numbers do not."""
    return not isinstance(layers, str | slice | None)


def layers_needed(
    having: Mapping[str, Sequence[int]], layers: Sequence[int], asked: Layers
) -> dict[str, list[int]]:
    """Where each site must be had: in some layer, and in any numbered one that has no other."""
    bare = [layer for layer in layers if not any(layer in own for own in having.values())]
    return {site: [*(own or layers), *bare * are_numbers(asked)] for site, own in having.items()}


def lasting_layers(layers: Any, argument: str) -> Any:
    """A generator becomes a list, so that it can be read more than once."""
    if isinstance(layers, Iterator):
        return items(layers, argument, "an integer, a slice or a list of layers", most=MOST_LAYERS)
    return layers


def layers_as_given(layers: Layers | str, count: int, model: str, argument: str) -> tuple[int, ...]:
    if layers is None or (isinstance(layers, str) and layers == "all"):
        return tuple(range(count))
    asked = f"{argument}={short(layers)}"
    truth = f"{model} has layers 0 to {count - 1} (-1 is the last)."
    try:
        if isinstance(layers, slice):
            numbers = list(range(count)[integer_slice(layers, argument)])
        else:
            numbers = integers(layers, argument, empty=True, most=MOST_LAYERS)
    except ValueError:
        raise WrongTypeError(
            f"{asked} must be an integer, a slice or a sequence of at most {MOST_LAYERS:,} "
            f"integers: {truth}"
        ) from None
    if not numbers:
        raise UsageError(f"{asked} selects no layer: {truth}")
    if not all(-count <= number < count for number in numbers):
        raise UsageError(f"{asked} is out of range: {truth}")
    return tuple(dict.fromkeys(number % count for number in numbers))


def format_layers(layers: Sequence[int]) -> str:
    """Ascending numbers, with runs shortened.

    >>> format_layers([0, 1, 2, 3, 7, 8])
    '0 to 3, 7, 8'
    """
    if not len(layers):
        return "none"
    runs = np.split(np.asarray(layers), np.flatnonzero(np.diff(layers) != 1) + 1)
    return ", ".join(f"{r[0]} to {r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs)
