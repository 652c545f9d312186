"""Running a function over the rows block by block, on dask, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import dask
import numpy as np
import xarray as xr
from dask.sizeof import sizeof
from dask.system import CPU_COUNT

from lensvllm.store.schema import SHARD_BYTES, rows_within

T = TypeVar("T")
RowValues = xr.Variable | np.ndarray
"""Values whose first dimension is ``token``: a lazy site, or a small array in memory."""

LONGEST_BLOCK = 1 << 13
LONGEST_PART = 1 << 16
_WAVE_BYTES = 128 << 20
# Until its wave ends, even a small result keeps the allocator from reusing a chunk's memory.
_WAVE_TASKS_A_THREAD = 16
# Each thread holds a block, so without a cap memory would grow with the number of cores.
_MOST_THREADS = 8


def each_block(
    work: Callable[..., T], *inputs: RowValues, only: np.ndarray | None = None
) -> Iterator[T]:
    """``work`` on each block of the inputs, in the order of the rows, on the active scheduler.

    A task reads its own block, so reading cannot run ahead of the work. Tasks go out in waves
    whose results together stay small, whatever order the scheduler picks. ``only`` lists the rows
    to take, if not all.
    """
    sites = [rows for rows in inputs if isinstance(rows, xr.Variable)]
    row_bytes = sum(math.prod(site.shape[1:]) * site.dtype.itemsize for site in sites)
    step = min(rows_within(SHARD_BYTES, row_bytes), LONGEST_BLOCK)
    threads = dask.config.get("num_workers", None) or min(CPU_COUNT, _MOST_THREADS)
    starts, wave, largest = range(0, len(inputs[0] if only is None else only), step), 2, 1
    while starts:
        parts = (
            slice(at, at + step) if only is None else only[at : at + step] for at in starts[:wave]
        )
        blocks = ([rows[part] for rows in inputs] for part in parts)
        tasks = [dask.delayed(partial(_read_and_work, work, block))() for block in blocks]
        results = list(dask.compute(*tasks, num_workers=threads))
        starts, largest = starts[wave:], max(largest, *map(sizeof, results))
        wave = max(min(8 * wave, _WAVE_BYTES // largest, _WAVE_TASKS_A_THREAD * threads), 2)
        while results:
            yield results.pop(0)


def each_row(work: Callable[..., np.ndarray], *inputs: RowValues) -> np.ndarray:
    """The results of ``work``, which has a small one for each row, joined."""
    return np.concatenate(list(each_block(work, *inputs)))


def row_parts(count: int) -> Iterator[slice]:
    """So many rows in parts, for work on coordinates whose temporary arrays should stay small."""
    return (slice(at, at + LONGEST_PART) for at in range(0, count, LONGEST_PART))


def _read_and_work(work: Callable[..., T], inputs: Sequence[RowValues]) -> T:
    return work(
        *(
            rows.compute(scheduler="synchronous").values if isinstance(rows, xr.Variable) else rows
            for rows in inputs
        )
    )


def sum_groups(
    work: Callable[..., np.ndarray], codes: np.ndarray, count: int, *inputs: RowValues
) -> np.ndarray:
    """The sum over blocks of ``work(codes, groups, *blocks)``, which has a line for each group.

    ``codes`` gives each row's group below ``count``, or -1 to leave the row out unread. ``work``
    sees only the groups in its block, renumbered, so that many groups stay cheap.
    """
    kept = np.flatnonzero(codes >= 0) if codes.min() < 0 else None
    whole = np.empty(0)
    for groups, sums in each_block(partial(_sum_block, work), codes, *inputs, only=kept):
        if not whole.size:
            whole = np.zeros((count, *sums.shape[1:]), sums.dtype)
        whole[slice(None) if len(groups) == count else groups] += sums
    return whole


def _sum_block(
    work: Callable[..., np.ndarray], codes: np.ndarray, *blocks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    groups, local = np.unique(codes, return_inverse=True)
    return groups, work(local, len(groups), *blocks)


def sum_rows(codes: np.ndarray, groups: int, values: np.ndarray) -> np.ndarray:
    """Each group's sum of ``values``, in float64."""
    if groups == 1:
        return values.sum(0, np.float64)[None]
    order = np.argsort(codes, kind="stable")
    runs = np.split(order, np.searchsorted(codes[order], np.arange(1, groups)))
    return np.stack([values[run].sum(0, np.float64) for run in runs])
