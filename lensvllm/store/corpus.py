"""What a store keeps so that ``collect`` can resume: settings, and the prompts' fingerprints."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lensvllm.errors import StoreError, UsageError
from lensvllm.store.array_writer import write_fixed
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.labels import Label, label_groups, label_length
from lensvllm.store.location import Location
from lensvllm.store.replacing import restore
from lensvllm.store.request_writer import open_fingerprints
from lensvllm.store.schema import Document
from lensvllm.store.waiting import FINGERPRINTS, PROMPT_CODES, WaitingArrays, with_waiting
from lensvllm.store.write_access import existing_trace, write_errors
from lensvllm.store.writer import Writer

_GROUP = "corpus"


@dataclass(frozen=True)
class Collected:
    """The requests that a store already holds, sorted by ``prompt_index``."""

    prompt_indexes: np.ndarray
    samples: np.ndarray
    fingerprints: np.ndarray
    settings: Document
    trace_id: str | None = None
    waiting: tuple[tuple[int, int], ...] = ()
    """The prompt index and sample of those that still wait for their turn, in order."""

    @classmethod
    def read(cls, location: Location | None, mode: str) -> Collected:
        """Raises if ``mode`` may not write there, or the store cannot be resumed."""
        none = np.empty(0, np.int64)
        nothing = cls(none, none, none, {})
        if location is None:
            return nothing
        with write_errors(location):
            restore(location)
            manifest = existing_trace(location, mode)
        if manifest is None or mode != "a" or manifest.is_empty:
            return nothing
        stored = with_waiting(StoredArrays(location, manifest))
        manifest, count = stored.manifest, label_length(stored.manifest, "request")
        if FINGERPRINTS not in manifest.nodes or manifest.length(FINGERPRINTS) < count:
            raise UsageError(
                f"Cannot resume {location}: capture() or save() wrote some of its requests, so "
                "their place in a corpus is not known. Collect into another store, and open both "
                "with open_trace([...])."
            )
        indexes, samples = stored.load("requests/prompt_index"), stored.load("requests/sample")
        late = slice(
            count - len(stored.places) if isinstance(stored, WaitingArrays) else count, None
        )
        waiting = tuple(zip(indexes[late].tolist(), samples[late].tolist(), strict=True))
        order, settings = np.argsort(indexes, kind="stable"), manifest.nodes[_GROUP]["attributes"]
        prints = stored.load(FINGERPRINTS)[order]
        return cls(indexes[order], samples[order], prints, settings, manifest.trace_id, waiting)

    def __len__(self) -> int:
        return len(self.prompt_indexes)

    @property
    def reach(self) -> int:
        """The index after the last prompt that is stored."""
        return int(self.prompt_indexes[-1]) + 1 if len(self) else 0

    def whole_prompts(self, samples: int) -> int:
        return int((np.unique(self.prompt_indexes, return_counts=True)[1] >= samples).sum())

    def of_prompt(self, index: int) -> tuple[frozenset[int], int | None]:
        """Which of a prompt's samples are stored, and its fingerprint if any is."""
        start, stop = self.prompt_indexes.searchsorted([index, index + 1])
        fingerprint = int(self.fingerprints[start]) if start < stop else None
        return frozenset(self.samples[start:stop].tolist()), fingerprint


def begin_collecting(
    writer: Writer, seen: Collected, settings: Document, labels: dict[str, Label]
) -> None:
    """Have a writer store each request's fingerprint and labels in the same commit as its rows."""
    manifest = with_waiting(writer.committed()).manifest
    is_same = seen.trace_id in (None, manifest.trace_id)
    if not is_same or label_length(manifest, "request") != len(seen):
        raise StoreError(
            f"Another job wrote to {writer.target} while this one was starting. Call "
            "collect() again once that has ended."
        )
    open_fingerprints(writer, settings)
    if not labels:
        return
    writer.label_by_prompt(labels)
    groups, nodes = label_groups(writer.committed().manifest), {}
    for name, label in labels.items():
        path = f"{groups[name]}/{PROMPT_CODES}"
        with write_errors(writer.target):
            nodes[path] = write_fixed(writer.location, path, ("prompt",), label.codes)
    writer.add_nodes(nodes)
