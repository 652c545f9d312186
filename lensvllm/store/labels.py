"""Labels: a value for each request or each row, stored as codes into a list of values."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from lensvllm.errors import DamagedStoreError, UsageError
from lensvllm.store.array_writer import ArrayWriter, write_fixed
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.location import Location
from lensvllm.store.manifest import Manifest
from lensvllm.store.schema import column, group_document

Over = Literal["request", "token"]
_KINDS = {
    "string": object,
    "boolean": np.bool_,
    "integer": np.int64,
    "floating": np.float64,
    "mixed-integer-float": np.float64,
    "empty": object,
}


@dataclass(frozen=True)
class Label:
    over: Over
    codes: np.ndarray
    """For each stored request or row, an index into ``values``, or -1 where there is no label."""
    values: np.ndarray

    @classmethod
    def encode(cls, name: str, over: Over, values: Any) -> Label:
        """From one value for each request or row, where ``None`` or NaN means no label."""
        try:
            codes, unique = pd.factorize(pd.Series(values))
            kind = pd.api.types.infer_dtype(np.asarray(unique, object))
            if kind == "string":
                # Half of a surrogate pair cannot be stored.
                "".join(unique).encode()
            return cls(over, codes.astype(np.int32), np.asarray(unique, _KINDS[kind]))
        except (TypeError, KeyError, ValueError, OverflowError):
            raise UsageError(
                f"The values of label {name!r} must be all text, all numbers or all truth "
                "values, with None where there is none. Convert them with str()."
            ) from None

    def decode(self) -> np.ndarray:
        """The values; a gap is NaN among numbers and ``None`` otherwise."""
        return self.table()[self.codes]

    def table(self) -> np.ndarray:
        """What each code stands for, -1 included."""
        if (self.codes >= 0).all():
            return self.values
        if self.values.dtype.kind in "if":
            return np.append(self.values.astype(np.float64), np.nan)
        return np.array([*self.values.tolist(), None], object)

    def updated(self, name: str, places: np.ndarray, new: Label) -> Label:
        """This label with ``new`` written at the given places."""
        if new.over != self.over:
            raise UsageError(
                f"{name!r} already labels each {self.over}, so it cannot label each {new.over}. "
                "Choose another name."
            )
        codes = self.codes.copy()
        codes[places] = np.where(new.codes < 0, -1, new.codes + len(self.values))
        values = np.array([*self.values.tolist(), *new.values.tolist()], object)
        used = np.unique(codes[codes >= 0])
        merged = Label.encode(name, self.over, values[used])
        recode = np.full(len(values) + 1, -1, np.int32)
        recode[used] = merged.codes
        return Label(self.over, recode[codes], merged.values)


def label_groups(manifest: Manifest) -> dict[str, str]:
    """Each label's group, by the label's name."""
    return {
        node["attributes"]["name"]: path
        for path, node in manifest.nodes.items()
        if path.startswith("labels/") and node["node_type"] == "group"
    }


def label_length(manifest: Manifest, over: Over) -> int:
    return manifest.length("request" if over == "token" else "requests/request")


def read_label(stored: StoredArrays, group: str) -> Label:
    over = stored.manifest.nodes[group]["attributes"]["over"]
    # Requests appended since the label was given have none.
    codes = np.full(label_length(stored.manifest, over), -1, np.int32)
    while True:
        try:
            given, values = stored.load(f"{group}/code"), stored.load(f"{group}/value")
            break
        except DamagedStoreError:
            # A label that is given again moves to a new group, and the old one goes.
            latest, name = Manifest.read(stored.location), stored.manifest.nodes[group]
            moved = label_groups(latest).get(name["attributes"]["name"], group)
            if latest.trace_id != stored.manifest.trace_id or moved == group:
                raise
            stored, group = StoredArrays(stored.location, latest), moved
    codes[: len(given)] = given[: len(codes)]
    return Label(over, codes, values)


def commit_labels(location: Location, manifest: Manifest, labels: dict[str, Label]) -> None:
    """Store labels under new paths and commit, so that a crash leaves the old ones whole."""
    stale = [group for name, group in label_groups(manifest).items() if name in labels]
    added = {"labels": group_document()}
    for name, label in labels.items():
        group = f"labels/{uuid.uuid4().hex[:12]}"
        added[group] = group_document({"name": name, "over": label.over})
        added[f"{group}/value"] = write_fixed(location, f"{group}/value", ("v",), label.values)
        path = f"{group}/code"
        empty = Manifest(manifest.attributes, {path: column(label.over, "int32").document()})
        codes = ArrayWriter(path, StoredArrays(location, empty))
        codes.append(location, label.codes)
        codes.flush(location, codes.rows)
        added[path] = codes.document(codes.rows)
    kept = {p: node for p, node in manifest.nodes.items() if not p.startswith(tuple(stale))}
    Manifest(manifest.attributes, kept | added).write(location, added)
    manifest.nodes = kept | added
    for group in stale:
        location.remove(group)
