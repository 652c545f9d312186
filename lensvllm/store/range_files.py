"""Activation ranges as a zarr group with one array for each projection."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import numpy as np

from lensvllm.errors import (
    DamagedStoreError,
    StoreError,
    StoreExistsError,
    StoreNotFoundError,
    UsageError,
)
from lensvllm.plan.arguments import short
from lensvllm.store.array_writer import write_fixed
from lensvllm.store.location import KEY, Location
from lensvllm.store.manifest import Manifest
from lensvllm.store.range_table import STATISTICS, InputRange, RangeTable
from lensvllm.store.replacing import clear, take_place
from lensvllm.store.schema import Document
from lensvllm.store.shards import BadFileError, Grid
from lensvllm.store.threads import in_threads
from lensvllm.store.write_access import write_errors, writer_lock

FORMAT = 1
_VERSION = "lensvllm_ranges_format"
_LITTER = {KEY, ".DS_Store", ".ipynb_checkpoints"}


def write_ranges(table: RangeTable, target: Location, mode: str) -> None:
    """Old ranges go only once the new ones are whole."""
    if not isinstance(mode, str) or mode not in ("w-", "w"):
        raise UsageError(
            f"mode={short(mode)} is not known. Use 'w-' for a new store or 'w' to replace."
        )
    _is_taken(target, mode)
    with write_errors(target), writer_lock(target):
        # Another writer may have come and gone since the first look.
        root = target.read(KEY)
        new = target.sibling("new") if _is_taken(target, mode) else target
        target = target.claimed(KEY, root)
        new = new.claimed(KEY, None)
        try:
            _write(table, new)
            if new != target:
                target.require_claim()
        except BaseException:
            with suppress(OSError):
                clear(new) if new == target else new.remove()
            raise
        if new != target:
            take_place(new, target)


def read_ranges(location: Location) -> RangeTable:
    root = _read_root(location)

    def read(name: str) -> InputRange:
        grid, given = Grid.of(nodes[name]), nodes[name]["attributes"]
        try:
            if (data := location.read(grid.key(name, 0))) is None:
                raise BadFileError("is missing")
            values = grid.decode(data)
        except BadFileError as error:
            raise _damaged(location, f"the file {grid.key(name, 0)} {error}") from error
        return InputRange(values, np.array(given["count"]), given["layer"], given["expert_name"])

    try:
        attributes, nodes = dict(root["attributes"]), root["consolidated_metadata"]["metadata"]
        names, _ = attributes.pop("names"), [attributes[n] for n in ("rows", "missing", "model")]
        inputs = in_threads(read, names, waiting=not location.folder)
    except (KeyError, TypeError) as error:
        raise _damaged(location, f"{KEY} lacks parts ({error!r})") from error
    del attributes[_VERSION]
    return RangeTable(dict(zip(names, inputs, strict=True)), attributes)


def _write(table: RangeTable, location: Location) -> None:
    def write(name: str) -> Document:
        one = table.inputs[name]
        # In one group, dimensions of different lengths need different names.
        kinds = ("expert", "channel")[-(one.values.ndim - 1) :]
        dims = (f"{kind}_{size}" for kind, size in zip(kinds, one.values.shape[1:], strict=True))
        document = write_fixed(location, name, ("statistic", *dims), one.values)
        given = {"count": one.count.tolist(), "layer": one.layer, "expert_name": one.expert_name}
        return document | {"attributes": document["attributes"] | given}

    names = list(table.inputs)
    nodes = dict(zip(names, in_threads(write, names, waiting=True), strict=True))
    nodes["statistic"] = write_fixed(location, "statistic", ("statistic",), np.array(STATISTICS))
    Manifest({**table.attributes, "names": names, _VERSION: FORMAT}, nodes).write(location, nodes)


def _read_root(location: Location) -> dict[str, Any]:
    advice = "Give the folder that ranges.save() wrote."
    if (raw := location.read(KEY)) is None:
        raise StoreNotFoundError(f"There are no activation ranges at {location}. {advice}")
    try:
        root = json.loads(raw)
        attributes = root.get("attributes", {})
        version = attributes.get(_VERSION)
    except (ValueError, AttributeError) as error:
        raise _damaged(location, f"{KEY} is not valid zarr metadata") from error
    if not isinstance(version, int):
        if "lensvllm_format" in attributes:
            advice = "It is a trace: open it with open_trace()."
        raise StoreError(f"{location} does not hold activation ranges. {advice}")
    if version > FORMAT:
        raise StoreError(
            f"{location} has format {version}, and this lensvllm reads ranges up to format "
            f"{FORMAT}. Upgrade lensvllm."
        )
    return dict(root)


def _is_taken(target: Location, mode: str) -> bool:
    """Whether ranges lie there that ``mode`` may replace. Raises if anything else does."""
    if (names := target.names()) == []:
        return False
    try:
        own = {"statistic", *_read_root(target)["attributes"].get("names", ()), *_LITTER}
    except StoreError:
        own = set()
    if names is None or set(names) - own:
        raise StoreExistsError(
            f"{target} holds something other than activation ranges, so it is left as it is. "
            "Choose another path, or remove it yourself."
        )
    if mode == "w-":
        raise StoreExistsError(
            f"{target} already holds ranges. Pass mode='w' to replace them, or choose another path."
        )
    return True


def _damaged(location: Location, what: str) -> DamagedStoreError:
    return DamagedStoreError(
        f"{location} is damaged: {what}. Restore it from a copy, or collect the ranges again."
    )
