"""Appending to a store, and committing whole requests."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from copy import deepcopy

import numpy as np

from lensvllm.disk import require_space
from lensvllm.store import replacing
from lensvllm.store.array_writer import ArrayWriter
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.header import Header
from lensvllm.store.labels import Label, commit_labels, label_groups
from lensvllm.store.location import KEY, Location
from lensvllm.store.manifest import CREATING, WAITING, Manifest, mark_creating
from lensvllm.store.schema import Document, growing_arrays, table_key, with_rows
from lensvllm.store.threads import in_threads
from lensvllm.store.write_access import existing_trace, write_errors, writer_lock

ByPrompt = Callable[[np.ndarray], np.ndarray]
"""From the ``prompt_index`` of some requests to a value for each."""


class Writer:
    """Takes rows with ``append``, marks whole requests with ``seal``, publishes with ``commit``.

    Readers and crashes see only what was sealed before the last commit. Not thread-safe.
    ``location`` refuses every change once someone else has changed or removed the store.
    """

    def __init__(
        self, target: Location, header: Header, mode: str, run: Document | None = None
    ) -> None:
        """``run`` describes this capture, and joins the root's list of runs."""
        self.target = self.location = target
        self._by_prompt: dict[str, ByPrompt] = {}
        with write_errors(target), ExitStack() as held:
            replacing.restore(target)
            existing_trace(target, mode)
            held.enter_context(writer_lock(target))
            # Another writer may have come and gone since the first look.
            root, old = target.read(KEY), existing_trace(target, mode)
            self._old_id = None if old is None else old.trace_id
            if old is not None and mode == "a":
                self.location = target.claimed(KEY, root)
                header.check_appendable(StoredArrays(target, old))
                replacing.clear_uncommitted(self.location, old)
                # After a crash, an array's own metadata may have run ahead of the commit.
                trusted = deepcopy(old.nodes) if old.attributes["complete"] else {}
                self._begin(old, header, run, trusted)
                replacing.clear_siblings(target)
            else:
                replacing.clear_siblings(target)
                if old is not None:
                    self.location = target.sibling("new")
                    held.enter_context(writer_lock(self.location))
                self._create(header, run)
            self.location.remove(CREATING)
            self._held = held.pop_all()

    def _create(self, header: Header, run: Document | None) -> None:
        replacing.clear(self.location)
        try:
            self.location = mark_creating(self.location)
            self._begin(header.create(self.location), header, run, {})
        except BaseException:
            with suppress(OSError):
                replacing.clear(self.location)
            raise

    def _begin(
        self, manifest: Manifest, header: Header, run: Document | None, written: dict[str, Document]
    ) -> None:
        """``written`` has the nodes' own metadata, as far as it is known."""
        self._manifest = manifest
        self._open_arrays(header)
        self.seal()
        stored = self.committed()
        self.next_request = _after(stored.read("requests/request", (slice(-1, None),)))
        self.next_step = _after(stored.read("steps/step", (slice(-1, None),)))
        # A resumed corpus can fill a gap, so the last index need not be the largest.
        self.next_prompt = _after(stored.load("requests/prompt_index"))
        if run is not None:
            manifest.attributes["runs"].append({**run, "first_request": self.next_request})
        manifest.attributes["complete"] = False
        manifest.write(self.location, [p for p, n in manifest.nodes.items() if written.get(p) != n])

    def _open_arrays(self, header: Header) -> None:
        """Continue every growing array. A column that the store lacks is added, and filled."""
        nodes, known = self._manifest.nodes, growing_arrays(header.layout)
        columns = self._manifest.columns() | header.columns
        for path, document in columns.items():
            nodes.setdefault(path, with_rows(document, 0))
        stored = self.committed()
        self._arrays = {path: ArrayWriter(path, stored) for path in {**known, **columns}}
        self._unknown = [path for path in columns if path not in known]
        for path in columns:
            column, rows = self._arrays[path], self._manifest.length(table_key(path))
            column.fill_to(self.location, rows)
            column.flush(self.location, rows)
            nodes[path] = column.document(rows)
        # This attribute is how xarray tells coordinates from data.
        coordinates = " ".join(path for path in columns if "/" not in path)
        for site in header.layout.sites:
            nodes[site]["attributes"]["coordinates"] = coordinates

    def require_space(self, coming_bytes: int) -> None:
        if self.location.folder:
            buffered = sum(array.buffered_bytes for array in self._arrays.values())
            with write_errors(self.target):
                require_space(self.location.folder, buffered + coming_bytes)

    def append(self, values: Mapping[str, np.ndarray]) -> None:
        """Add values to the ends of the arrays at the given paths."""
        if self._by_prompt and (prompts := values.get("requests/prompt_index")) is not None:
            values = {**values, **{path: look(prompts) for path, look in self._by_prompt.items()}}
        with write_errors(self.target):
            for path, rows in values.items():
                self._arrays[path].append(self.location, rows)

    def seal(self) -> None:
        """Mark everything appended so far as whole. Columns of a later release get their fill."""
        for path in self._unknown:
            with write_errors(self.target):
                self._arrays[path].fill_to(self.location, self._arrays[table_key(path)].rows)
        lengths: dict[str, int] = {}
        for path, array in self._arrays.items():
            dim = self._manifest.nodes[path]["dimension_names"][0]
            if lengths.setdefault(dim, array.rows) != array.rows:
                raise AssertionError(f"{path} has {array.rows} rows, its peers {lengths[dim]}")
        self._sealed = {path: array.rows for path, array in self._arrays.items()}

    def commit(self, complete: bool = False, waiting: dict[str, int] | None = None) -> None:
        """Publish what is sealed. An old trace gives way only to requests or a complete run.

        ``waiting`` replaces ``Manifest.waiting``.
        """
        changed = {
            path: self._arrays[path].document(rows)
            for path, rows in self._sealed.items()
            if rows != self._manifest.length(path)
        }
        waiting = self._manifest.waiting if waiting is None else waiting
        if not changed and not complete and waiting == self._manifest.waiting:
            return
        attributes = {**self._manifest.attributes, "complete": complete, WAITING: waiting}
        if not waiting:
            del attributes[WAITING]
        manifest = Manifest(attributes, self._manifest.nodes | changed)
        with write_errors(self.target):
            batch = self.location.for_batch()
            in_threads(
                lambda path: self._arrays[path].flush(batch, self._sealed[path], complete),
                list(self._sealed),
                waiting=self.location.needs_sync or not self.location.folder,
            )
            try:
                manifest.write(self.location, changed)
            except OSError:
                with suppress(OSError):
                    self._manifest.write(self.location, changed)
                raise
            self._manifest = manifest
            if self.location != self.target and (complete or not manifest.is_empty):
                # The capture may have run for long, and files been put there meanwhile.
                old = existing_trace(self.target, "w")
                if old is None or old.trace_id != self._old_id:
                    raise self.target.taken_error()
                replacing.take_place(self.location, self.target)
                self.location = self.target.claimed(KEY, manifest.encode())

    def commit_labels(self, labels: dict[str, Label]) -> None:
        with write_errors(self.target):
            commit_labels(self.location, self._manifest, labels)

    def add_nodes(self, nodes: dict[str, Document]) -> None:
        """Commit further groups and empty arrays."""
        manifest = Manifest(self._manifest.attributes, self._manifest.nodes | nodes)
        with write_errors(self.target):
            manifest.write(self.location, nodes)
        self._manifest = manifest

    def open_array(self, path: str) -> None:
        """Let ``append`` continue a committed array that is neither a site nor a column."""
        self._arrays[path] = ArrayWriter(path, self.committed())

    def fill_by_prompt(self, path: str, by_prompt: ByPrompt) -> None:
        """From now on, give the array at ``path`` a value with each request, in the same commit."""
        self.open_array(path)
        self._by_prompt[path] = by_prompt
        self.seal()

    def label_by_prompt(self, by_prompt: dict[str, Label]) -> None:
        """Label the stored requests and all to come. The codes are one a ``prompt_index``."""
        stored = self.committed().load("requests/prompt_index")
        self.commit_labels(
            {
                n: Label("request", given.codes[stored], given.values)
                for n, given in by_prompt.items()
            }
        )
        groups = label_groups(self._manifest)
        for name, label in by_prompt.items():
            self.fill_by_prompt(f"{groups[name]}/code", label.codes.__getitem__)

    def committed(self) -> StoredArrays:
        """The store as of the last commit."""
        manifest = Manifest(dict(self._manifest.attributes), dict(self._manifest.nodes))
        return StoredArrays(self.location.unclaimed(), manifest)

    def close(self) -> None:
        """Let go of the store. What was not committed is dropped."""
        with self._held:
            for array in self._arrays.values():
                array.close(self.location)
            self._arrays = {}
            if self.location != self.target:
                self.location.unclaimed().remove()


def _after(numbers: np.ndarray) -> int:
    return int(numbers.max(initial=-1)) + 1
