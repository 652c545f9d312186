"""An intervention as workers carry it out: one change to one site of one layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

EditRun = list[int]
"""Rows to change: [intervention, first position, stop, step, first row of values, row step]."""


@dataclass(frozen=True)
class Edit:
    intervention: int
    """Its place in the list that the user gave."""
    kind: str
    """One of add, add_normed, set, project_out, hook, mask, scale and force."""
    site: str
    layer: int | None
    values: np.ndarray | None = None
    """(row, width)."""
    columns: list[int] | None = None
    """The columns to change, unless all are."""

    @property
    def place(self) -> str:
        return self.site if self.layer is None else f"{self.site} of layer {self.layer}"

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "values": None if self.values is None else pack(self.values)}

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Edit:
        return cls(**{**plain, "values": plain["values"] and unpack(plain["values"])})


def pack(values: np.ndarray) -> dict[str, Any]:
    """vLLM's RPC would lose an array's data on the way, and keeps bytes."""
    return {"dtype": values.dtype.name, "shape": list(values.shape), "data": values.tobytes()}


def unpack(plain: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(plain["data"], plain["dtype"]).reshape(plain["shape"]).copy()
