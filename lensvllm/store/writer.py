"""Appending to a store, and committing whole requests."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress

import numpy as np

from lensvllm.disk import require_space
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.claim import existing_trace, write_errors, writer_lock
from lensvllm.store.column import Column
from lensvllm.store.header import Header
from lensvllm.store.labels import Label, commit_labels
from lensvllm.store.location import Location
from lensvllm.store.manifest import Manifest
from lensvllm.store.schema import Document, growing_arrays


class Writer:
    """Takes rows with ``append``, marks whole requests with ``seal``, publishes with ``commit``.

    Readers and crashes see only what was sealed before the last commit. Not thread-safe.
    """

    def __init__(
        self, target: Location, header: Header, mode: str, run: Document | None = None
    ) -> None:
        """``run`` describes this capture, and joins the root's list of runs."""
        self.target = self.location = target
        with write_errors(target), ExitStack() as held:
            existing_trace(target, mode)
            held.enter_context(writer_lock(target))
            # Another writer may have come and gone since the first look.
            old = existing_trace(target, mode)
            if old is not None and mode == "a":
                header.check_appendable(StoredArrays(target, old))
                self._begin(old, header, run)
            else:
                if old is not None:
                    self.location = target.sibling("new")
                    held.enter_context(writer_lock(self.location))
                try:
                    self._begin(header.create(self.location), header, run)
                except BaseException:
                    with suppress(OSError):
                        for name in self.location.names() or ():
                            self.location.remove(name)
                    raise
            self._held = held.pop_all()

    def _begin(self, manifest: Manifest, header: Header, run: Document | None) -> None:
        self._manifest = manifest
        self._store = self.location.zarr_store()
        self._columns = {
            path: Column(path, manifest.nodes[path]) for path in growing_arrays(header.layout)
        }
        self.seal()
        self.next_request = self._after_last("requests/request")
        self.next_prompt = self._after_last("requests/prompt_index")
        self.next_step = self._after_last("steps/step")
        if run is not None:
            manifest.attributes["runs"].append({**run, "first_request": self.next_request})
        manifest.attributes["complete"] = False
        # Writing every node also takes back metadata that ran ahead of the commit in a crash.
        manifest.write(self.location, manifest.nodes)

    def _after_last(self, path: str) -> int:
        last = self.committed().read(path, (slice(-1, None),))
        return int(last[0]) + 1 if len(last) else 0

    def require_space(self, coming_bytes: int) -> None:
        if self.location.folder:
            buffered = sum(column.buffered_bytes for column in self._columns.values())
            require_space(self.location.folder, buffered + coming_bytes)

    def append(self, values: Mapping[str, np.ndarray]) -> None:
        """Add values to the ends of the arrays at the given paths."""
        with write_errors(self.target):
            for path, rows in values.items():
                self._columns[path].append(self._store, rows)

    def seal(self) -> None:
        """Mark everything appended so far as whole."""
        lengths: dict[str, int] = {}
        for path, column in self._columns.items():
            dim = self._manifest.nodes[path]["dimension_names"][0]
            if lengths.setdefault(dim, column.rows) != column.rows:
                raise AssertionError(f"{path} has {column.rows} rows, its peers {lengths[dim]}")
        self._sealed = {path: column.rows for path, column in self._columns.items()}

    @property
    def is_empty(self) -> bool:
        return not self._sealed["requests/request"]

    def commit(self, complete: bool = False) -> None:
        """Publish what is sealed. An old trace gives way only to requests or a complete run."""
        changed = {
            path: self._columns[path].document(rows)
            for path, rows in self._sealed.items()
            if rows != self._manifest.nodes[path]["shape"][0]
        }
        if not changed and not complete:
            return
        attributes = {**self._manifest.attributes, "complete": complete}
        manifest = Manifest(attributes, self._manifest.nodes | changed)
        with write_errors(self.target):
            for path in changed:
                self._columns[path].flush(self._store, self._sealed[path])
            try:
                manifest.write(self.location, changed)
            except OSError:
                with suppress(OSError):
                    self._manifest.write(self.location, changed)
                raise
            self._manifest = manifest
            if self.location != self.target and (complete or not self.is_empty):
                self.location.take_place_of(self.target)
                self.location, self._store = self.target, self.target.zarr_store()

    def commit_labels(self, labels: dict[str, Label]) -> None:
        with write_errors(self.target):
            commit_labels(self.location, self._manifest, labels)

    def committed(self) -> StoredArrays:
        """The store as of the last commit."""
        return StoredArrays(
            self.location, Manifest(dict(self._manifest.attributes), dict(self._manifest.nodes))
        )

    def close(self) -> None:
        """Let go of the store. What was not committed is dropped."""
        with self._held:
            self._columns = {}
            if self.location != self.target:
                self.location.remove()
