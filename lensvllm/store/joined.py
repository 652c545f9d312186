"""Several stores read as one, with their requests, prompts and steps renumbered."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from lensvllm.errors import UsageError, warn
from lensvllm.store import schema
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.header import Header
from lensvllm.store.joined_arrays import JoinedArrays, counts_before
from lensvllm.store.labels import KIND_NAMES, Label, Over, label_groups, label_length, read_label
from lensvllm.store.location import Location
from lensvllm.store.manifest import Manifest
from lensvllm.store.source import LabelEdits, Source
from lensvllm.store.weights import weights_differ

SOURCE = "source"
_OWN_SOURCE = "own_source"
"""What a store's own label ``source`` is called in a join."""

_NUMBERED_BY = {
    "requests/prompt_index": "requests/prompt_index",
    "step": "steps/step",
    "steps/step": "steps/step",
    "workers/step": "steps/step",
}


class JoinedSource(Source):
    def __init__(self, locations: Sequence[Location]) -> None:
        if not locations:
            raise UsageError(
                "open_trace([]) has no store to open. If the list came from a glob, check its "
                "pattern and the working folder."
            )
        self._sources = [Source.open(location) for location in locations]
        parts = self._parts()
        _require_fit(parts)
        runs = [run for part in parts for run in part.manifest.attributes.get("runs", ())]
        if weights_differ(runs):
            warn(
                "These stores were recorded with different weights, though the model's name is "
                f"the same. Keep them apart with by={SOURCE!r}."
            )
        if any(SOURCE in label_groups(part.manifest) for part in parts):
            warn(
                f"In a join, {SOURCE!r} names each request's store, so the stores' own label of "
                f"that name appears as {_OWN_SOURCE!r}."
            )
        self._merged: dict[tuple[str, ...], Label] = {}
        super().__init__(_join(parts, self._labels(parts)))

    def write_labels(self, edits: LabelEdits) -> None:
        """Each store keeps the labels of its own requests."""
        if SOURCE in edits:
            raise UsageError(
                f"In a join, {SOURCE!r} names each request's store. Choose another name."
            )
        parts = self._parts()
        known = self._labels(parts)
        for name, (places, new) in edits.items():
            # What would be refused in one store must not be written to the others.
            if name in known:
                known[name].updated(name, places, new)
        try:
            for source, own in zip(self._sources, _own_edits(parts, edits), strict=True):
                if own:
                    source.write_labels(own)
        finally:
            parts = self._parts()
            self.show(_join(parts, self._labels(parts)))

    def _parts(self) -> list[StoredArrays]:
        return [source.snapshot().stored for source in self._sources]

    def _labels(self, parts: list[StoredArrays]) -> dict[str, Label]:
        """A label that is given again moves to a new group, so only such labels are read again."""
        groups: dict[str, dict[int, str]] = {}
        for number, part in enumerate(parts):
            for name, group in label_groups(part.manifest).items():
                groups.setdefault(_joined_name(part, name), {})[number] = group
        labels, before, self._merged = {SOURCE: _source_label(parts)}, self._merged, {}
        for name, own in groups.items():
            key = tuple(own.values())
            self._merged[key] = labels[name] = before.get(key) or _merged_label(parts, name, own)
        return labels


def _own_edits(parts: list[StoredArrays], edits: LabelEdits) -> list[LabelEdits]:
    """Each store's share of the edits."""
    shares: list[dict[str, tuple[np.ndarray, Label]]] = [{} for _ in parts]
    for name, (places, new) in edits.items():
        order, starts = places.argsort(kind="stable"), _label_starts(parts, new.over)
        insides = np.split(order, places[order].searchsorted(starts[1:-1]))
        for part, share, start, inside in zip(parts, shares, starts, insides, strict=False):
            if len(inside):
                share[_stored_name(part, name)] = places[inside] - start, new.take(inside)
    return [*shares]


