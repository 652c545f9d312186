"""Taking vectors as users give them: lists, numpy, torch or xarray."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import (
    MOST_ITEMS,
    require_valid_texts,
    short,
    valid_text,
    warn_if_shuffled,
)
from lensvllm.plan.sites import LAYER_DIMS

MOST_DIRECTIONS = 4096
_MOST_DIMENSIONS = 8


def shape_of(given: Any, argument: str) -> tuple[int, ...]:
    """The shape that ``as_array`` would give, with no value read. Check it first: it may be huge.

    >>> shape_of([[0.0] * 768] * 10**6, "vectors")
    (1000000, 768)
    """
    outer: list[int] = []
    inner = given
    while isinstance(inner, Sequence) and not isinstance(inner, str | bytes | bytearray):
        if isinstance(inner, range) and inner[MOST_ITEMS:]:
            raise UsageError(f"{argument} holds {short(inner)}, which is too long to be a vector.")
        outer.append(len(inner))
        if len(outer) > _MOST_DIMENSIONS:
            break
        inner = inner[0] if outer[-1] else 0
    if not (hasattr(inner, "shape") or isinstance(inner, Real)):
        raise _not_numbers(given, argument)
    return (*outer, *getattr(inner, "shape", ()))


def as_array(
    given: Any, argument: str, dtype: type[np.floating] = np.float32, *, finite: bool = True
) -> np.ndarray:
    """A copy, with only real numbers. Complex numbers, dates and texts are refused."""
    shape_of(given, argument)
    warn_if_shuffled(given, argument)
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = given.resolve_conj() if given.is_complex() else given.double()
    try:
        values = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _not_numbers(given, argument) from error
    is_real = values.dtype == object and all(isinstance(value, Real) for value in values.flat)
    # The kind "V" is that of bfloat16 and the other types of ml_dtypes.
    if not (is_real or (values.dtype.kind in "biufV" and np.can_cast(values.dtype, np.longdouble))):
        raise _not_numbers(given, argument, is_complex=values.dtype.kind == "c")
    with np.errstate(over="ignore"):
        values = values.astype(dtype)
    if finite and not np.isfinite(values).all():
        raise UsageError(f"{argument} holds NaN or an infinity. Give finite numbers.")
    return values


def _not_numbers(given: Any, argument: str, is_complex: bool = False) -> WrongTypeError:
    found = "complex ones" if is_complex else f"a {type(given).__name__}, {short(given)}"
    return WrongTypeError(
        f"{argument} must be numbers that are real, as a list or a numpy, torch or xarray array; "
        f"got {found}."
    )


def per_layer(
    given: Any, layers: Sequence[int | None], shape: tuple[int, ...], argument: str, site: str
) -> np.ndarray:
    """(layer, width), from one vector of ``shape``, or one for each of the layers.

    An xarray's own coordinate of layers says which is whose.
    """
    dim = next((d for d in getattr(given, "dims", ()) if d in LAYER_DIMS), None)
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
    given = given if dim is None else given.transpose(dim, ...)
    found, width = shape_of(given, argument), math.prod(shape)
    if found in (shape, (width,), (1, width)):
        return np.broadcast_to(as_array(given, argument).reshape(width), (len(layers), width))
    if found in ((len(layers), *shape), (len(layers), width)):
        if dim is None and hasattr(given, "dims"):
            raise not_by_layer(argument, given.dims[0], "layer")
        return as_array(given, argument).reshape(len(layers), width)
    several = f", or {(len(layers), *shape)} with one for each layer" if len(layers) > 1 else ""
    raise UsageError(
        f"{argument} has shape {found}, and one row of {site} has {shape}. "
        f"Give a vector of that shape{several}."
    )


def not_by_layer(argument: str, dim: object, layer_dim: str | None) -> UsageError:
    return UsageError(
        f"{argument} has a vector for each {dim!r}, not for each layer. Pick one with "
        f".sel({dim}=...), or rename that dimension to {layer_dim!r}."
    )


def directions_by_layer(
    given: Any, layers: Sequence[int | None], shape: tuple[int, ...], argument: str, site: str
) -> tuple[list[Any], np.ndarray]:
    """Names, and unit vectors as (layer, direction, width).

    ``given`` is one direction as for ``per_layer``, a dict of them, or a matrix with one a row.
    """
    dims = [d for d in getattr(given, "dims", ()) if d not in LAYER_DIMS]
    if isinstance(given, Mapping):
        _require_few(len(given), argument)
        named = {valid_text(str(n), f"A name in {argument}"): d for n, d in given.items()}
        if len(named) < len(given):
            raise UsageError(f"Two names in {argument} are the same as text. Rename one.")
    elif len(dims) > len(shape):
        _require_few(given.sizes[dims[0]], argument)
        names = given[dims[0]].values.tolist()
        require_valid_texts(names, f"A name in {argument}")
        named = {name: given.isel({dims[0]: i}) for i, name in enumerate(names)}
        if len(named) < len(names):
            raise UsageError(f"{argument} has one {dims[0]!r} twice. Give each its own name.")
    elif not dims and len(found := shape_of(given, argument)) > len(shape):
        _require_few(found[0], argument)
        rows = given.to_numpy() if hasattr(type(given), "columns") else given
        named = dict(enumerate(rows))  # type: ignore[arg-type]
    else:
        named = {0: given}  # type: ignore[dict-item]
    if not named:
        raise UsageError(f"{argument} is empty. Give at least one direction.")
    stacked = np.stack([per_layer(d, layers, shape, argument, site) for d in named.values()], 1)
    lengths = np.linalg.norm(stacked.astype(np.float64), axis=-1, keepdims=True)
    if not lengths.all():
        raise UsageError(f"{argument} holds a vector of length 0, which is no direction.")
    return list(named), (stacked / lengths).astype(np.float32)


def _require_few(count: int, argument: str) -> None:
    if count > MOST_DIRECTIONS:
        raise UsageError(f"{argument} has {count:,} directions; the limit is {MOST_DIRECTIONS}.")
