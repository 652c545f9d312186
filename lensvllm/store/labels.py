"""Labels: a value for each request or each row, stored as codes into a list of values."""

from __future__ import annotations

import reprlib
import uuid
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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
KIND_NAMES = {"O": "text", "b": "truth values", "i": "integers", "u": "integers", "f": "numbers"}
"""What a label holds, by the ``dtype.kind`` of its values."""
_DTYPES = {
    "string": object,
    "boolean": np.bool_,
    "integer": np.int64,
    "floating": np.float64,
    "mixed-integer-float": np.float64,
    "empty": object,
}
_EXACT_AS_FLOAT = 2**53


@dataclass(frozen=True)
class Label:
    over: Over
    codes: np.ndarray
    """For each stored request or row, an index into ``values``, or -1 where there is no label."""
    values: np.ndarray

    @classmethod
    def encode(cls, name: str, over: Over, values: np.ndarray) -> Label:
        """From one value for each request or row, where ``None`` or NaN means no label."""
        present = ~pd.isna(values)
        given = values[present]
        # The kind is judged first, because True and 1 would be taken for one value.
        if (kind := pd.api.types.infer_dtype(given) if len(given) else "empty") not in _DTYPES:
            raise UsageError(
                f"The values of label {name!r} must be all text, all numbers or all truth "
                "values, with None where there is none. Convert them, and dates too, with str()."
            )
        codes = np.full(len(values), -1, np.int32)
        # Python compares an integer with a float exactly, and numpy does not.
        codes[present], unique = pd.factorize(_python(given) if kind.startswith("mixed") else given)
        return cls(over, codes, _exactly(name, _python(unique), _DTYPES[kind]))

    @classmethod
    def concatenate(cls, name: str, labels: Sequence[Label]) -> Label:
        """The labels end to end, with each value that is used listed once."""
        labels = [label.take(slice(None)) for label in labels]
        values = np.concatenate([label.values.astype(object) for label in labels])
        merged, start, codes = cls.encode(name, labels[0].over, values), 0, []
        for label in labels:
            own = merged.codes[start : start + len(label.values)]
            codes.append(np.append(own, np.int32(-1))[label.codes])
            start += len(own)
        return cls(merged.over, np.concatenate(codes), merged.values)

    @classmethod
    def unset(cls, over: Over, length: int) -> Label:
        return cls(over, np.full(length, -1, np.int32), np.empty(0, object))

    def take(self, places: np.ndarray | slice) -> Label:
        """The label at these places, with only the values that they use."""
        codes = self.codes[places]
        used = np.zeros(len(self.values) + 1, bool)
        used[codes] = True
        recode = np.append(used[:-1].cumsum() - 1, -1).astype(np.int32)
        return Label(self.over, recode[codes], self.values[used[:-1]])

    def decode(self) -> np.ndarray:
        """The values. A gap is NaN among numbers that a float holds exactly, and else ``None``."""
        return self.table()[self.codes]

    def table(self) -> np.ndarray:
        """What each code stands for, -1 included."""
        values, kind = self.values, self.values.dtype.kind
        if (self.codes >= 0).all():
            return values
        fits = kind == "i" and ((values >= -_EXACT_AS_FLOAT) & (values <= _EXACT_AS_FLOAT)).all()
        if kind == "f" or fits:
            return np.append(values.astype(np.float64), np.nan)
        return np.array([*values.tolist(), None], object)

    def updated(self, name: str, places: np.ndarray, new: Label) -> Label:
        """This label with ``new`` written at the given places."""
        if new.over != self.over:
            raise UsageError(
                f"{name!r} already labels each {self.over}, so it cannot label each {new.over}. "
                "Choose another name."
            )
        kept = self.codes.copy()
        kept[places] = -1
        both = Label.concatenate(name, [replace(self, codes=kept), new])
        codes = both.codes[: len(kept)]
        codes[places] = both.codes[len(kept) :]
        return replace(both, codes=codes)


def _python(values: np.ndarray) -> np.ndarray:
    """Python's own numbers and texts in place of numpy's."""
    return np.fromiter((v.item() if isinstance(v, np.generic) else v for v in values), object)


def _exactly(name: str, values: np.ndarray, dtype: Any) -> np.ndarray:
    """The distinct values as they are stored. Raises if that would change one."""
    if dtype is object:
        try:
            "".join(values).encode()
        except UnicodeError:
            raise UsageError(
                f"A value of label {name!r} holds half of a surrogate pair, which cannot be "
                "stored. Remove it, as with text.encode(errors='replace').decode()."
            ) from None
        return values
    if dtype is np.int64 and values.max() > np.iinfo(np.int64).max:
        dtype = np.uint64
    with suppress(OverflowError):
        if ((stored := values.astype(dtype)).astype(object) == values).all():
            return stored
    raise UsageError(
        f"The values of label {name!r}, such as {reprlib.repr(max(values, key=abs))}, do not all "
        "fit 64-bit integers or all fit 64-bit floats, so some would be rounded. Convert them "
        "with str()."
    )


def label_groups(manifest: Manifest) -> dict[str, str]:
    """Each label's group, by the label's name."""
    return {
        node["attributes"]["name"]: path
        for path, node in manifest.nodes.items()
        if path.startswith("labels/") and node["node_type"] == "group"
    }


def with_only_labels(stored: StoredArrays, names: Container[str]) -> StoredArrays:
    """The same store without its other labels, so that reading it does not read those."""
    others = {group for name, group in label_groups(stored.manifest).items() if name not in names}
    nodes = {
        path: node
        for path, node in stored.manifest.nodes.items()
        if path not in others and path.rpartition("/")[0] not in others
    }
    return replace(stored, manifest=replace(stored.manifest, nodes=nodes))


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
