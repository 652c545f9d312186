"""Stored arrays and labels, for xarray to index without reading them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from lensvllm.store.arrays import Key, StoredArrays

_TEXT_ROWS = 1 << 16


class _Lazy(BackendArray):
    shape: tuple[int, ...]

    def at(self, rows: np.ndarray | None) -> indexing.LazilyIndexedArray:
        """These rows, or all. ``isel`` would make a copy of their numbers for every variable."""
        rest = [slice(None)] * (self.ndim - 1)
        key = None if rows is None else indexing.OuterIndexer((rows, *rest))
        return indexing.LazilyIndexedArray(self, key)

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def __deepcopy__(self, _memo: Any) -> _Lazy:
        return self

    def _read(self, key: Key) -> np.ndarray:
        raise NotImplementedError


@dataclass(eq=False)
class LazyArray(_Lazy):
    """A stored array; ``convert`` maps its values one by one."""

    stored: StoredArrays
    path: str
    dtype: np.dtype
    convert: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.stored.document(self.path)["shape"])

    def _read(self, key: Key) -> np.ndarray:
        if self.convert is not None:
            return np.asarray(self.convert(self.stored.read(self.path, key)), self.dtype)
        if self.dtype.kind == "O" and len(key) == 1:
            rows = np.arange(*key[0].indices(len(self))) if isinstance(key[0], slice) else key[0]
            if np.size(rows) > _TEXT_ROWS:
                return self._read_texts(rows)
        return self.stored.read(self.path, key)

    def _read_texts(self, rows: np.ndarray) -> np.ndarray:
        """Equal texts become one object, since an object takes some 60 bytes."""
        texts = np.empty(len(rows), object)
        seen: dict[str, str] = {}
        for start in range(0, len(rows), _TEXT_ROWS):
            part = slice(start, start + _TEXT_ROWS)
            block = self.stored.read(self.path, (rows[part],)).tolist()
            texts[part] = list(map(seen.setdefault, block, block))
        return texts


@dataclass(eq=False)
class LazyLabel(_Lazy):
    """A label of rows, which stays as its codes until it is read."""

    codes: np.ndarray
    table: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.table.dtype

    def _read(self, key: Key) -> np.ndarray:
        return np.asarray(self.table[self.codes[key]], self.dtype)
