"""One commit of a store, or a selection from it, as xarray and pandas objects."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store import schema
from lensvllm.store.arrays import LazyArray, StoredArrays
from lensvllm.store.header import read_directions, read_rules, read_vocabulary
from lensvllm.store.labels import Label, label_groups, read_label
from lensvllm.store.shards import Grid

_BLOCK_BYTES = 32 << 20
_LONGEST_BLOCK = 1 << 15


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Every property reads on first use."""

    stored: StoredArrays
    row_numbers: np.ndarray | None = None
    """The stored rows that are selected, ascending; ``None`` for all."""
    request_numbers: np.ndarray | None = None
    """The requests that are selected, ascending; ``None`` for all."""
    layers: tuple[int, ...] | None = None
    moe_layers: tuple[int, ...] | None = None
    """Like ``layers``: the recorded layers that are selected, ascending; ``None`` for all."""

    def take(self, rows: np.ndarray, requests: np.ndarray) -> Snapshot:
        """Narrow to the given ascending indexes along ``token``, and these request numbers."""
        rows = np.asarray(rows, np.int64)
        stored_rows = rows if self.row_numbers is None else self.row_numbers[rows]
        return replace(self, row_numbers=stored_rows, request_numbers=np.asarray(requests))

    @property
    def attributes(self) -> schema.Document:
        attributes = self.stored.manifest.attributes
        if self.layers is None and self.moe_layers is None:
            return attributes
        return {**attributes, "layout": self.layout.to_dict()}

    @cached_property
    def layout(self) -> Layout:
        whole = self.stored.manifest.layout
        return replace(
            whole,
            layers=self.layers or whole.layers,
            moe_layers=self.moe_layers or whole.moe_layers,
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.stored)

    @cached_property
    def rules(self) -> dict[int, RoutingRule]:
        """Each recorded MoE layer's rule, by layer number."""
        rules = read_rules(self.stored)
        return {layer: rules[layer] for layer in self.layout.moe_layers if layer in rules}

    @cached_property
    def directions(self) -> np.ndarray | None:
        """See ``Header.directions``."""
        directions = read_directions(self.stored)
        if directions is None or len(directions) == 1:
            return directions
        return directions[np.isin(self.stored.manifest.layout.layers, self.layout.layers)]

    @cached_property
    def labels(self) -> dict[str, Label]:
        """The labels of the whole store, whatever is selected."""
        groups = label_groups(self.stored.manifest)
        return {name: read_label(self.stored, groups[name]) for name in sorted(groups)}

    @cached_property
    def steps(self) -> pd.DataFrame:
        return self._table("steps").set_index("step")

    @cached_property
    def workers(self) -> pd.DataFrame:
        """One line for each worker in each step."""
        return self._table("workers")

    @cached_property
    def all_requests(self) -> pd.DataFrame:
        """Every stored request, whatever is selected."""
        table = self._table("requests").set_index("request")
        for name, label in self.labels.items():
            if label.over == "request":
                table[name] = label.decode()
        return table

    @cached_property
    def requests(self) -> pd.DataFrame:
        """The selected requests; ``rows`` counts their selected rows."""
        if self.request_numbers is None:
            return self.all_requests
        table = self.all_requests.loc[self.request_numbers].copy()
        if self.row_numbers is not None:
            ends = self.all_requests["rows"].cumsum().loc[self.request_numbers].to_numpy()
            table["rows"] = np.searchsorted(self.row_numbers, ends) - np.searchsorted(
                self.row_numbers, ends - table["rows"].to_numpy()
            )
        return table

    def row_span(self, request: int) -> slice:
        """Where a request's rows lie along ``token``."""
        place = int(self.requests.index.searchsorted(request))
        return slice(int(self._row_starts[place]), int(self._row_starts[place + 1]))

    def token_ids(self, request: int) -> np.ndarray:
        """A request's whole prompt and output, whichever rows were kept."""
        place = int(self.all_requests.index.searchsorted(request))
        span = slice(int(self._token_starts[place]), int(self._token_starts[place + 1]))
        return self.stored.read("requests/token_ids", (span,))

    @cached_property
    def rows(self) -> xr.Dataset:
        """The rows without dask: indexing is free, and ``.values`` reads just what is indexed."""
        variables, coordinates = {}, {}
        columns = {path: node for path, node in self.stored.columns.items() if "/" not in path}
        for name in {**columns, **self.stored.manifest.arrays("")}:
            document = self.stored.document(name)
            dims = document["dimension_names"]
            attributes = {k: v for k, v in document["attributes"].items() if k != "coordinates"}
            lazy = indexing.LazilyIndexedArray(
                LazyArray(self.stored, name, Grid.of(document).dtype)
            )
            if name in self.layout.sites:
                variables[name] = xr.Variable(dims, lazy, attributes)
            elif dims != [name]:
                coordinates[name] = xr.Variable(dims, indexing.MemoryCachedArray(lazy), attributes)
        dataset = xr.Dataset(
            {site: variables[site] for site in self.layout.sites},
            coordinates
            | {name: self._label_coordinate(label) for name, label in self.labels.items()}
            | schema.index_coordinates(self.stored.manifest.layout),
            self.attributes,
        )
        for dim, numbers in (("layer", self.layers), ("moe_layer", self.moe_layers)):
            if numbers is not None:
                dataset = dataset.sel({dim: list(numbers)})
        return dataset if self.row_numbers is None else dataset.isel(token=self.row_numbers)

    @cached_property
    def block_rows(self) -> int:
        """How many rows of any one site, one layer of activations, fit a small piece of memory."""
        widest = max(
            math.prod(Grid.of(self.stored.manifest.nodes[site]).chunk[1:]) * 4
            for site in self.layout.sites
        )
        return min(schema.rows_within(_BLOCK_BYTES, widest), _LONGEST_BLOCK)

    @cached_property
    def dataset(self) -> xr.Dataset:
        """The rows with sites as dask arrays. Coordinates stay plain, so that they can index."""
        return self.chunked(self.rows)

    def chunked(self, rows: xr.Dataset) -> xr.Dataset:
        chunks: dict[Any, int] = {"token": self.block_rows, "layer": 1}
        return rows.assign(
            {
                site: rows[site].variable.chunk({d: chunks.get(d, -1) for d in rows[site].dims})
                for site in rows.data_vars
            }
        )

    @cached_property
    def _row_starts(self) -> np.ndarray:
        return np.append(0, self.requests["rows"].to_numpy().cumsum(dtype=np.int64))

    @cached_property
    def _token_starts(self) -> np.ndarray:
        lengths = self.all_requests["prompt_tokens"] + self.all_requests["output_tokens"]
        return np.append(0, lengths.to_numpy().cumsum(dtype=np.int64))

    def _table(self, group: str) -> pd.DataFrame:
        return pd.DataFrame(
            {
                path.removeprefix(f"{group}/"): self.stored.load(path)
                for path, node in self.stored.columns.items()
                if path.startswith(f"{group}/") and len(node["shape"]) == 1
            }
        )

    def _label_coordinate(self, label: Label) -> xr.Variable:
        values = label.decode()
        if label.over == "token":
            return xr.Variable("token", values)
        convert = partial(_look_up, self.all_requests.index.to_numpy(), values)
        lazy = indexing.LazilyIndexedArray(LazyArray(self.stored, "request", values.dtype, convert))
        return xr.Variable("token", indexing.MemoryCachedArray(lazy))


def _look_up(keys: np.ndarray, values: np.ndarray, asked: np.ndarray) -> np.ndarray:
    return values[np.searchsorted(keys, asked)]
