"""One commit of a store, or a selection from it, as xarray and pandas objects."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.sites import OWN_LAYER_DIMS
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store import schema
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.chunk_cache import CachedArrays
from lensvllm.store.header import read_directions, read_rules, read_vocabulary
from lensvllm.store.labels import Label, label_groups, read_label
from lensvllm.store.lazy import LazyArray, LazyLabel
from lensvllm.store.request_rows import RequestRows
from lensvllm.store.shards import Grid

_BLOCK_BYTES = 32 << 20
_LONGEST_BLOCK = 1 << 15
_TABLE_PART = 1 << 12


@dataclass(frozen=True, eq=False)
class _WholeStore:
    """What does not depend on a selection, so that all selections share one copy."""

    stored: StoredArrays

    @cached_property
    def cached(self) -> CachedArrays:
        return CachedArrays(self.stored)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self.stored)

    @cached_property
    def labels(self) -> dict[str, Label]:
        groups = label_groups(self.stored.manifest)
        return {name: read_label(self.stored, groups[name]) for name in sorted(groups)}

    @cached_property
    def label_tables(self) -> dict[str, np.ndarray]:
        """What each label's codes stand for in a coordinate."""
        tables = {name: label.table() for name, label in self.labels.items()}
        # Under pandas 3, xarray turns a gap among texts into NaN. Labels of rows have always
        # passed through that, and programs may depend on it.
        of_rows = (name for name, label in self.labels.items() if label.over == "token")
        return tables | {name: xr.Variable("value", tables[name]).values for name in of_rows}

    @cached_property
    def requests(self) -> pd.DataFrame:
        table = self.table("requests").set_index("request")
        for name, label in self.labels.items():
            if label.over == "request":
                table[name] = label.decode()
        return table

    @cached_property
    def row_starts(self) -> np.ndarray:
        return _starts(self.requests["rows"])

    @cached_property
    def token_starts(self) -> np.ndarray:
        return _starts(self.requests["prompt_tokens"] + self.requests["output_tokens"])

    def table(self, group: str) -> pd.DataFrame:
        return pd.DataFrame(
            {
                path.removeprefix(f"{group}/"): self._column(path, node["shape"][0])
                for path, node in self.stored.columns.items()
                if path.startswith(f"{group}/")
                and len(node["shape"]) == 1
                and path != schema.THUMBNAILS
            }
        )

    def _column(self, path: str, length: int) -> pd.Series:
        """In parts, since texts take several times their size until pandas has packed them."""
        starts = range(0, max(length, 1), _TABLE_PART)
        parts = (self.stored.read(path, (slice(n, n + _TABLE_PART),)) for n in starts)
        return pd.concat(map(pd.Series, parts), ignore_index=True)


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
    _whole: _WholeStore = field(default=None, repr=False)  # type: ignore[assignment]
    """A field, so that ``replace`` hands it on."""

    def __post_init__(self) -> None:
        if self._whole is None or self._whole.stored is not self.stored:
            object.__setattr__(self, "_whole", _WholeStore(self.stored))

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
        layout = whole.narrowed(self.layers) if self.layers else whole
        return replace(layout, moe_layers=self.moe_layers or whole.moe_layers)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._whole.vocabulary

    @cached_property
    def rules(self) -> dict[int, RoutingRule]:
        """Each recorded MoE layer's rule, by layer number."""
        rules = read_rules(self.stored)
        return {layer: rules[layer] for layer in self.layout.moe_layers if layer in rules}

    @cached_property
    def directions(self) -> np.ndarray | None:
        """See ``Header.directions``."""
        is_projected = any(site.is_projected for site in self.layout.custom)
        directions = read_directions(self.stored) if is_projected else None
        if directions is None or len(directions) == 1:
            return directions
        dim = next(s.plain_layer_dim for s in self.layout.custom if s.is_projected)
        whole, own = (
            one.layer_axes[str(dim)] for one in (self.stored.manifest.layout, self.layout)
        )
        return directions[np.isin(whole, own)]

    @property
    def labels(self) -> dict[str, Label]:
        """The labels of the whole store, whatever is selected."""
        return self._whole.labels

    @cached_property
    def steps(self) -> pd.DataFrame:
        return self._whole.table("steps").set_index("step")

    @cached_property
    def workers(self) -> pd.DataFrame:
        """One line for each worker in each step."""
        return self._whole.table("workers")

    @property
    def all_requests(self) -> pd.DataFrame:
        """Every stored request, whatever is selected."""
        return self._whole.requests

    @cached_property
    def requests(self) -> pd.DataFrame:
        """The selected requests; ``rows`` counts their selected rows."""
        if self.request_numbers is None:
            return self.all_requests
        table = self.all_requests.loc[self.request_numbers].copy()
        if self.row_numbers is not None:
            places, starts = self._request_places, self._whole.row_starts
            first, stop = (self.row_numbers.searchsorted(starts[at]) for at in (places, places + 1))
            table["rows"] = stop - first
        return table

    @cached_property
    def requests_with_rows(self) -> pd.Index:
        return self.requests.index[self.requests["rows"] > 0]

    def row_span(self, request: int) -> slice:
        """Where a request's rows lie along ``token``."""
        place = int(self.requests.index.searchsorted(request))
        return slice(int(self._row_starts[place]), int(self._row_starts[place + 1]))

    def token_ids(self, request: int) -> np.ndarray:
        """A request's whole prompt and output, whichever rows were kept."""
        place = int(self.all_requests.index.searchsorted(request))
        span = slice(*self._whole.token_starts[place : place + 2].tolist())
        return self._whole.cached.read("requests/token_ids", (span,))

    @cached_property
    def rows(self) -> xr.Dataset:
        """The rows without dask: indexing is free, and ``.values`` reads just what is indexed."""
        variables, coordinates, whole = {}, {}, self.stored.manifest.layout
        columns = {path: node for path, node in self.stored.columns.items() if "/" not in path}
        for name in {**columns, **self.stored.manifest.arrays("")}:
            document = self.stored.document(name)
            dims = document["dimension_names"]
            attributes = {k: v for k, v in document["attributes"].items() if k != "coordinates"}
            selected = self.row_numbers if dims[0] == "token" else None
            lazy = LazyArray(self.stored, name, Grid.of(document).dtype).at(selected)
            if name in whole.sites:
                variables[name] = xr.Variable(dims, lazy, attributes)
            elif dims != [name]:
                coordinates[name] = xr.Variable(dims, indexing.MemoryCachedArray(lazy), attributes)
        labels = {name: self._label_coordinate(name) for name in self.labels}
        dataset = xr.Dataset(
            {site: variables[site] for site in self.layout.sites},
            coordinates | labels | schema.index_coordinates(whole),
            self.attributes,
        )
        for dim, recorded in whole.layer_axes.items():
            if (kept := self.layout.layer_axes.get(dim)) != recorded:
                dataset = dataset.sel({dim: list(kept)}) if kept else dataset.drop_vars(dim)
        return dataset

    def request_rows(self, index: int) -> xr.Dataset:
        """The ``index``-th selected request, as in ``dataset`` but indexed by ``position``."""
        index = range(len(self.requests))[index]
        start, stop = self._row_starts[index : index + 2]
        rows = np.arange(start, stop) if self.row_numbers is None else self.row_numbers[start:stop]
        places = {"token": rows, "request": self._request_places[index].repeat(len(rows))}
        labels = {
            name: self._whole.label_tables[name][label.codes[places[label.over]]]
            for name, label in self.labels.items()
        }
        return self._request_rows.dataset(rows, labels)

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
        chunks |= dict.fromkeys(OWN_LAYER_DIMS, 1)
        return rows.assign(
            {
                site: rows[site].variable.chunk({d: chunks.get(d, -1) for d in rows[site].dims})
                for site in rows.data_vars
            }
        )

    @cached_property
    def _row_starts(self) -> np.ndarray:
        return _starts(self.requests["rows"])

    @cached_property
    def _request_places(self) -> np.ndarray:
        """Where the selected requests lie among all."""
        if self.request_numbers is None:
            return np.arange(len(self.all_requests))
        return np.asarray(self.all_requests.index.searchsorted(self.request_numbers))

    @cached_property
    def _request_rows(self) -> RequestRows:
        return RequestRows(self._whole.cached, self.rows, self.block_rows)

    def _label_coordinate(self, name: str) -> xr.Variable:
        label, table = self.labels[name], self._whole.label_tables[name]
        lazy: LazyArray | LazyLabel = LazyLabel(label.codes, table)
        if label.over == "request":
            convert = partial(_look_up, self.all_requests.index.to_numpy(), label.codes, table)
            lazy = LazyArray(self.stored, "request", table.dtype, convert)
        return xr.Variable("token", indexing.MemoryCachedArray(lazy.at(self.row_numbers)))


def _starts(lengths: pd.Series) -> np.ndarray:
    return np.append(0, lengths.to_numpy().cumsum(dtype=np.int64))


def _look_up(
    numbers: np.ndarray, codes: np.ndarray, table: np.ndarray, asked: np.ndarray
) -> np.ndarray:
    return table[codes[np.searchsorted(numbers, asked)]]
