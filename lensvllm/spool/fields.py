"""How one step's rows lie in the spool: field by field, then slot by slot, then row by row."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lensvllm.plan.half_floats import BFLOAT16

_ALIGNMENT = 16


@dataclass(frozen=True)
class Field:
    name: str
    slots: int
    """How many tensors fill it in a step: one a layer."""
    width: int
    dtype: str

    @property
    def carrier(self) -> np.dtype:
        return BFLOAT16 if self.dtype == "bfloat16" else np.dtype(self.dtype)

    @property
    def row_bytes(self) -> int:
        """The size of one row of one slot."""
        return self.width * self.carrier.itemsize


INDEX = Field("index", 1, 3, "int32")
"""For each row: its request's place in the step's list of requests, its position, its token."""

SPAN = Field("span", 1, 1, "int32")
"""Where rows are added up: how many positions, ending at its own, each one is the sum of."""


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def step_layout(fields: tuple[Field, ...], rows: int) -> tuple[dict[str, int], int]:
    """Each field's offset in a step of so many rows, and the step's size."""
    offsets, size = {}, 0
    for field in fields:
        offsets[field.name] = size
        size += aligned(field.slots * rows * field.row_bytes)
    return offsets, size
