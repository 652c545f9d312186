"""What hooks saved: a table for each kind of result, with a line for each row and layer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lensvllm.errors import DamagedStoreError
from lensvllm.store import schema
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.joined_arrays import JoinedArrays
from lensvllm.store.manifest import Manifest
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.waiting import WaitingArrays
from lensvllm.store.writer import Writer

_GROUP = "saved"
COLUMNS = {"request": "int64", "position": "int32", "token_id": "int32", "layer": "int32"}
"""Beside ``values``. ``layer`` is -1 at a site that has none."""


class Kind(NamedTuple):
    name: str
    site: str
    dtype: str
    shape: tuple[int, ...]
    """Of one row's result."""


Table = dict[str, np.ndarray]
Saved = dict[Kind, Table]


def merged(several: Iterable[Saved]) -> Saved:
    tables: dict[Kind, list[Table]] = defaultdict(list)
    for saved in several:
        for kind, table in saved.items():
            tables[kind].append(table)
    return {
        kind: {name: np.concatenate([table[name] for table in some]) for name in some[0]}
        for kind, some in tables.items()
    }


def taken(table: Table, lines: np.ndarray | slice) -> Table:
    return {name: column[lines] for name, column in table.items()}


def numbered(saved: Saved, number: int) -> Saved:
    """One request's tables, under this number."""
    return {k: t | {"request": np.full(len(t["position"]), number)} for k, t in saved.items()}


def by_request(saved: Saved) -> dict[int, Saved]:
    """Each request's own lines, in their order."""
    split: dict[int, Saved] = defaultdict(dict)
    for kind, table in saved.items():
        order = np.argsort(table["request"], kind="stable")
        numbers, starts = np.unique(table["request"][order], return_index=True)
        for number, lines in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            split[number][kind] = taken(table, lines)
    return split


def read_saved(stored: StoredArrays, numbers: np.ndarray) -> Saved:
    """The lines of the requests with these numbers."""
    if isinstance(stored, JoinedArrays):
        return merged(_joined(stored, numbers))
    if not isinstance(stored, WaitingArrays):
        return _read(stored, numbers)
    try:
        return merged([read_saved(stored.main, numbers), *_waiting(stored, numbers)])
    except DamagedStoreError as error:
        return merged([read_saved(stored.main, numbers), *_waiting(stored.moved(error), numbers)])


def selected_saved(snapshot: Snapshot) -> Saved:
    """The lines of the selected requests, without those of the rows that are left out."""
    stored = snapshot.stored
    saved = read_saved(stored, snapshot.requests.index.to_numpy())
    if not saved or snapshot.row_numbers is None:
        return saved
    left_out = np.delete(
        stored.load("request") << 32 | stored.load("position"), snapshot.row_numbers
    )
    kept = {k: ~np.isin(t["request"] << 32 | t["position"], left_out) for k, t in saved.items()}
    return {kind: taken(saved[kind], lines) for kind, lines in kept.items() if lines.any()}


class SavedWriter:
    """Appends to a writer's tables, and adds those that it lacks."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._groups: dict[Kind, str] = {}

    def append(self, saved: Saved) -> None:
        for kind, table in saved.items():
            group = self._groups.get(kind) or self._open(kind)
            columns = {name: table[name] for name in COLUMNS}
            if (values := table["values"]).size:
                columns["values"] = values.reshape(len(values), -1).view(_real(kind))
            self._writer.append({f"{group}/{name}": part for name, part in columns.items()})

    def _open(self, kind: Kind) -> str:
        groups = _groups(self._writer.committed().manifest)
        self._groups[kind] = group = groups.get(kind, f"{_GROUP}/{len(groups)}")
        dim = group.replace("/", "_")
        arrays = {name: schema.column(dim, dtype) for name, dtype in COLUMNS.items()}
        if size := math.prod(kind.shape) * np.dtype(kind.dtype).itemsize:
            chunk = (min(schema.rows_within(schema.CHUNK_BYTES, size), arrays["layer"].chunks[0]),)
            shape = (size // _real(kind).itemsize,)
            layout = (*chunk, *shape), (*chunk, *shape), shape
            arrays["values"] = schema.ArraySpec((dim, "channel"), _real(kind).name, *layout)
        if kind not in groups:
            nodes = {_GROUP: schema.group_document(), group: schema.group_document(kind._asdict())}
            self._writer.add_nodes(
                nodes | {f"{group}/{n}": a.document() for n, a in arrays.items()}
            )
        for name in arrays:
            self._writer.open_array(f"{group}/{name}")
        return group


def _real(kind: Kind) -> np.dtype:
    """A complex number is stored as its two parts."""
    return np.empty(0, kind.dtype).real.dtype


def _groups(manifest: Manifest) -> dict[Kind, str]:
    paths = (path for path in manifest.nodes if path.rpartition("/")[0] == _GROUP)
    found = {p: manifest.nodes[p]["attributes"] for p in sorted(paths, key=lambda p: (len(p), p))}
    return {Kind(a["name"], a["site"], a["dtype"], tuple(a["shape"])): p for p, a in found.items()}


def _joined(stored: JoinedArrays, numbers: np.ndarray) -> Iterator[Saved]:
    for part, own, first in zip(
        stored.parts, stored.requests, stored.offsets["request"], strict=False
    ):
        here = np.flatnonzero(np.isin(first + np.arange(len(own)), numbers))
        yield _with_numbers(part, own[here], first + here)


def _waiting(stored: WaitingArrays, numbers: np.ndarray) -> Iterator[Saved]:
    new = stored.first_number + np.arange(len(stored.places))
    for number, part in stored.parts.items():
        here = (stored.places["part"] == number) & np.isin(new, numbers)
        if here.any() and (_groups(part.manifest) or isinstance(part, WaitingArrays)):
            own = part.read("requests/request", (stored.places["request"][here, 0],))
            yield _with_numbers(part, own, new[here])


def _with_numbers(stored: StoredArrays, own: np.ndarray, new: np.ndarray) -> Saved:
    order = np.argsort(own)
    return {
        kind: table | {"request": new[order][own[order].searchsorted(table["request"])]}
        for kind, table in read_saved(stored, own).items()
    }


def _read(stored: StoredArrays, numbers: np.ndarray) -> Saved:
    saved = {}
    for kind, group in _groups(stored.manifest).items():
        if len(lines := np.flatnonzero(np.isin(stored.load(f"{group}/request"), numbers))):
            names = stored.manifest.arrays(group)
            table = {name: stored.read(f"{group}/{name}", (lines,)) for name in names}
            values = table.get("values", np.empty(0, kind.dtype)).view(kind.dtype)
            saved[kind] = table | {"values": values.reshape(len(lines), *kind.shape)}
    return saved
