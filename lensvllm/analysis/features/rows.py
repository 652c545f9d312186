"""One SAE's features in the selected rows: what every measure of them starts from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.features.fit import Fit
from lensvllm.analysis.routing.counting import count_visits
from lensvllm.analysis.rows.blockwise import row_parts
from lensvllm.analysis.rows.groups import Groups
from lensvllm.analysis.top_k import Check
from lensvllm.errors import DamagedStoreError, UsageError, warn
from lensvllm.plan.arguments import integer, integers, numbers_below, short
from lensvllm.plan.features import FeatureSet
from lensvllm.store.snapshot import Snapshot


@dataclass(frozen=True, eq=False)
class FeatureRows:
    snapshot: Snapshot
    about: FeatureSet

    @property
    def size(self) -> int:
        return self.about.encoding.size

    @property
    def ids(self) -> xr.Variable:
        return self.snapshot.rows.variables[self.about.arrays.ids]

    @property
    def values(self) -> xr.Variable:
        return self.snapshot.rows.variables[self.about.arrays.values]

    @property
    def check(self) -> Check:
        return partial(check_feature_ids, self.size)

    @cached_property
    def fit(self) -> Fit:
        fit, rows = Fit(self.about), self.snapshot.rows.variables
        for part in row_parts(len(self.ids)):
            values = {name: rows[name][part].values for name in self.about.arrays[2:]}
            fit.add(values, rows["position"][part].values)
        return fit

    def require(self, caller: str) -> None:
        """Every measure begins here, so that none passes over a feature that was not stored."""
        arguments.require(self.snapshot, caller, self.about.arrays.ids)
        self.warn_of_overflow()

    def warn_of_overflow(self) -> None:
        if overflow := self.fit.overflow():
            warn(overflow)

    def number(self, feature: Any) -> int:
        return integer(feature, "feature", 0, self.size - 1)

    def numbers(self, features: Any) -> np.ndarray:
        """In the order given. ``None`` is all."""
        if features is None:
            return np.arange(self.size)
        asked = integers(features, "features")
        if len(set(numbers_below(asked, self.size, "features", "they are"))) < len(asked):
            raise UsageError(f"features={short(features)} names one twice. Name each once.")
        return np.array(asked)

    def visits(
        self, groups: Groups, weighted: bool = False, among: np.ndarray | None = None
    ) -> np.ndarray:
        """(group, feature): in how many rows each is active, or the sum of its values."""
        among = np.arange(self.size) if among is None else among
        work = partial(_count, self.places(among), len(among))
        return groups.sum(work, self.ids, *[self.values] * weighted)

    def places(self, among: np.ndarray) -> np.ndarray:
        """By id, and for -1: its place in ``among``, or the one after their last."""
        places = np.full(self.size + 1, len(among), np.int32)
        places[among] = np.arange(len(among))
        return places


def check_feature_ids(size: int, ids: np.ndarray) -> None:
    if ids.size and (ids.min() < -1 or ids.max() >= size):
        raise DamagedStoreError(
            f"A feature's id is {ids.min()} or {ids.max()}, and the features are 0 to {size - 1}. "
            "Run trace.verify(), or capture again."
        )


def used_slots(ids: np.ndarray) -> slice:
    """Empty slots come last, and most of a block's may be empty."""
    return slice(max(int((ids >= 0).any(0).sum()), 1))


def _count(
    places: np.ndarray, count: int, codes: np.ndarray, groups: int, *blocks: np.ndarray
) -> np.ndarray:
    ids, *weights = (block[:, None, used_slots(blocks[0])] for block in blocks)
    check_feature_ids(len(places) - 1, ids)
    return count_visits(count + 1, codes, groups, places[ids], *weights)[:, 0, :-1]