def _require_fit(parts: list[StoredArrays]) -> None:
    first, seen = Header.read(parts[0]), {parts[0].manifest.trace_id: parts[0].location}
    for part in parts[1:]:
        if (twin := seen.get(part.manifest.trace_id)) is not None:
            raise UsageError(
                f"{twin} and {part.location} are the same trace, whose rows would count twice. "
                "List each store once."
            )
        seen[part.manifest.trace_id] = part.location
        if differences := first.differences(part, "the first"):
            raise UsageError(
                f"Cannot join {part.location} to {parts[0].location}: {differences}. Join stores "
                "that were captured with one model and the same sites, layers and tokens."
            )


def _join(parts: list[StoredArrays], labels: dict[str, Label]) -> JoinedArrays:
    first = parts[0].manifest
    own = ("labels", "corpus", "saved")
    nodes = {p: n for p, n in first.nodes.items() if schema.top_node(p) not in own}
    columns = {path: node for part in parts for path, node in part.columns.items()}
    nodes |= columns
    for path in {**schema.growing_arrays(first.layout), **columns}:
        counted = schema.table_key(path) if path in columns else path
        rows = sum(part.manifest.length(counted) for part in parts)
        nodes[path] = schema.with_rows(nodes[path], rows)
    held = {}
    for number, (name, label) in enumerate(labels.items()):
        group = f"labels/{number:012}"
        nodes[group] = schema.group_document({"name": name, "over": label.over})
        for array, values in (("code", label.codes), ("value", label.values)):
            held[f"{group}/{array}"] = values
            nodes[f"{group}/{array}"] = schema.fixed_array((array,), values).document(len(values))
    requests = tuple(part.load("requests/request") for part in parts)
    offsets = dict.fromkeys(
        ("request", "requests/request"), counts_before(list(map(len, requests)))
    )
    for path, numbers in _NUMBERED_BY.items():
        offsets[path] = counts_before([part.load(numbers).max(initial=-1) + 1 for part in parts])
    runs = [
        {**run, "first_request": int(start + own.searchsorted(run.get("first_request", 0)))}
        for part, own, start in zip(parts, requests, offsets["request"], strict=False)
        for run in part.manifest.attributes.get("runs", ())
    ]
    ids = "".join(part.manifest.trace_id for part in parts)
    attributes = first.attributes | {
        "trace_id": hashlib.blake2b(ids.encode(), digest_size=16).hexdigest(),
        "complete": all(part.manifest.attributes["complete"] for part in parts),
        "runs": runs,
    }
    manifest = Manifest(attributes, nodes)
    return JoinedArrays(parts[0].location, manifest, tuple(parts), requests, offsets, held)


def _source_label(parts: list[StoredArrays]) -> Label:
    counts = np.diff(_label_starts(parts, "request"))
    codes = np.repeat(np.arange(len(parts), dtype=np.int32), counts)
    return Label("request", codes, np.array([str(part.location) for part in parts], object))


def _merged_label(parts: list[StoredArrays], name: str, groups: dict[int, str]) -> Label:
    """``groups`` holds the label's group in each store that has it, by the store's number."""
    own = {number: read_label(parts[number], group) for number, group in groups.items()}
    over, *others = {label.over for label in own.values()}
    if not others:
        unset = [Label.unset(over, label_length(part.manifest, over)) for part in parts]
        with suppress(UsageError):
            return Label.concatenate(name, [own.get(n, none) for n, none in enumerate(unset)])
    kinds = {(one.values.dtype, one.over): parts[number].location for number, one in own.items()}
    found = [f"{KIND_NAMES[d.kind]} for {o}s in {place}" for (d, o), place in kinds.items()]
    raise UsageError(
        f"Cannot join these stores: their label {name!r} is of another kind in each, and no kind "
        f"holds all values exactly: {'; '.join(found)}. Label them alike, then join them."
    )


def _joined_name(part: StoredArrays, name: str) -> str:
    """A saved join that is joined again has both names, and each moves one step aside."""
    if name != SOURCE and not (
        name.endswith(_OWN_SOURCE) and SOURCE in label_groups(part.manifest)
    ):
        return name
    return f"own_{name}"


def _stored_name(part: StoredArrays, name: str) -> str:
    return next((n for n in label_groups(part.manifest) if _joined_name(part, n) == name), name)


def _label_starts(parts: Sequence[StoredArrays], over: Over) -> np.ndarray:
    return counts_before([label_length(part.manifest, over) for part in parts])
