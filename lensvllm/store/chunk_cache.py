"""Reading one request after another, without decoding the chunk that they share each time."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from lensvllm.store.arrays import StoredArrays, take
from lensvllm.store.shards import Grid
from lensvllm.store.threads import in_threads

_SITE_CHUNKS = 128
_COLUMN_CHUNKS = 24


class CachedArrays(StoredArrays):
    """The same arrays. A read of fewer rows than a chunk has goes through the latest chunks."""

    def __init__(self, inner: StoredArrays) -> None:
        super().__init__(inner.location, inner.manifest)
        self._inner = inner
        self._of_sites = lru_cache(_SITE_CHUNKS)(partial(_chunk, inner))
        self._of_columns = lru_cache(_COLUMN_CHUNKS)(partial(_chunk, inner))

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedArrays, (self._inner,)

    def read_into(
        self, path: str, rows: np.ndarray, others: list[np.ndarray], values: np.ndarray
    ) -> None:
        grid = Grid.of(self.document(path))
        if rows[-1] - rows[0] >= grid.band_rows:
            return self._inner.read_into(path, rows, others, values)
        chunk = partial(self._of_sites if others else self._of_columns, path, grid.band_rows)
        bands, within = np.divmod(rows, grid.band_rows)
        cut = int(bands.searchsorted(bands[-1]))
        for run in filter(lambda run: run.start < run.stop, (slice(0, cut), slice(cut, len(rows)))):
            band = int(bands[run.start])
            if grid.band_chunks == 1:
                values[run] = take(chunk(band, None), [within[run], *others])
                continue
            is_remote = not self.location.folder
            layers = in_threads(partial(chunk, band), others[0].tolist(), waiting=is_remote)
            for place, layer in enumerate(layers):
                values[run, place] = take(layer, [within[run], *others[1:]])


def _chunk(stored: StoredArrays, path: str, rows: int, band: int, layer: int | None) -> np.ndarray:
    span = slice(band * rows, (band + 1) * rows)
    return stored.read(path, (span,) if layer is None else (span, layer))
