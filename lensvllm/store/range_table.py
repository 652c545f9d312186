"""Activation ranges as plain data. Workers import this, so it stays light."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

STATISTICS = ("min", "max", "mean", "variance")
EXPERT = "{expert}"
"""Where an expert's number goes in the name of one expert's projection."""


@dataclass(frozen=True, eq=False)
class InputRange:
    values: np.ndarray
    """(statistic, channel) or (statistic, expert, channel). NaN where no row was counted."""
    count: np.ndarray
    """One number, or one for each expert."""
    layer: int | None
    expert_name: str | None = None
    """The name of one expert's projection, with ``EXPERT`` in it."""


@dataclass(frozen=True, eq=False)
class RangeTable:
    inputs: dict[str, InputRange]
    attributes: dict[str, Any]
    """Provenance, and ``tokens``, ``rows``, ``aborted_rows`` and ``missing``."""
