"""``Trace``: a thin front for the store, the analyses and the views."""

from __future__ import annotations

import operator
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.errors import NoSuchRequestError, WrongTypeError
from lensvllm.store.copy import copy_snapshot
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.source import Source


class Trace:
    """Recorded rows and the requests they belong to. ``capture`` and ``open_trace`` make one.

    >>> trace = open_trace("run.zarr")                      # doctest: +SKIP
    >>> trace[0].resid_post.sel(layer=12, position=3)       # doctest: +SKIP
    """

    def __init__(
        self, source: Source, selection: tuple[np.ndarray, np.ndarray] | None = None
    ) -> None:
        self._source = source
        self._selection = selection
        self._selected: Snapshot | None = None

    @property
    def _snapshot(self) -> Snapshot:
        whole = self._source.snapshot()
        if self._selection is None:
            return whole
        if self._selected is None or self._selected.stored is not whole.stored:
            self._selected = whole.take(*self._selection)
        return self._selected

    @property
    def dataset(self) -> xr.Dataset:
        """Every row, as a lazy ``xarray.Dataset``.

        >>> trace.dataset.resid_post.sel(layer=12).mean("token").compute()  # doctest: +SKIP
        """
        return self._snapshot.dataset.copy()

    @property
    def requests(self) -> pd.DataFrame:
        """One line a request, indexed by its number: texts, lengths, settings and labels.

        >>> trace.requests[["prompt", "output", "finish_reason"]]  # doctest: +SKIP
        """
        return self._snapshot.requests.copy()

    @property
    def steps(self) -> pd.DataFrame:
        """One line an engine step: its tokens, its requests, and whether it ran eagerly.

        >>> trace.steps.eager.mean()  # doctest: +SKIP
        """
        return self._snapshot.steps.copy()

    @property
    def path(self) -> str:
        """Where the store lies."""
        return str(self._snapshot.stored.location)

    @property
    def complete(self) -> bool:
        """Whether the last capture into this store ran to the end of its block without error."""
        return bool(self._snapshot.attributes["complete"])

    def token_ids(self, request: int) -> np.ndarray:
        """The whole prompt and output of the request with this number, whichever rows were kept.

        >>> trace.token_ids(0)[: trace.requests.prompt_tokens[0]]  # doctest: +SKIP
        """
        snapshot = self._snapshot
        if request not in snapshot.requests.index:
            raise NoSuchRequestError(
                f"This trace has no request {request!r}; trace.requests.index lists its requests."
            )
        return snapshot.token_ids(request)

    def __len__(self) -> int:
        return len(self._snapshot.requests)

    def __getitem__(self, index: int) -> xr.Dataset:
        """The rows of the ``index``-th request, indexed by ``position``."""
        try:
            index = operator.index(index)
        except TypeError:
            raise WrongTypeError(
                f"trace[{index!r}] needs an integer. For a site use trace.dataset[name], and for "
                "several requests trace.select(request=[...])."
            ) from None
        snapshot = self._snapshot
        numbers = snapshot.requests.index
        if not -len(numbers) <= index < len(numbers):
            raise NoSuchRequestError(
                f"trace[{index}] is out of range: the trace has {len(numbers)} requests."
            )
        rows = snapshot.rows.isel(token=snapshot.row_span(numbers[index]))
        return snapshot.chunked(rows).swap_dims(token="position")

    def __iter__(self) -> Iterator[xr.Dataset]:
        return (self[index] for index in range(len(self)))

    def save(self, store: StoreLike, *, mode: str = "w-", progress: bool = True) -> Trace:
        """Copy this trace, or this selection, to a store of its own and return the copy.

        Request numbers and labels are kept. ``mode="w"`` replaces an existing trace.

        >>> trace.save("run.zarr")  # doctest: +SKIP
        """
        target = Location.parse(store)
        copy_snapshot(self._snapshot, target, mode, progress)
        return Trace(Source.open(target))

    def verify(self) -> None:
        """Read every chunk of the store. Raises ``DamagedStoreError`` naming each bad file.

        >>> open_trace("run.zarr").verify()  # doctest: +SKIP
        """
        self._snapshot.stored.verify()


def open_trace(store: StoreLike) -> Trace:
    """Open a stored trace, from a path or an fsspec URL. It needs neither vLLM nor torch.

    >>> open_trace("run.zarr").plot.expert_utilization()  # doctest: +SKIP
    """
    return Trace(Source.open(Location.parse(store)))
