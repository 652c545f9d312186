"""Where a trace gets its snapshot and puts its labels."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lensvllm.errors import DamagedStoreError, StoreError, StorePermissionError
from lensvllm.store import schema
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.header import Header
from lensvllm.store.labels import (
    Label,
    commit_labels,
    label_groups,
    label_length,
    read_label,
)
from lensvllm.store.location import KEY, Location
from lensvllm.store.manifest import Manifest
from lensvllm.store.request_writer import place_waiting
from lensvllm.store.snapshot import Snapshot
from lensvllm.store.waiting import WaitingArrays, open_arrays, request_keys
from lensvllm.store.write_access import write_errors, writer_lock

LabelEdits = Mapping[str, tuple[np.ndarray, Label]]
"""By name: places in the stored requests or rows, and the label for just those places."""


class Source:
    """A store as it was when opened. A running capture overrides both methods."""

    def __init__(self, stored: StoredArrays) -> None:
        self._snapshot = Snapshot(stored)

    @classmethod
    def open(cls, location: Location) -> Source:
        return cls(open_arrays(location))

    def show(self, stored: StoredArrays) -> None:
        self._snapshot = Snapshot(stored)

    def snapshot(self) -> Snapshot:
        return self._snapshot

    def write_labels(self, edits: LabelEdits) -> None:
        seen = self._snapshot.stored
        location = seen.location
        try:
            if isinstance(seen, WaitingArrays):
                seen = _settled(seen)
            with write_errors(location), writer_lock(location):
                claimed = location.claimed(KEY, location.read(KEY))
                # Others may have appended or labelled since; their work must not be undone.
                latest = Manifest.read(location)
                if latest.trace_id != seen.manifest.trace_id:
                    raise DamagedStoreError(
                        f"The trace at {location} was replaced. Call open_trace() again."
                    )
                commit_labels(claimed, latest, apply_edits(StoredArrays(location, latest), edits))
        except StorePermissionError as error:
            raise StorePermissionError(
                f"Labels are kept in the store, and {location} is read-only. "
                "Label a copy: trace = trace.save('copy.zarr')."
            ) from error
        nodes = {p: n for p, n in seen.manifest.nodes.items() if schema.top_node(p) != "labels"}
        nodes |= {p: n for p, n in latest.nodes.items() if schema.top_node(p) == "labels"}
        self._snapshot = Snapshot(StoredArrays(location, Manifest(seen.manifest.attributes, nodes)))


def _settled(seen: WaitingArrays) -> StoredArrays:
    """Labels go by place, so the waiting requests take theirs for good."""

    def latest() -> StoredArrays:
        stored = open_arrays(seen.location)
        is_same = stored.manifest.trace_id == seen.manifest.trace_id
        if not is_same or not np.array_equal(request_keys(stored), request_keys(seen)):
            raise StoreError(
                f"The capture into {seen.location} has gone on since this trace was opened, so "
                "some requests have other numbers. Call open_trace() again, and then label."
            )
        return stored

    if isinstance(stored := latest(), WaitingArrays):
        place_waiting(seen.location, Header.read(stored.main))
    return latest()


def apply_edits(stored: StoredArrays, edits: LabelEdits) -> dict[str, Label]:
    """The whole labels that result from the edits."""
    groups, labels = label_groups(stored.manifest), {}
    for name, (places, new) in edits.items():
        if name in groups:
            old = read_label(stored, groups[name])
        else:
            old = Label.unset(new.over, label_length(stored.manifest, new.over))
        labels[name] = old.updated(name, places, new)
    return labels
