"""The root ``zarr.json``. With its consolidated metadata it is the store's commit."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from lensvllm.errors import DamagedStoreError, StoreError, StoreNotFoundError
from lensvllm.plan.layout import Layout
from lensvllm.store.location import KEY, PARTIAL, Location
from lensvllm.store.schema import (
    FORMAT,
    REQUIRED_COLUMNS,
    TABLE_KEYS,
    Document,
    group_document,
    table_columns,
    table_key,
    with_rows,
)
from lensvllm.store.threads import in_threads

CREATING = ".creating"
"""A file that is there until the first commit, so that a killed writer's remains are known."""
WAITING = "waiting"
"""The folder, and the root's attribute, for requests that finished before their turn."""


@dataclass
class Manifest:
    attributes: Document
    nodes: dict[str, Document]
    """Every array's and subgroup's metadata, by path."""

    @classmethod
    def read(cls, location: Location) -> Manifest:
        raw = location.read(KEY)
        if raw is None:
            raise StoreNotFoundError(f"{location} is not a lensvllm trace: {_instead(location)}")
        try:
            root = json.loads(raw)
            attributes = root.get("attributes", {})
            version = attributes.get("lensvllm_format")
        except (ValueError, AttributeError) as error:
            raise DamagedStoreError(
                f"{location}/{KEY} is not valid zarr metadata. Restore it from a copy."
            ) from error
        if not isinstance(version, int):
            raise StoreError(
                f"{location} is a zarr store but not a lensvllm trace. "
                "Open it with xarray.open_zarr, or give the folder that capture() wrote."
            )
        if version > FORMAT:
            raise StoreError(
                f"{location} has format {version}, and this lensvllm reads formats up to "
                f"{FORMAT}. Upgrade lensvllm."
            )
        if not root.get("consolidated_metadata"):
            raise DamagedStoreError(
                f"{location}/{KEY} has lost its consolidated metadata. If its last capture "
                "ended normally, zarr.consolidate_metadata() rebuilds it."
            )
        try:
            manifest = cls(attributes, root["consolidated_metadata"]["metadata"])
            bytes.fromhex(manifest.trace_id)
            needed = [*manifest.layout.sites, "vocabulary/end"]
            _ = [manifest.length(path) for path in needed], attributes["complete"]
            for path in REQUIRED_COLUMNS:
                if manifest.length(path) != manifest.length(table_key(path)):
                    raise ValueError(f"{path} and {table_key(path)} differ in length")
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedStoreError(
                f"{location}/{KEY} lacks parts of a trace ({error!r}). Restore it from a copy. "
                "A Dataset written with to_zarr is no trace: use trace.save()."
            ) from error
        return manifest

    def write(self, location: Location, changed: Iterable[str]) -> None:
        """Write the changed nodes' own metadata, flush their folders, then commit and flush.

        Every array that has new files must be among the changed nodes.
        """
        paths, batch = list(changed), location.for_batch()
        in_threads(
            lambda path: batch.write(f"{path}/{KEY}", _encode(self.nodes[path])),
            paths,
            waiting=location.needs_sync or not location.folder,
        )
        folders = {str(parent) for path in paths for parent in PurePosixPath(path, KEY).parents}
        in_threads(location.sync_folder, sorted(folders), waiting=location.needs_sync)
        location.write(KEY, self.encode())
        location.sync_folder()

    def encode(self) -> bytes:
        root = group_document(self.attributes)
        root["consolidated_metadata"] = {
            "kind": "inline",
            "must_understand": False,
            # zarr expects the nodes of one group to stand together.
            "metadata": dict(sorted(self.nodes.items(), key=lambda n: (n[0].count("/"), n[0]))),
        }
        return _encode(root)

    @property
    def trace_id(self) -> str:
        return str(self.attributes["trace_id"])

    @property
    def is_empty(self) -> bool:
        return not self.length("requests/request") and not self.waiting

    @property
    def waiting(self) -> dict[str, int]:
        """How many requests are committed in each store of the folder ``WAITING``, by its name."""
        return dict(self.attributes.get(WAITING, {}))

    @property
    def layout(self) -> Layout:
        return Layout.from_dict(self.attributes["layout"])

    def length(self, path: str) -> int:
        return int(self.nodes[path]["shape"][0])

    def columns(self) -> dict[str, Document]:
        """The columns of today's schema and then the store's others, each as long as its table."""
        columns = {path: spec.document() for path, spec in table_columns().items()}
        sites = self.layout.sites
        for path, node in self.arrays().items():
            key = TABLE_KEYS.get(path.rpartition("/")[0])
            is_in_table = key and node["dimension_names"][:1] == self.nodes[key]["dimension_names"]
            if is_in_table and path not in sites:
                columns[path] = node
        return {p: with_rows(node, self.length(table_key(p))) for p, node in columns.items()}

    def arrays(self, group: str | None = None) -> dict[str, Document]:
        """The arrays directly in a group, by name; or all of them, by path."""
        arrays = {p: node for p, node in self.nodes.items() if node["node_type"] == "array"}
        if group is None:
            return arrays
        parts = {path: path.rpartition("/") for path in arrays}
        return {parts[path][2]: node for path, node in arrays.items() if parts[path][0] == group}


def mark_creating(location: Location) -> Location:
    """Write ``CREATING``, and return the place with a claim on that file."""
    token = uuid.uuid4().hex.encode()
    location.write(CREATING, token)
    location.sync_folder()
    return location.claimed(CREATING, token)


def _instead(location: Location) -> str:
    """What lies where a trace was looked for, and what to do."""
    names = location.names()
    if names and (CREATING in names or CREATING + PARTIAL in names):
        return "its capture is starting, or was killed before it stored anything. Run that again."
    if names == [] and (old := location.siblings("old")):
        return f"its capture was killed while replacing it. The old trace is at {old[0]}."
    found = "nothing is there" if names == [] else f"it has no {KEY}"
    return f"{found}. Give the folder that capture() or trace.save() wrote."


def _encode(document: Document) -> bytes:
    return json.dumps(document, allow_nan=False, separators=(",", ":")).encode()
