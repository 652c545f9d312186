"""Finding a request's rows in one spool, whatever order the scheduler computed them in."""

from __future__ import annotations

import mmap
from collections import defaultdict
from collections.abc import Container
from itertools import pairwise

import numpy as np

from lensvllm.spool.fields import INDEX, SPAN, Field, step_layout
from lensvllm.spool.files import SpoolReader, StepLog, part_path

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


class SpoolIndex:
    def __init__(self, reader: SpoolReader, fields: tuple[Field, ...]) -> None:
        self.fields = fields
        self._reader = reader
        self._rows: dict[str, list[np.ndarray]] = defaultdict(list)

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
            rows = np.concatenate(parts)[order]
            bounds = np.searchsorted(owner[order], np.arange(len(numbers) + 1))
            for request_id, (start, end) in zip(numbers, pairwise(bounds), strict=True):
                if request_id in live and start < end:
                    self._rows[request_id].append(rows[start:end].copy())
        return entries

    def latest(self, request_id: str, positions: range) -> np.ndarray:
        """The last computation of each of the positions that has one, by position."""
        rows = np.concatenate(self._rows.get(request_id) or [np.empty(0, ROW)])[::-1]
        rows = rows[(rows["position"] >= positions.start) & (rows["position"] < positions.stop)]
        return rows[np.unique(rows["position"], return_index=True)[1]]

    def gather(self, rows: np.ndarray, only: Field | None = None) -> dict[str, np.ndarray]:
        """Each field's values for the given rows, as (row, slot, width)."""
        fields = [only] if only else [field for field in self.fields if field not in (INDEX, SPAN)]
        values = {f.name: np.empty((len(rows), f.slots, f.width), f.carrier) for f in fields}
        breaks = np.flatnonzero((np.diff(rows["step"]) != 0) | (np.diff(rows["row"]) != 1)) + 1
        # Mapped pages count as memory, so segments stay mapped only for this call.
        segments: dict[int, mmap.mmap] = {}
        for start, end in pairwise([0, *breaks.tolist(), len(rows)] if fields else []):
            _, _, _, segment, offset, step_rows, row = rows[start].item()
            if segment not in segments:
                with part_path(self._reader.folder, segment, "rows").open("rb") as file:
                    segments[segment] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            offsets, _ = step_layout(self.fields, step_rows)
            for field in fields:
                shape = field.slots, step_rows, field.width
                place = offset + offsets[field.name]
                step = np.ndarray(shape, field.carrier, segments[segment], place)
                values[field.name][start:end] = step[:, row : row + end - start].swapaxes(0, 1)
        return {field.name: field.decode(values[field.name]) for field in fields}

    def trim(self, live: Container[str]) -> None:
        """Forget all other requests, and remove the segments that only they needed."""
        self._rows = defaultdict(list, {i: rows for i, rows in self._rows.items() if i in live})
        needed = (int(rows[0]["segment"][0]) for rows in self._rows.values())
        self._reader.trim(min(needed, default=self._reader.segment))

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
