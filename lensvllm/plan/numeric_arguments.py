"""Taking numbers and vectors as users give them: lists, numpy, torch or xarray."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from lensvllm.errors import UsageError, WrongTypeError


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def integer(number: Any) -> int:
    if isinstance(number, bool) or str(getattr(number, "dtype", "")).endswith("bool"):
        raise TypeError("a truth value is no integer")
    return operator.index(np.asarray(number)[()] if hasattr(number, "dims") else number)


def is_several(given: Any) -> bool:
    return isinstance(given, Iterable) and getattr(given, "shape", None) != ()


def integers(given: Any, argument: str, *, empty: bool = False) -> list[int]:
    """One integer or several, in the order given."""
    try:
        numbers = [integer(number) for number in (given if is_several(given) else [given])]
    except TypeError:
        raise WrongTypeError(
            f"{argument} must be an integer or a list of integers, not {given!r:.80}."
        ) from None
    if not numbers and not empty:
        raise UsageError(f"{argument} is empty. Name at least one, or leave it out.")
    return numbers


def numbers_below(given: Any, count: int, argument: str, owner: str) -> list[int]:
    numbers = integers(given, argument, empty=True)
    if outside := [number for number in numbers if not 0 <= number < count]:
        raise UsageError(f"{argument} names {outside[0]}, and {owner} 0 to {count - 1}.")
    return numbers


def as_array(given: Any, argument: str) -> np.ndarray:
    """A float32 copy, with only finite values."""
    if hasattr(given, "detach"):
        given = given.detach().float().cpu().numpy()
    try:
        with np.errstate(over="ignore"):
            values = np.array(given, np.float32)
    except (TypeError, ValueError) as error:
        raise WrongTypeError(
            f"{argument} must be numbers, as a list or a numpy, torch or xarray array; "
            f"got a {type(given).__name__}."
        ) from error
    if not np.isfinite(values).all():
        raise UsageError(f"{argument} holds NaN or an infinity. Give finite numbers.")
    return values


def by_layer(
    given: Any, layers: Sequence[int | None], shape: tuple[int, ...], argument: str, site: str
) -> np.ndarray:
    """(layer, width), from one vector of ``shape``, or one for each of the layers.

    An xarray's own ``layer`` or ``moe_layer`` coordinate says which is whose.
    """
    dim = next((d for d in getattr(given, "dims", ()) if d in ("layer", "moe_layer")), None)
    if dim is not None and None in layers:
        raise UsageError(
            f"{argument} has a {dim} dimension, and {site} has no layers. Pick one vector with "
            f".sel({dim}=...)."
        )
    if dim is not None and dim in given.coords:
        if missing := [layer for layer in layers if layer not in given[dim].values]:
            raise UsageError(
                f"{argument} has no vector for layer {missing[0]}: its layers are "
                f"{given[dim].values.tolist()}. Pick one with .sel({dim}=...)."
            )
        given = given.sel({dim: list(layers)})
    values = as_array(given if dim is None else given.transpose(dim, ...), argument)
    width = math.prod(shape)
    if values.shape in (shape, (width,), (1, width)):
        return np.broadcast_to(values.reshape(width), (len(layers), width))
    if values.shape in ((len(layers), *shape), (len(layers), width)):
        if dim is None and hasattr(given, "dims"):
            raise UsageError(
                f"{argument} has a vector for each {given.dims[0]!r}, not for each layer. Pick one "
                f"with .sel({given.dims[0]}=...), or rename that dimension to 'layer'."
            )
        return values.reshape(len(layers), width)
    several = f", or {(len(layers), *shape)} with one for each layer" if len(layers) > 1 else ""
    raise UsageError(
        f"{argument} has shape {values.shape}, and one row of {site} has {shape}. "
        f"Give a vector of that shape{several}."
    )


def directions_by_layer(
    given: Any, layers: Sequence[int | None], shape: tuple[int, ...], argument: str, site: str
) -> tuple[list[Any], np.ndarray]:
    """Names, and unit vectors as (layer, direction, width).

    ``given`` is one direction as for ``by_layer``, a dict of them, or a matrix with one a row.
    """
    dims = [d for d in getattr(given, "dims", ()) if d not in ("layer", "moe_layer")]
    if isinstance(given, dict):
        named = {str(name): direction for name, direction in given.items()}
    elif len(dims) > len(shape):
        names = given[dims[0]].values.tolist()
        named = {name: given.isel({dims[0]: i}) for i, name in enumerate(names)}
    elif not dims and (matrix := as_array(given, argument)).ndim > len(shape):
        named = dict(enumerate(matrix))  # type: ignore[arg-type]
    else:
        named = {0: given}  # type: ignore[dict-item]
    if not named:
        raise UsageError(f"{argument} is empty. Give at least one direction.")
    stacked = np.stack([by_layer(d, layers, shape, argument, site) for d in named.values()], 1)
    lengths = np.linalg.norm(stacked.astype(np.float64), axis=-1, keepdims=True)
    if not lengths.all():
        raise UsageError(f"{argument} holds a vector of length 0, which is no direction.")
    return list(named), (stacked / lengths).astype(np.float32)
