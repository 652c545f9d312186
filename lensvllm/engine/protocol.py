"""What the workers of one pipeline stage record and change, as plain data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from lensvllm.engine.point import Point
from lensvllm.plan.edits import Edit, pack, unpack
from lensvllm.spool.fields import Field


@dataclass(frozen=True)
class Tap:
    """One site of one layer. It must fire once in every watched step."""

    site: str
    layer: int | None
    point: Point | None
    """``None`` for what is seen at the router."""
    slots: list[tuple[str, int]] = field(default_factory=list)
    """The fields that it fills, and where."""

    def __str__(self) -> str:
        return self.site if self.layer is None else f"{self.site} of layer {self.layer}"


@dataclass(frozen=True)
class StagePlan:
    ranks: list[int]
    """The first one records for the stage, if there are fields."""
    taps: list[Tap] = field(default_factory=list)
    fields: tuple[Field, ...] = ()
    edits: list[Edit] = field(default_factory=list)
    directions: dict[str, np.ndarray] = field(default_factory=dict)
    """For each field of projections: (slot, direction, width)."""
    pooled: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "taps": [{**vars(tap), "point": tap.point and vars(tap.point)} for tap in self.taps],
            "fields": list(map(asdict, self.fields)),
            "edits": [edit.to_dict() for edit in self.edits],
            "directions": {name: pack(values) for name, values in self.directions.items()},
        }

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> StagePlan:
        taps = [{**tap, "point": tap["point"] and Point(**tap["point"])} for tap in plain["taps"]]
        return cls(
            plain["ranks"],
            [Tap(**tap) for tap in taps],
            tuple(Field(**one) for one in plain["fields"]),
            [Edit.from_dict(edit) for edit in plain["edits"]],
            {name: unpack(values) for name, values in plain["directions"].items()},
            plain["pooled"],
        )
