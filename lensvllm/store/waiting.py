"""Reading the requests that finished before their turn, as if they followed the store's others.

They lie in small stores of their own, which the root's commit names. See ``request_writer.py``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lensvllm.errors import DamagedStoreError, StoreNotFoundError
from lensvllm.store import schema
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.location import Location
from lensvllm.store.manifest import WAITING, Manifest

FINGERPRINTS = "corpus/fingerprint"
PROMPT_CODES = "prompt_code"
"""In the group of a label that ``collect`` was given: a code for each ``prompt_index``."""

_DIMS = ("request", "token", "request_token")
PLACE = np.dtype([("key", "i8"), ("part", "i8"), *((dim, "i8", 2) for dim in _DIMS)])
"""Where one request lies: in which part, and along each dimension its start and its length."""
_SAMPLE_BITS = 24
_WHOLE_STORE = 0
"""The number of no real part."""


def request_key(prompt_index: Any, sample: Any) -> Any:
    """Names a request wherever it is stored, and sorts in the order submitted."""
    return prompt_index << _SAMPLE_BITS | sample


def request_keys(stored: StoredArrays) -> np.ndarray:
    return request_key(stored.load("requests/prompt_index"), stored.load("requests/sample"))


def places_in(stored: StoredArrays, part: int) -> np.ndarray:
    """The ``PLACE`` of each of a store's requests."""
    places = np.empty(stored.manifest.length("requests/request"), PLACE)
    places["key"], places["part"] = request_keys(stored), part
    tokens = stored.load("requests/prompt_tokens") + stored.load("requests/output_tokens")
    lengths = np.ones(len(places), int), stored.load("requests/rows"), tokens
    for dim, length in zip(_DIMS, lengths, strict=True):
        places[dim] = np.stack([length.cumsum(dtype=np.int64) - length, length], 1)
    return places


def part_location(store: Location, part: int | str) -> Location:
    return replace(store, path=f"{store.path}/{WAITING}/{part}")


def open_parts(stored: StoredArrays) -> tuple[dict[int, StoredArrays], np.ndarray]:
    """A commit's parts by number, and the places of the requests that still wait, in order."""
    parts, found = {}, [np.empty(0, PLACE)]
    for name, count in stored.manifest.waiting.items():
        location = part_location(stored.location, name)
        try:
            parts[int(name)] = part = StoredArrays(location, Manifest.read(location))
        except StoreNotFoundError:
            raise DamagedStoreError(
                f"{location} is missing, and held finished requests. Restore it from a copy."
            ) from None
        found.append(places_in(part, int(name))[:count])
    places = np.concatenate(found)
    if len(places):
        places = places[~np.isin(places["key"], request_keys(stored))]
    return parts, places[np.argsort(places["key"])]


def open_arrays(location: Location) -> StoredArrays:
    """A store's last commit, with any waiting requests."""
    return with_waiting(StoredArrays(location, Manifest.read(location)))


def with_waiting(stored: StoredArrays) -> StoredArrays:
    if not stored.manifest.waiting:
        return stored
    try:
        return WaitingArrays.of(stored, *open_parts(stored))
    except DamagedStoreError as error:
        return _after_move(stored, error)


def _after_move(stored: StoredArrays, error: DamagedStoreError) -> StoredArrays:
    """The latest commit, if a writer has emptied a part since. Otherwise ``error`` stands."""
    seen, latest = stored.manifest, Manifest.read(stored.location)
    if latest.trace_id != seen.trace_id or latest.waiting.keys() >= seen.waiting.keys():
        raise error
    return with_waiting(StoredArrays(stored.location, latest))


