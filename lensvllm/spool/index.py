"""Finding a request's rows in one spool, whatever order the scheduler computed them in."""

from __future__ import annotations

import itertools
import mmap
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from lensvllm.disk import require_space
from lensvllm.spool.fields import INDEX, SPAN, Field, step_layout
from lensvllm.spool.files import SpoolReader, StepLog, part_path, write_all
from lensvllm.store.threads import in_threads, threads_for_work

ROW = np.dtype(
    [
        ("position", "i4"),
        ("token_id", "i4"),
        ("step", "i8"),
        ("segment", "i4"),
        ("offset", "i8"),
        ("step_rows", "i4"),
        ("row", "i4"),
    ]
)
"""One computation of one position, and where it lies in the spool."""

_SPARSE = 0.25
"""Segments in which less than this share of the rows is still wanted are copied and removed."""
_FEWEST_SEGMENTS = 2
_PIECE_BYTES = 8 << 20
_THREADED_BYTES = 4 << 20


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays of ``ROW``, end to end. ``np.concatenate`` is slow to compare their types."""
    return parts[0] if len(parts) == 1 else np.frombuffer(bytearray().join(parts), ROW)  # type: ignore[arg-type]


class SpoolIndex:
    def __init__(self, reader: SpoolReader, fields: tuple[Field, ...]) -> None:
        self.fields = fields
        self._reader = reader
        self._rows: dict[str, list[np.ndarray]] = defaultdict(list)
        self._copied: dict[str, list[np.ndarray]] = {}
        """Earlier rows than ``_rows``, in a file for each request. Its segment is negative."""
        self._files = itertools.count(-1, -1)
        self._row_bytes = sum(field.slots * field.row_bytes for field in fields)

    def update(self, live: Container[str]) -> list[StepLog]:
        """Take in the steps logged since the last call, for the live requests, and return them."""
        entries = list(self._reader.new_entries())
        numbers: dict[str, int] = {}
        parts, owners = [], []
        for entry in entries:
            if entry["rows"]:
                owner, rows = self._read_index(entry)
                known = [numbers.setdefault(i, len(numbers)) for i in entry["request_ids"]]
                # Rows past the last request are padding.
                owners.append(np.array([*known, -1])[owner])
                parts.append(rows)
        if parts:
            owner = np.concatenate(owners)
            order = np.argsort(owner, kind="stable")
            rows = joined(parts)[order]
            bounds = np.searchsorted(owner[order], np.arange(len(numbers) + 1)).tolist()
            for request_id, (start, end) in zip(numbers, pairwise(bounds), strict=True):
                if request_id in live and start < end:
                    self._rows[request_id].append(rows[start:end].copy())
        return entries

    def latest(self, request_id: str, positions: range) -> np.ndarray:
        """The last computation of each of the positions that has one, by position."""
        rows = joined([*self._copied.get(request_id, ()), *self._rows.get(request_id, ())])
        found, first = rows["position"], int(rows["position"][0]) if len(rows) else 0
        if found.tobytes() == np.arange(first, first + len(rows), dtype=found.dtype).tobytes():
            # The usual case: each was computed once, in order.
            return rows[max(positions.start - first, 0) : max(positions.stop - first, 0)]
        rows = rows[(found >= positions.start) & (found < positions.stop)][::-1]
        return rows[np.unique(rows["position"], return_index=True)[1]]

    def gather(self, rows: np.ndarray, only: Field | None = None) -> dict[str, np.ndarray]:
        """Each field's values for the given rows, as (row, slot, width), in its ``carrier``.

        They may be views of the spool, so let go of them before ``trim``.
        """
        fields = [only] if only else [field for field in self.fields if field not in (INDEX, SPAN)]
        return self._carried(rows, fields)

    def take_all(self) -> dict[str, np.ndarray]:
        """Each request's rows, as computed. The index forgets them, and the spool stays."""
        taken, self._rows = self._rows, defaultdict(list)
        return {request_id: joined(rows) for request_id, rows in taken.items()}

    def trim(self, live: Container[str], compact: bool = False) -> None:
        """Forget all other requests, and remove the segments that only they needed.

        A long request has a few rows in every segment. ``compact`` copies those out.
        """
        self._rows = defaultdict(list, {i: rows for i, rows in self._rows.items() if i in live})
        for request_id in [i for i in self._copied if i not in live]:
            segment = self._copied.pop(request_id)[0]["segment"][0]
            part_path(self._reader.folder, segment, "rows").unlink()
        self._remove_unneeded()
        if compact and (before := self._sparse_until()):
            for request_id in list(self._rows):
                self._copy_out(request_id, before)
            self._remove_unneeded()

    def _remove_unneeded(self) -> None:
        needed = (int(rows[0]["segment"][0]) for rows in self._rows.values())
        self._reader.trim(min(needed, default=self._reader.segment))

    def _sparse_until(self) -> int:
        """The end of the longest run of oldest segments that is worth compacting, or 0."""
        first, stop = self._reader.first, self._reader.segment
        if stop - first < _FEWEST_SEGMENTS:
            return 0
        segments = np.concatenate(
            [rows["segment"] for some in self._rows.values() for rows in some]
        )
        wanted = np.bincount(segments - first, minlength=stop - first)[: stop - first].cumsum()
        paths = (part_path(self._reader.folder, n, "rows") for n in range(first, stop))
        held = np.cumsum([path.stat().st_size for path in paths])
        length = np.flatnonzero(wanted * self._row_bytes < _SPARSE * held).max(initial=-1) + 1
        return first + int(length) if length >= _FEWEST_SEGMENTS else 0

    def _copy_out(self, request_id: str, before: int) -> None:
        """Move a request's rows from the segments below ``before`` to the end of its own file."""
        if self._rows[request_id][0]["segment"][0] >= before:
            return
        rows = joined(self._rows.pop(request_id))
        old, rest = np.split(rows, [rows["segment"].searchsorted(before)])
        copied, most = self._copied.get(request_id), max(_PIECE_BYTES // self._row_bytes, 1)
        segment = int(copied[0]["segment"][0]) if copied else next(self._files)
        require_space(self._reader.folder, len(old) * self._row_bytes, reserves=2)
        with part_path(self._reader.folder, segment, "rows").open("ab", buffering=0) as file:
            for piece in np.split(old, range(most, len(old), most)):
                # A piece lies in the file as a step would.
                (offsets, size), end = step_layout(self.fields, len(piece)), file.seek(0, 2)
                data = np.zeros(size, np.uint8)
                for name, values in self._carried(piece, self.fields).items():
                    by_slot = values.swapaxes(0, 1).ravel().view(np.uint8)
                    data[offsets[name] : offsets[name] + len(by_slot)] = by_slot
                write_all(file.fileno(), data.data, end)
                piece["segment"], piece["offset"], piece["step_rows"] = segment, end, len(piece)
                piece["row"] = np.arange(len(piece))
        self._copied.setdefault(request_id, []).append(old.copy())
        if len(rest):
            self._rows[request_id] = [rest.copy()]

    def _carried(self, rows: np.ndarray, fields: Sequence[Field]) -> dict[str, np.ndarray]:
        values = {f.name: np.empty((len(rows), f.slots, f.width), f.carrier) for f in fields}
        if not fields or not len(rows):
            return values
        # Requests that decode together are neighbours in every step, and are copied together.
        order = np.lexsort([rows[key] for key in ("row", "offset", "segment")])
        rows = rows[order]
        is_apart = (np.diff(rows["segment"]) != 0) | (np.diff(rows["offset"]) != 0)
        starts = np.append(0, np.flatnonzero(is_apart | (np.diff(rows["row"]) != 1)) + 1)
        # Mapped pages count as memory, so segments stay mapped only for this call and its result.
        map_segment, map_step = cache(self._map_segment), cache(self._map_step)
        runs = []
        for places, first in zip(np.split(order, starts[1:]), rows[starts].tolist(), strict=True):
            *_, segment, offset, step_rows, row = first
            step = map_step(map_segment(segment), offset, step_rows)
            runs.append((places, {name: step[name][row : row + len(places)] for name in values}))
        if len(runs) == 1 and (np.diff(order) == 1).all():
            return runs[0][1]

        def copy(some: list[tuple[np.ndarray, dict[str, np.ndarray]]]) -> None:
            for places, spooled in some:
                for name, target in values.items():
                    target[places] = spooled[name]

        count = threads_for_work() if len(rows) * self._row_bytes >= _THREADED_BYTES else 1
        in_threads(copy, [runs[first::count] for first in range(count)], busy=True)
        return values

    def _map_segment(self, segment: int) -> mmap.mmap:
        with part_path(self._reader.folder, segment, "rows").open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def _map_step(self, segment: mmap.mmap, offset: int, rows: int) -> dict[str, np.ndarray]:
        """Each field as (row, slot, width)."""
        offsets, _ = step_layout(self.fields, rows)
        return {
            f.name: np.ndarray(
                (f.slots, rows, f.width), f.carrier, segment, offset + offsets[f.name]
            ).swapaxes(0, 1)
            for f in self.fields
        }

    def _read_index(self, entry: StepLog) -> tuple[np.ndarray, np.ndarray]:
        count = entry["rows"]
        with part_path(self._reader.folder, entry["segment"], "rows").open("rb") as file:
            file.seek(entry["offset"] + step_layout(self.fields, count)[0][INDEX.name])
            data = file.read(count * INDEX.row_bytes)
        owner, position, token_id = np.frombuffer(data, INDEX.carrier).reshape(count, -1).T
        rows = np.empty(count, ROW)
        rows["position"], rows["token_id"], rows["row"] = position, token_id, np.arange(count)
        rows["step"], rows["segment"] = entry["step"], entry["segment"]
        rows["offset"], rows["step_rows"] = entry["offset"], count
        return owner, rows
