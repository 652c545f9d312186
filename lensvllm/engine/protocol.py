"""What passes from a client to its workers, as plain data: plans, and the marks on requests."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lensvllm.plan.features import Encoding, FeatureSet, encoding_from
from lensvllm.plan.sites import site_place
from lensvllm.spool.fields import Field

_KEY, _TARGETS = "lensvllm", "lensvllm_targets"

PIECE_BYTES = 16 << 20
"""The most that one reply of a worker or a server holds."""
SERVED = "served-"
"""How the mark of a server's block begins."""
MOST_LABELS = 32
"""Of the names under which a server's clients label one block's requests."""
ADDED = ("add", "add_normed")
"""The kinds of edit whose values a request can multiply."""
EditRun = list[int]
"""Rows to change: [intervention, first position, stop, step, first row of values, row step]."""


@dataclass(frozen=True)
class FeatureRead:
    """The features whose values an ``encode`` edit keeps for its ``decode`` edit."""

    sae: str
    """The key under which the encoder's weights are sent."""
    encoding: Encoding
    ids: list[int]


@dataclass(frozen=True)
class Edit:
    intervention: int
    """Its place in the list that the user gave."""
    kind: str
    """add, add_normed, set, project_out, clamp, encode, decode, hook, mask, scale or force."""
    site: str
    layer: int | None
    values: np.ndarray | None = None
    """(row, width)."""
    columns: list[int] | None = None
    """The columns to change, unless all are."""
    bounds: list[float | None] | None = None
    """For clamp: the least and the most length along its one unit vector."""
    features: FeatureRead | None = None
    """For encode. Its decode edit adds each one's value times a row, and then the last row."""

    @property
    def place(self) -> str:
        return site_place(self.site, self.layer)

    def to_dict(self) -> dict[str, Any]:
        values = None if self.values is None else pack(self.values)
        return {**vars(self), "values": values, "features": self.features and asdict(self.features)}

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Edit:
        if read := plain["features"]:
            read = FeatureRead(**{**read, "encoding": encoding_from(read["encoding"])})
        values = plain["values"] and unpack(plain["values"])
        return cls(**{**plain, "values": values, "features": read})


@dataclass(frozen=True)
class Point:
    """Where in a model a site can be seen."""

    module: str
    items: list[int | str]
    """The arguments or outputs of the module whose sum is the site."""
    width: int
    """The width of one rank's rows."""
    is_input: bool = False
    scale: float = 1.0
    """What the tensors must be multiplied by."""
    parts: list[list[int]] | None = None
    """Where ranks hold columns, or the site is a part: [start, stop, ranks that hold the same]."""
    is_partial: bool = False
    """The first of ``items`` is one rank's part of a sum over the ranks."""
    method: str = ""
    """The module's method that the model calls, if it does not call the module."""
    fills_arguments: bool = False
    """``items`` are arguments, as the call leaves them."""
    interleave: int = 0
    """The size of the heads whose two halves are to be interleaved, as in Transformers."""
    earlier: list[Point] = field(default_factory=list)
    """Other terms of the site, from modules that run before this one."""

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Point:
        return cls(**{**plain, "earlier": list(map(cls.from_dict, plain["earlier"]))})

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and not (self.is_shared or self.interleave or self.earlier)

    @property
    def is_shared(self) -> bool:
        """Whether reading it takes every rank."""
        return self.parts is not None or any(one.is_partial for one in (self, *self.earlier))

    def whole_width(self, ranks: int) -> int:
        if self.parts is None:
            return self.width
        return sum((stop - start) * ranks // copies for start, stop, copies in self.parts)


@dataclass(frozen=True)
class TappedSite:
    """One site of one layer. It must fire once in every watched step."""

    site: str
    layer: int | None
    point: Point | None
    """``None`` for what is seen at the router."""
    slots: list[tuple[str, int]] = field(default_factory=list)
    """The fields that it fills, and where."""

    def __str__(self) -> str:
        return site_place(self.site, self.layer)


@dataclass(frozen=True)
class StagePlan:
    """What the workers of one pipeline stage record and change."""

    ranks: list[int]
    """The first one records for the stage, if there are fields."""
    taps: list[TappedSite] = field(default_factory=list)
    fields: tuple[Field, ...] = ()
    edits: list[Edit] = field(default_factory=list)
    directions: dict[str, np.ndarray] = field(default_factory=dict)
    """For each field of projections: (slot, direction, width)."""
    pooled: bool = False
    features: list[FeatureSet] = field(default_factory=list)
    """An SAE's input is tapped for the field of its values, and a transcoder's target for that of
    its error."""

    def encodings(self, rank: int) -> dict[str, Encoding]:
        """The SAEs that a rank holds, by the keys under which their weights are sent."""
        recorded = {one.name: one.encoding for one in self.features if rank == self.ranks[0]}
        return recorded | {e.features.sae: e.features.encoding for e in self.edits if e.features}

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "taps": list(map(asdict, self.taps)),
            "fields": list(map(asdict, self.fields)),
            "edits": [edit.to_dict() for edit in self.edits],
            "directions": {name: pack(values) for name, values in self.directions.items()},
            "features": list(map(asdict, self.features)),
        }

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> StagePlan:
        taps = [{**t, "point": t["point"] and Point.from_dict(t["point"])} for t in plain["taps"]]
        return cls(
            plain["ranks"],
            [TappedSite(**tap) for tap in taps],
            tuple(Field(**one) for one in plain["fields"]),
            [Edit.from_dict(edit) for edit in plain["edits"]],
            {name: unpack(values) for name, values in plain["directions"].items()},
            plain["pooled"],
            list(map(FeatureSet.from_dict, plain["features"])),
        )


def pack(values: np.ndarray) -> dict[str, Any]:
    """vLLM's RPC would lose an array's data on the way, and keeps bytes."""
    return {"dtype": values.dtype.name, "shape": list(values.shape), "data": values.tobytes()}


def unpack(plain: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(plain["data"], plain["dtype"]).reshape(plain["shape"]).copy()


class RequestPlan(NamedTuple):
    """What the workers must know of one request."""

    number: int = -1
    runs: Sequence[EditRun] = ()
    factors: Sequence[tuple[int, float]] = ()
    """The interventions whose added values it multiplies, and by what."""
    wants_scores: bool = False
    """Its projections are kept for its reply."""


def mark_request(
    request: Any, mark: str, targets: RequestPlan | None = None, salt: str | None = None
) -> None:
    """Mark an ``EngineCoreRequest``. It shares the prefix cache only with those of its ``salt``."""
    # The parameters may be the user's own object, or shared with other samples.
    params = copy.copy(request.params)
    extras = _extras_name(params)
    marks = {_KEY: mark, _TARGETS: tuple(targets or ())}
    setattr(params, extras, {**(getattr(params, extras) or {}), **marks})
    # A cache hit would skip rows, and what was changed or computed eagerly must serve no other.
    if salt is None:
        params.skip_reading_prefix_cache = True
    request.cache_salt = salt or secrets.token_hex(16)
    if request.sampling_params is not None:
        request.sampling_params = params
    else:
        request.pooling_params = params


def mark_of(params: Any) -> Any:
    return (getattr(params, _extras_name(params), None) or {}).get(_KEY)


def request_plan_of(params: Any) -> RequestPlan:
    return RequestPlan(*getattr(params, _extras_name(params))[_TARGETS])


def _extras_name(params: Any) -> str:
    return "extra_args" if hasattr(params, "extra_args") else "extra_kwargs"
