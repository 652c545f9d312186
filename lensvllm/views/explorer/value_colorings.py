"""The colorings in which a token has a value in every column, and all of a trace's colorings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from lensvllm.analysis.activations.vectors import vector_lengths
from lensvllm.analysis.arguments import is_activation, recorded_layers
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.explorer.colorings import Coloring, ExpertColoring, Sample
from lensvllm.views.explorer.feature_coloring import FeatureColoring
from lensvllm.views.explorer.passages import Passages
from lensvllm.views.explorer.scalar_sites import ScalarSites, scalar_sites

NORM = -1
"""The column of a ``VectorColoring`` that holds the vector's length."""

_CHANNELS = 31
Kind = TypeVar("Kind", bound=Coloring)


class _Dense(Coloring):
    """Text is coloured by its distance from the cell's median."""

    def __init__(self, passages: Passages, sites: Sequence[str]) -> None:
        layout = passages.snapshot.layout
        self._dim = dim = layout.site(sites[0]).layer_dim
        self.has_layers = dim is not None
        layers = (0,) if dim is None else recorded_layers(passages.snapshot, dim)
        self._start(passages, layers, sum(map(layout.site_bytes, sites)))

    def _marks(self, sample: Sample, at: Any, layer: int, column: int) -> tuple[np.ndarray, None]:
        return sample.values[at][:, self.columns.index(column)], None

    def centre(self, values: np.ndarray) -> float:
        return float(np.median(values))

    def strengths_of(
        self, values: np.ndarray, layer: int, column: int, among: np.ndarray | None = None
    ) -> np.ndarray:
        rows = self.base.rows if among is None else among
        usual, centre, reach = self.marks(rows, layer, column)[0], 0.0, 1.0
        if len(usual := usual[self.ordinary(rows) & np.isfinite(usual)]):
            centre = self.centre(usual)
            reach = float(np.quantile(np.abs(usual - centre), 0.95)) or 1
        return np.asarray(np.nan_to_num((values - centre) / reach).clip(-1, 1))


class VectorColoring(_Dense):
    """Columns are the norm and the largest channels, in units of each token's own RMS."""

    def __init__(self, passages: Passages, site: str) -> None:
        super().__init__(passages, [site])
        layout, dim = passages.snapshot.layout, passages.snapshot.layout.site(site).dims[-1]
        self.name, self.noun = site, "neuron" if dim == "neuron" else "channel"
        self._width, self._wider = layout.sizes[dim], lru_cache(2)(self._with_channel)
        # A token's vectors lie in one chunk a layer, and most clicks keep the token.
        self.token_vectors = lru_cache(8)(partial(self.vectors, index=slice(None)))

    @property
    def width(self) -> int:
        return self._width

    def with_column(self, column: int) -> Coloring:
        return self if column in self.columns else self._wider(column)

    def _with_channel(self, channel: int) -> VectorColoring:
        wider = VectorColoring(self.passages, self.name)
        wider.columns = sorted([*self.columns, channel])
        return wider

    def vectors(self, rows: Any, index: int | slice) -> np.ndarray:
        """Whole vectors, as (row, layer, channel) less any dimension given by a number."""
        site = self.passages.snapshot.rows[self.name].variable
        if site.ndim == 2:
            return site[rows].to_numpy()[..., None, :][..., index, :]
        return site[rows, index].to_numpy()

    @cached_property
    def columns(self) -> list[int]:  # type: ignore[override]
        few = self._sampled[:: math.ceil(len(self._sampled) / 1024)]
        sizes = [
            np.square(np.nan_to_num(scaled(self.vectors(few, index))[1])).mean(0)
            for index in range(len(self.layers))
        ]
        return [NORM, *sorted(np.argsort(-np.max(sizes, 0), kind="stable")[:_CHANNELS].tolist())]

    def read(self, rows: np.ndarray, layers: slice = slice(None)) -> Sample:
        values = []
        for index in range(len(self.layers))[layers]:
            norms, units = scaled(self.vectors(rows, index))
            values.append(np.column_stack([norms, units[:, self.columns[1:]]]))
        return Sample(rows, np.array(values, np.float32))

    def default_cell(self) -> tuple[int, int]:
        return self.layers[len(self.layers) // 2], NORM


class ScalarColoring(_Dense):
    """Columns are heads, directions or measures of a prediction, in their own units."""

    is_mixed = False

    def __init__(self, passages: Passages, shown: ScalarSites) -> None:
        super().__init__(passages, shown.sites)
        self.title, self.is_mixed = shown.title, shown.is_mixed
        self.scalars, self.columns = shown, list(range(shown.width))
        self.name, self.noun, self.names = shown.name, shown.noun, shown.names

    @property
    def identity(self) -> object:
        snapshot = self.passages.snapshot
        is_projected = snapshot.layout.site(self.scalars.sites[0]).is_projected
        directions = snapshot.directions if is_projected else None
        return super().identity, None if directions is None else directions.tobytes()

    def read(self, rows: np.ndarray, layers: slice = slice(None)) -> Sample:
        chosen = self.passages.snapshot.rows[list(self.scalars.sites)].isel(token=rows)
        if self._dim is None:
            return Sample(rows, self.scalars.read(chosen)[None].astype(np.float32))
        values = self.scalars.read(chosen.isel({self._dim: layers}))
        return Sample(rows, np.ascontiguousarray(values.swapaxes(0, 1), np.float32))

    def default_cell(self) -> tuple[int, int]:
        return self.layers[-1 if self.is_mixed else len(self.layers) // 2], 0


def scaled(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each vector's length, and the vector over its RMS, so that no one token drowns the rest."""
    norms = vector_lengths(vectors)
    norms = np.where(np.isfinite(norms), norms, np.nan)
    rms = np.where(norms == 0, 1, norms) / math.sqrt(vectors.shape[-1])
    return norms, vectors / rms[..., None].astype(np.float32)


class Colorings(dict[str, Coloring]):
    """A coloring for each SAE, the routing and each other site, the most informative first."""

    _alive: ClassVar[WeakValueDictionary[Snapshot, Colorings]] = WeakValueDictionary()

    def __init__(self, snapshot: Snapshot) -> None:
        self.passages, layout = Passages(snapshot), snapshot.layout
        routed = "expert_ids" in layout.sites
        colorings: list[Coloring] = [FeatureColoring(self.passages, f) for f in layout.features]
        colorings += [ExpertColoring(self.passages)] if routed else []
        for site in map(layout.site, layout.sites):
            if is_activation(site) and len(site.vector_dims) == 1:
                colorings.append(VectorColoring(self.passages, site.name))
        colorings += [ScalarColoring(self.passages, shown) for shown in scalar_sites(snapshot)]
        self.update((one.name, one) for one in sorted(colorings, key=lambda x: not x.has_layers))

    def with_first(self, coloring: Coloring) -> Colorings:
        more = copy(self)
        more.clear()
        more.update({coloring.name: coloring} | self)
        return more

    def only(self, names: Sequence[str]) -> Colorings:
        fewer = copy(self)
        fewer.clear()
        fewer.update({name: self[name] for name in names})
        return fewer

    def first(self, kind: type[Kind]) -> Kind | None:
        return next((one for one in self.values() if isinstance(one, kind)), None)

    @classmethod
    def of(cls, snapshot: Snapshot) -> Colorings:
        """Shared by a trace's views: a notebook keeps every widget alive, and so its sample."""
        colorings = cls._alive.get(snapshot)
        if colorings is None:
            colorings = cls._alive[snapshot] = cls(snapshot)
        return colorings
