"""Which arrays a store holds, and how each is cut into chunks and shards."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensvllm.plan.layout import Layout
from lensvllm.plan.sites import LAYER_DIMS, OWN_LAYER_DIMS, SITES

FORMAT = 2
"""The latest. See ``format_of``."""

CHUNK_BYTES = 1 << 20
SHARD_BYTES = 32 << 20
_LONGEST_SHARD = 1 << 17
_WIDE_SHARD_BYTES, _WIDE_SHARD_ROWS = 512 << 20, 1 << 10
_COLUMN_ROWS = 1 << 15
_REQUEST_ROWS = 1 << 10
_NUMBERED = ("head", "kv_head", "candidate")

Document = dict[str, Any]

ROW_COORDINATES = {
    "request": ("int64", "The request's number"),
    "position": ("int32", "The token's place in prompt plus output, from 0"),
    "token_id": ("int32", "The token that passed through the model"),
    "next_token_id": ("int32", "The following token of prompt plus output, or -1"),
    "token_text": ("string", "The token as text; part of a character is a \\x escape"),
    "generated": ("bool", "The row's own token was generated"),
    "special": ("bool", "The token is one of the tokenizer's special tokens"),
    "step": ("int64", "The engine step that computed the row"),
    "role": ("string", "The role of the token's chat message, 'template' or 'unknown'"),
    "turn": ("int32", "The number of the token's chat message, or -1"),
    "message_part": ("string", "What the assistant wrote: 'reasoning', 'tool_call' or 'answer'"),
    "modality": ("string", "What gave the row its embedding: 'text', 'image', 'video' or 'audio'"),
}
REQUEST_COLUMNS = {
    "request": "int64",
    "prompt_index": "int64",
    "sample": "int32",
    "prompt": "string",
    "output": "string",
    "prompt_tokens": "int32",
    "output_tokens": "int32",
    "finish_reason": "string",
    "rows": "int32",
    "temperature": "float64",
    "top_p": "float64",
    "top_k": "int64",
    "min_p": "float64",
    "seed": "int64",
    "max_tokens": "int64",
    "lora": "string",
    "interventions": "string",
    "settings": "string",
    "api_id": "string",
    "media": "string",
}
THUMBNAILS = "requests/thumbnails"
"""A column that is too large for the table of requests."""
ADDED_COLUMNS = frozenset({"api_id", "message_part", "modality", "media"})
"""Those that release 0.1.0 lacked. Programs may use their names for labels."""
STEP_COLUMNS = {
    "step": "int64",
    "tokens": "int32",
    "requests": "int32",
    "eager": "bool",
    "started": "float64",
    "seconds": "float64",
    "prompt_tokens": "int32",
    "sampled": "int32",
    "context": "int64",
    "attended": "int64",
    "window_context": "int64",
    "window_attended": "int64",
}
WORKER_COLUMNS = {
    "step": "int64",
    "rank": "int32",
    "seconds": "float64",
    "peak_memory": "int64",
    "cpu": "float32",
}
TABLE_KEYS = {
    "": "request",
    "requests": "requests/request",
    "steps": "steps/step",
    "workers": "workers/step",
}
"""For each group that holds a table, the column that gives the table's dimension and length."""
REQUIRED_COLUMNS = (
    *TABLE_KEYS.values(),
    *("position", "token_id", "requests/prompt_index", "requests/sample", "requests/rows"),
    *("requests/prompt_tokens", "requests/output_tokens", "workers/rank"),
)
"""A store that lacks one of these is damaged. Any other column that it lacks reads as fill."""
ROOT_NAMES = (
    *(*SITES, *ROW_COORDINATES, *LAYER_DIMS, "expert", "slot", *_NUMBERED),
    *("direction", "logit_token", "requests", "steps", "workers", "vocabulary", "routing"),
    *("projection", "interventions"),
)
"""The arrays and groups that a new store's root can hold, apart from ``Layout.custom``."""


@dataclass(frozen=True)
class ArraySpec:
    """An array that grows along its first dimension."""

    dims: tuple[str, ...]
    dtype: str
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None = None
    row_shape: tuple[int, ...] = ()
    attributes: Document = field(default_factory=dict)

    def document(self, rows: int = 0) -> Document:
        """The array's ``zarr.json``."""
        is_text = self.dtype == "string"
        little_endian = _codec("bytes", endian="little")
        codecs = [
            _codec("vlen-utf8") if is_text else little_endian,
            _codec(
                "blosc",
                cname="lz4",
                clevel=5,
                shuffle="noshuffle" if is_text else "shuffle",
                typesize=1 if is_text else np.dtype(self.dtype).itemsize,
                blocksize=0,
            ),
            {"name": "crc32c"},
        ]
        if self.shards:
            sharding = _codec(
                "sharding_indexed",
                chunk_shape=list(self.chunks),
                codecs=codecs,
                index_codecs=[little_endian, {"name": "crc32c"}],
                index_location="end",
            )
            codecs = [sharding]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [rows, *self.row_shape],
            "data_type": self.dtype,
            "dimension_names": list(self.dims),
            "chunk_grid": _codec("regular", chunk_shape=list(self.shards or self.chunks)),
            "chunk_key_encoding": _codec("default", separator="."),
            "fill_value": "NaN" if self.dtype.startswith("float") else fill_value(self.dtype),
            "codecs": codecs,
            "attributes": self.attributes,
        }