@dataclass(frozen=True, eq=False)
class WaitingArrays(StoredArrays):
    """The requests of ``main``, and then those at ``places`` under the next numbers."""

    main: StoredArrays = field(kw_only=True)
    parts: dict[int, StoredArrays] = field(kw_only=True)
    places: np.ndarray = field(kw_only=True)
    paths: Sequence[str] = field(kw_only=True)
    """The arrays that have values in the parts."""
    labels: dict[str, str] = field(kw_only=True)
    """From the path of a label's codes to that of its ``PROMPT_CODES``."""
    _moved: list[WaitingArrays] = field(default_factory=list, init=False)

    @classmethod
    def of(
        cls, main: StoredArrays, parts: dict[int, StoredArrays], places: np.ndarray
    ) -> WaitingArrays:
        nodes, labels = main.manifest.nodes | main.columns, {}
        columns = [path for path in main.columns if nodes[path]["dimension_names"][0] in _DIMS]
        paths = [*main.manifest.layout.sites, *columns, "requests/token_ids"]
        if all(FINGERPRINTS in part.manifest.nodes for part in parts.values()):
            paths.append(FINGERPRINTS)
            by_prompt = (path for path in nodes if path.endswith(f"/{PROMPT_CODES}"))
            labels = {path.removesuffix(PROMPT_CODES) + "code": path for path in by_prompt}
        added = {dim: int(places[dim][:, 1].sum()) for dim in _DIMS}
        for path in (*paths, *labels):
            rows = nodes[path]["shape"][0] + added[nodes[path]["dimension_names"][0]]
            nodes[path] = schema.with_rows(nodes[path], rows)
        attributes = {k: v for k, v in main.manifest.attributes.items() if k != WAITING}
        own: dict[str, Any] = {"parts": parts, "places": places, "paths": paths, "labels": labels}
        return cls(main.location, Manifest(attributes, nodes), main=main, **own)

    def __dask_tokenize__(self) -> tuple[str, str]:
        # A later commit can have as many rows, in another order.
        place, trace_id = self.main.__dask_tokenize__()
        return place, f"{trace_id} {self.first_number} {self.main.manifest.waiting}"

    @cached_property
    def first_number(self) -> int:
        return int(self.main.read("requests/request", (slice(-1, None),)).max(initial=-1)) + 1

    def read_into(
        self, path: str, rows: np.ndarray, others: list[np.ndarray], values: np.ndarray
    ) -> None:
        if path not in self.paths and path not in self.labels:
            self.main.read_into(path, rows, others, values)
            return
        before = self.main.document(path)["shape"][0]
        if cut := int(rows.searchsorted(before)):
            self.main.read_into(path, rows[:cut], others, values[:cut])
        if cut < len(rows):
            self._read_waiting(path, rows[cut:] - before, others, values[cut:])

    def band_starts(self, path: str) -> np.ndarray:
        starts = super().band_starts(path)
        return np.union1d(starts, self.main.band_starts(path))

    def verify(self) -> None:
        self.main.verify()
        try:
            for part in self.parts.values():
                part.verify()
        except DamagedStoreError as error:
            _after_move(self.main, error).verify()

    def moved(self, error: DamagedStoreError) -> WaitingArrays:
        """After a part could not be read: the same requests, where a writer has since put them."""
        if _WHOLE_STORE in self.parts:
            raise error
        if not self._moved:
            latest = _after_move(self.main, error)
            places = places_in(latest, _WHOLE_STORE)
            order = np.argsort(places["key"])
            places = places[order[places["key"].searchsorted(self.places["key"], sorter=order)]]
            self._moved.append(replace(self, parts={_WHOLE_STORE: latest}, places=places))
        return self._moved[0]

    def _read_waiting(
        self, path: str, rows: np.ndarray, others: list[np.ndarray], values: np.ndarray
    ) -> None:
        """``rows`` count from the first waiting one."""
        dim = self.document(path)["dimension_names"][0]
        index = self._ends[dim].searchsorted(rows, "right")
        if path in ("request", "requests/request"):
            values[:] = self.first_number + index
            return
        if path in self.labels:
            prompts = self.places["key"][index] >> _SAMPLE_BITS
            values[:] = self.main.read(self.labels[path], (prompts,))
            return
        parts, stops = self.places["part"][index], self.places[dim][index].sum(1)
        own = stops - (self._ends[dim][index] - rows)
        try:
            for part in np.unique(parts).tolist():
                here = np.flatnonzero(parts == part)
                values[here] = self.parts[part].read(path, (own[here], *others))
        except DamagedStoreError as error:
            self.moved(error)._read_waiting(path, rows, others, values)

    @cached_property
    def _ends(self) -> dict[str, np.ndarray]:
        return {dim: self.places[dim][:, 1].cumsum() for dim in _DIMS}
