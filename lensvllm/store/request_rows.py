"""One request's rows as a Dataset, made quickly enough for a loop over many thousands.

The result equals ``dataset.isel(token=span).swap_dims(token="position")``. Those calls and
``chunk`` take milliseconds to check what is known here, so it is put together from its variables.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any
from uuid import uuid4

import dask.core
import numpy as np
import xarray as xr
from xarray.core import indexing
from xarray.indexes import PandasIndex

from lensvllm.plan.sites import OWN_LAYER_DIMS
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.lazy import LazyArray
from lensvllm.store.schema import CHUNK_BYTES


class RequestRows:
    def __init__(self, stored: StoredArrays, whole: xr.Dataset, block_rows: int) -> None:
        """``whole`` gives the variables, their attributes and the selected layers."""
        self._stored, self._whole, self._block_rows = stored, whole, block_rows
        self._sites, self._coordinates = set(whole.data_vars), set(whole.coords)
        self._indexes = dict(whole.xindexes)
        self._layers: dict[Hashable, np.ndarray] = {
            dim: np.searchsorted(recorded, whole[dim])
            for dim, recorded in stored.manifest.layout.layer_axes.items()
            if dim in whole.coords
        }

    def dataset(self, rows: np.ndarray, labels: Mapping[Any, np.ndarray]) -> xr.Dataset:
        """``rows`` are stored rows, ascending, and ``labels`` has each label's values for them."""
        positions = self._stored.read("position", (rows,))
        index = PandasIndex(positions, "position", positions.dtype)
        variables = {}
        for name, like in self._whole.variables.items():
            if like.dims[0] != "token":
                variables[name] = like.copy(deep=False)
            elif name == "position":
                variables |= index.create_variables({name: like})
            elif name in self._sites:
                dims, values = ("position", *like.dims[1:]), self._in_blocks(str(name), like, rows)
                variables[name] = SiteVariable(dims, values, like.attrs, fastpath=True)
            else:
                values = labels[name] if name in labels else self._lazy(str(name), like, rows)
                variables[name] = xr.Variable(("position",), values, like.attrs, fastpath=True)
        return xr.Dataset._construct_direct(
            variables,
            set(self._coordinates),
            attrs=dict(self._whole.attrs),
            indexes={"position": index, **self._indexes},
        )

    def _lazy(self, name: str, like: xr.Variable, rows: np.ndarray) -> Any:
        return indexing.MemoryCachedArray(LazyArray(self._stored, name, like.dtype).at(rows))

    def _in_blocks(self, site: str, like: xr.Variable, rows: np.ndarray) -> Any:
        from dask.array import Array

        parts = [_cut(rows, self._block_rows)]
        for dim, size in zip(like.dims[1:], like.shape[1:], strict=True):
            parts.append([self._layers.get(dim, range(size))])
        if like.ndim > 1 and like.dims[1] in ("layer", *OWN_LAYER_DIMS):
            # Small layers share a task, since a task costs more than reading one of them.
            layer_bytes = len(rows) * like.dtype.itemsize * math.prod(like.shape[2:])
            parts[1] = _cut(parts[1][0], max(CHUNK_BYTES // max(layer_bytes, 1), 1))
        name = f"{site}-{uuid4().hex}"
        places = product(*(range(len(along)) for along in parts))
        tasks = {
            (name, *place): (_Read(self._stored, site, key),)
            for place, key in zip(places, product(*parts), strict=True)
        }
        chunks = tuple(tuple(map(len, along)) for along in parts)
        return Array(tasks, name, chunks, meta=np.empty((0,) * like.ndim, like.dtype))


def _cut(indexes: np.ndarray, step: int) -> list[Any]:
    return [indexes[at : at + step] for at in range(0, max(len(indexes), 1), step)]


@dataclass(eq=False)
class _Read:
    stored: StoredArrays
    site: str
    key: tuple[Any, ...]

    def __call__(self) -> np.ndarray:
        key = tuple(slice(None) if isinstance(part, range) else part for part in self.key)
        return self.stored.read(self.site, key)


class SiteVariable(xr.Variable):
    """``values`` runs a lone read, or a part of one, without dask's scheduler.

    Scheduling takes several times as long as such a read. The data is a plain dask array.
    """

    __slots__ = ()

    @property
    def values(self) -> np.ndarray:
        data: Any = self._data
        if self.chunks and data.npartitions == 1 and len(data.dask) <= 2:
            tasks = dict(data.dask)
            if any(type(t) is tuple and isinstance(t[0], _Read) for t in tasks.values()):
                return np.asarray(dask.core.get(tasks, [(data.name, *[0] * data.ndim)])[0])
        return super().values

    @values.setter
    def values(self, values: Any) -> None:
        self.data = values