def format_of(layout: Layout) -> int:
    """The first format whose readers would not misread such a store."""
    has_own_layers = not layout.coordinates.keys().isdisjoint(OWN_LAYER_DIMS)
    has_later_sites = layout.features or not {"deepstack", "mlp_in"}.isdisjoint(layout.sites)
    return 2 if has_own_layers or has_later_sites else 1


def fill_value(dtype: str) -> Any:
    """What stands for a value that was not recorded."""
    return {"s": "", "b": False, "f": math.nan, "i": -1, "u": 255}[dtype[0]]


def group_document(attributes: Document | None = None) -> Document:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}}


def with_rows(document: Document, rows: int) -> Document:
    """An array's metadata with another length."""
    return {**document, "shape": [rows, *document["shape"][1:]]}


def top_node(path: str) -> str:
    return path.partition("/")[0]


def table_key(path: str) -> str:
    """The key column of the table that the column at ``path`` belongs to."""
    return TABLE_KEYS[path.rpartition("/")[0]]


def growing_arrays(layout: Layout, in_place: bool = True) -> dict[str, ArraySpec]:
    """Every array that a capture appends to, by its path.

    Unless files can grow ``in_place``, each is held in memory and written whole, so they are small.
    """
    sites = {site: _site(site, layout, in_place) for site in layout.sites}
    return sites | table_columns() | {"requests/token_ids": column("request_token", "int32")}


def table_columns() -> dict[str, ArraySpec]:
    """The row coordinates and the columns of requests, steps and workers, by path."""
    arrays = {}
    for name, (dtype, meaning) in ROW_COORDINATES.items():
        arrays[name] = column("token", dtype, description=meaning)
    for name, dtype in REQUEST_COLUMNS.items():
        arrays[f"requests/{name}"] = column("request", dtype)
    arrays[THUMBNAILS] = column("request", "string")
    for name, dtype in STEP_COLUMNS.items():
        arrays[f"steps/{name}"] = column("step", dtype)
    for name, dtype in WORKER_COLUMNS.items():
        arrays[f"workers/{name}"] = column("worker_step", dtype)
    return arrays


def column(dim: str, dtype: str, **attributes: str) -> ArraySpec:
    """A growing array of one dimension. It is a shard of one chunk, since a shard has a stamp."""
    rows = _REQUEST_ROWS if dim in ("request", "step", "worker_step") else _COLUMN_ROWS
    return ArraySpec((dim,), dtype, (rows,), (rows,), attributes=attributes)


def fixed_array(dims: tuple[str, ...], values: np.ndarray) -> ArraySpec:
    """The array for values that are written once."""
    dtype = "string" if values.dtype.kind in "OUT" else values.dtype.name
    rows = max(1, min(len(values), CHUNK_BYTES))
    return ArraySpec(dims, dtype, (rows, *values.shape[1:]), row_shape=values.shape[1:])


def index_coordinates(layout: Layout) -> dict[str, np.ndarray]:
    """The labels along the sites' dimensions. ``expert`` also tells how many experts there are."""
    coordinates = {
        "layer": np.array(layout.layers, np.int64),
        "moe_layer": np.array(layout.moe_layers, np.int64),
        "expert": np.arange(layout.experts),
        "slot": np.arange(layout.top_k),
        **{dim: np.arange(layout.widths.get(dim, 0)) for dim in _NUMBERED},
        **{dim: np.array(labels) for dim, labels in layout.coordinates.items()},
    }
    return {name: values for name, values in coordinates.items() if len(values)}


def rows_within(budget: int, row_bytes: int) -> int:
    """The largest power of two of rows that fits. Such lengths nest, whatever the array."""
    return 1 << max(budget // max(row_bytes, 1), 1).bit_length() - 1


def _site(name: str, layout: Layout, in_place: bool) -> ArraySpec:
    site, shape = layout.site(name), layout.shape(name)
    # Activations are read a layer at a time; routing and other narrow sites for all layers at once.
    is_wide = not {"hidden", "head_dim", "neuron"}.isdisjoint(site.dims)
    piece = (1, *shape[1:]) if is_wide and site.layer_dim else shape
    shard_rows = min(rows_within(SHARD_BYTES, layout.site_bytes(name)), _LONGEST_SHARD)
    piece_bytes = math.prod(piece) * np.dtype(site.dtype).itemsize
    chunk_rows = min(rows_within(CHUNK_BYTES, piece_bytes), shard_rows)
    if in_place:
        most = rows_within(_WIDE_SHARD_BYTES, layout.site_bytes(name))
        shard_rows = max(shard_rows, min(most, _WIDE_SHARD_ROWS))
    return ArraySpec(
        ("token", *site.dims),
        site.dtype,
        chunks=(chunk_rows, *piece),
        shards=(shard_rows, *shape),
        row_shape=shape,
        attributes={"description": site.meaning},
    )


def _codec(name: str, **configuration: Any) -> Document:
    return {"name": name, "configuration": configuration}
