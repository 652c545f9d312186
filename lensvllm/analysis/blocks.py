"""Running a function over the rows block by block, on dask, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import dask
import numpy as np
import xarray as xr
from dask.system import CPU_COUNT

from lensvllm.store.schema import SHARD_BYTES, rows_within

T = TypeVar("T")
Rows = xr.Variable | np.ndarray
"""Values whose first dimension is ``token``: a lazy site, or a small array in memory."""

BLOCK_BYTES = SHARD_BYTES
LONGEST_BLOCK = 1 << 13
# Each thread holds a block, so without a cap memory would grow with the number of cores.
_MOST_THREADS = 8
_FAN_IN = 4


def fold(work: Callable[..., T], merge: Callable[[T, T], T], *inputs: Rows) -> T:
    """``work`` on each block of the inputs, and the results merged in the order of the rows.

    A task reads its own block, so no scheduler can read far ahead of the work.
    """
    row_bytes = sum(
        math.prod(rows.shape[1:]) * rows.dtype.itemsize for rows in inputs if rows.ndim > 1
    )
    step = min(rows_within(BLOCK_BYTES, row_bytes), LONGEST_BLOCK)
    tasks = [
        dask.delayed(partial(_read_and_work, work, [rows[at : at + step] for rows in inputs]))()
        for at in range(0, len(inputs[0]), step)
    ]
    merge_all = dask.delayed(partial(reduce, merge))
    while len(tasks) > 1:
        tasks = [merge_all(tasks[at : at + _FAN_IN]) for at in range(0, len(tasks), _FAN_IN)]
    return compute(tasks[0])


def compute(lazy: Any) -> Any:
    threads = dask.config.get("num_workers", None) or min(CPU_COUNT, _MOST_THREADS)
    return lazy.compute(num_workers=threads)


def _read_and_work(work: Callable[..., T], inputs: Sequence[Rows]) -> T:
    return work(
        *(
            rows.compute(scheduler="synchronous").values if isinstance(rows, xr.Variable) else rows
            for rows in inputs
        )
    )


class Sums(NamedTuple):
    """Sums for just the groups that some blocks have met, so that many groups stay cheap."""

    groups: np.ndarray
    values: np.ndarray

    def merge(self, other: Sums) -> Sums:
        if np.array_equal(self.groups, other.groups):
            return Sums(self.groups, self.values + other.values)
        groups = np.union1d(self.groups, other.groups)
        values = np.zeros((len(groups), *self.values.shape[1:]), self.values.dtype)
        values[np.searchsorted(groups, self.groups)] = self.values
        values[np.searchsorted(groups, other.groups)] += other.values
        return Sums(groups, values)


def sum_groups(
    work: Callable[..., np.ndarray], codes: np.ndarray, count: int, *inputs: Rows
) -> np.ndarray:
    """The sum over blocks of ``work(codes, groups, *blocks)``, which has a line for each group.

    ``codes`` gives each row's group below ``count``, or -1 to leave the row out unread.
    """
    if codes.min() < 0:
        kept = np.flatnonzero(codes >= 0)
        codes, inputs = codes[kept], tuple(rows[kept] for rows in inputs)
    sums = fold(partial(_sum_block, work), Sums.merge, codes, *inputs)
    if len(sums.groups) == count:
        return sums.values
    whole = np.zeros((count, *sums.values.shape[1:]), sums.values.dtype)
    whole[sums.groups] = sums.values
    return whole


def _sum_block(work: Callable[..., np.ndarray], codes: np.ndarray, *blocks: np.ndarray) -> Sums:
    groups, local = np.unique(codes, return_inverse=True)
    return Sums(groups, work(local, len(groups), *blocks))


def sum_rows(codes: np.ndarray, groups: int, values: np.ndarray) -> np.ndarray:
    """Each group's sum of ``values``, in float64."""
    if groups == 1:
        return values.sum(0, np.float64)[None]
    order = np.argsort(codes, kind="stable")
    runs = np.split(order, np.searchsorted(codes[order], np.arange(1, groups)))
    return np.stack([values[run].sum(0, np.float64) for run in runs])


def summed(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """The ``work`` for ``sum_groups`` that adds up a function of each row."""
    return partial(_apply_and_sum, function)


def _apply_and_sum(
    function: Callable[..., np.ndarray], codes: np.ndarray, groups: int, *blocks: np.ndarray
) -> np.ndarray:
    return sum_rows(codes, groups, function(*blocks))
