"""What a store keeps so that ``collect`` can resume: settings, and the prompts' fingerprints."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from lensvllm.errors import StoreError, UsageError
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.labels import Label, label_length
from lensvllm.store.location import Location
from lensvllm.store.replacing import restore
from lensvllm.store.schema import Document, column, group_document
from lensvllm.store.write_access import existing_trace, write_errors
from lensvllm.store.writer import Writer

_GROUP = "corpus"
_FINGERPRINTS = f"{_GROUP}/fingerprint"


@dataclass(frozen=True)
class Collected:
    """The requests that a store already holds, sorted by ``prompt_index``."""

    prompt_indexes: np.ndarray
    samples: np.ndarray
    fingerprints: np.ndarray
    settings: Document
    trace_id: str | None = None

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
        if manifest is None or mode != "a" or not (count := label_length(manifest, "request")):
            return nothing
        if _FINGERPRINTS not in manifest.nodes or manifest.length(_FINGERPRINTS) < count:
            raise UsageError(
                f"Cannot resume {location}: capture() or save() wrote some of its requests, so "
                "their place in a corpus is not known. Collect into another store, and open both "
                "with open_trace([...])."
            )
        stored = StoredArrays(location, manifest)
        indexes = stored.load("requests/prompt_index")
        order = np.argsort(indexes, kind="stable")
        samples, prints = (stored.load(p)[order] for p in ("requests/sample", _FINGERPRINTS))
        settings = manifest.nodes[_GROUP]["attributes"]
        return cls(indexes[order], samples, prints, settings, manifest.trace_id)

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


class FingerprintWriter:
    """Has a writer store each request's fingerprint and labels in the same commit as its rows."""

    def __init__(self) -> None:
        self._expected: deque[tuple[int, int]] = deque()

    def attach(
        self, writer: Writer, seen: Collected, settings: Document, labels: dict[str, Label]
    ) -> None:
        manifest = writer.committed().manifest
        is_same = seen.trace_id in (None, manifest.trace_id)
        if not is_same or label_length(manifest, "request") != len(seen):
            raise StoreError(
                f"Another job wrote to {writer.target} while this one was starting. Call "
                "collect() again once that has ended."
            )
        nodes = {_GROUP: group_document(settings)}
        if not len(seen):
            nodes[_FINGERPRINTS] = column("request", "int64").document()
        writer.add_nodes(nodes)
        writer.fill_by_prompt(_FINGERPRINTS, self._fingerprints)
        if labels:
            writer.label_by_prompt(labels)

    def expect(self, index: int, fingerprint: int) -> None:
        """Announce the next prompt. Requests reach the writer's thread in this order."""
        self._expected.append((index, fingerprint))

    def _fingerprints(self, indexes: np.ndarray) -> np.ndarray:
        found = []
        for index in indexes.tolist():
            while self._expected[0][0] != index:
                self._expected.popleft()
            found.append(self._expected[0][1])
        return np.array(found, np.int64)
