"""Reading one commit's arrays, so that a lost chunk or a replaced store is an error."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing
from zarr.storage import WrapperStore

from lensvllm.errors import DamagedStoreError
from lensvllm.store.column import chunk_shape, file_rows, numpy_dtype, open_array
from lensvllm.store.location import Location
from lensvllm.store.manifest import KEY, Manifest

_RETRY_SECONDS = (0.02, 0.2)


class _StrictStore(WrapperStore):
    """zarr reads an absent file as fill values. Here every committed chunk must exist."""

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        return _present(await self._store.get(key, prototype, byte_range), key)

    def get_sync(self, key: str, **options: Any) -> Any:
        return _present(self._store.get_sync(key, **options), key)


def _present(value: Any, key: str) -> Any:
    # Not FileNotFoundError, which zarr's bulk readers take for an empty chunk.
    if value is None or not len(value):
        raise LookupError(f"the file {key} is missing or empty")
    return value


@dataclass(frozen=True)
class StoredArrays:
    location: Location
    manifest: Manifest

    def __dask_tokenize__(self) -> tuple[str, str]:
        return str(self.location), self.manifest.trace_id

    def load(self, path: str) -> np.ndarray:
        return self.read(path, (slice(None),))

    def read(self, path: str, key: tuple[Any, ...]) -> np.ndarray:
        document = self.manifest.nodes[path]
        if not document["shape"][0]:
            return np.empty(document["shape"], numpy_dtype(document))[key]
        array = open_array(_StrictStore(self.location.zarr_store()), path, document)
        # A writer replaces the last shard between our reads of its index and of its chunks.
        for pause in (*_RETRY_SECONDS, None):
            try:
                values = array.oindex[key]
            except MemoryError:
                raise
            except Exception as error:
                self._require_same_trace()
                if pause is None:
                    raise self._damage(path, key[0], error) from error
                time.sleep(pause)
            else:
                break
        self._require_same_trace()
        return np.asarray(values, numpy_dtype(document))

    def read_rows(self, path: str, key: tuple[Any, ...]) -> np.ndarray:
        """Like ``read``, but quick and in bounded memory for scattered ascending rows."""
        rows = key[0]
        document = self.manifest.nodes[path]
        if any(isinstance(part, np.ndarray) for part in key[1:]) and isinstance(rows, slice):
            # The slices that stand in for a list read more than it, so take a shard at a time.
            rows = np.arange(*rows.indices(document["shape"][0]))
        if not isinstance(rows, np.ndarray) or not len(rows):
            return self.read(path, key)
        skips_a_chunk = np.diff(rows // chunk_shape(document)[0]) > 1
        cuts = np.flatnonzero(skips_a_chunk | (np.diff(rows // file_rows(document)) > 0)) + 1
        return np.concatenate(
            [
                self._read_slices(path, (slice(run[0], run[-1] + 1), *key[1:]))[run - run[0]]
                for run in np.split(rows, cuts)
            ]
        )

    def _read_slices(self, path: str, key: tuple[Any, ...]) -> np.ndarray:
        """Inside a shard, zarr reads an ascending list of layers ten times slower than slices."""
        for dim, wanted in enumerate(key):
            if isinstance(wanted, np.ndarray) and len(wanted):
                chunks = wanted // chunk_shape(self.manifest.nodes[path])[dim]
                axis = sum(isinstance(part, slice) for part in key[:dim])
                parts = []
                for run in np.split(wanted, np.flatnonzero(np.diff(chunks) > 1) + 1):
                    span = (*key[:dim], slice(run[0], run[-1] + 1), *key[dim + 1 :])
                    parts.append(self._read_slices(path, span).take(run - run[0], axis))
                return np.concatenate(parts, axis)
        return self.read(path, key)

    def verify(self) -> None:
        """Read every chunk, and name each file that is damaged."""
        self._require_same_trace()
        faults = []
        for path, document in self.manifest.arrays().items():
            step = file_rows(document)
            for start in range(0, document["shape"][0], step):
                try:
                    self.read(path, (slice(start, start + step),))
                except DamagedStoreError as error:
                    name = ".".join([f"c.{start // step}"] + ["0"] * (len(document["shape"]) - 1))
                    faults.append(f"{path}/{name} ({error.__cause__ or error})")
                if len(faults) == 10:
                    raise self._damaged_files([*faults, "and maybe more"])
        if faults:
            raise self._damaged_files(faults)

    def _require_same_trace(self) -> None:
        root = self.location.read(KEY)
        if root is None or self.manifest.trace_id.encode() not in root:
            raise DamagedStoreError(
                f"The trace at {self.location} was {'removed' if root is None else 'replaced'} "
                "after this object was made from it. Use the new capture's trace, or call "
                "open_trace() again."
            )

    def _damage(self, path: str, rows: Any, error: Exception) -> DamagedStoreError:
        where = f" from row {rows.start or 0}" if isinstance(rows, slice) else ""
        return DamagedStoreError(
            f"Cannot read {path}{where} in {self.location}: {error}. trace.verify() lists the "
            "damaged files; restore them from a copy, or capture again."
        )

    def _damaged_files(self, faults: list[str]) -> DamagedStoreError:
        return DamagedStoreError(
            f"{self.location} is damaged:\n  " + "\n  ".join(faults) + "\n"
            "Restore these files from a copy, or capture again."
        )


@dataclass(eq=False)
class LazyArray(BackendArray):
    """A stored array for xarray to index lazily; ``convert`` maps its values one by one."""

    stored: StoredArrays
    path: str
    dtype: np.dtype
    convert: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self.stored.manifest.nodes[self.path]["shape"])

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        values = self.stored.read_rows(self.path, key)
        return values if self.convert is None else np.asarray(self.convert(values), self.dtype)
