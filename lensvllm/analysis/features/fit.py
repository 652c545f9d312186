"""What the counts and errors of an SAE say about whether it reads the right place."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lensvllm.plan.features import FeatureSet

SAMPLE = 2048
"""How many rows decide."""
_STREAM = ("embed", "resid_mid", "resid_post")
_MOST_ERROR_OF_THE_STREAM, _MOST_ERROR = 0.5, 0.8
"""SAEs of what a layer adds, and transcoders, explain less than those of the stream."""


class Fit:
    """Gathers one set's counts and errors as its rows go by."""

    def __init__(self, features: FeatureSet) -> None:
        self.features = features
        self.rows = self._overfull = self._overfull_first = self._most = 0
        self._sample = np.empty((0, 2), np.float32)

    def add(self, values: Mapping[str, np.ndarray], positions: np.ndarray) -> None:
        counts, errors = (np.ravel(values[name]) for name in self.features.arrays[2:])
        is_overfull, is_first = counts > self.features.slots, positions == 0
        self.rows, self._most = self.rows + len(counts), max(self._most, counts.max(initial=0))
        self._overfull += int(is_overfull.sum())
        self._overfull_first += int((is_overfull & is_first).sum())
        # SAEs are seldom trained on first tokens, and do badly on them.
        if room := SAMPLE - len(self._sample):
            new = np.stack([counts[~is_first][:room], errors[~is_first][:room]], 1)
            self._sample = np.concatenate([self._sample, new])

    @property
    def is_decided(self) -> bool:
        return len(self._sample) == SAMPLE

    @property
    def medians(self) -> tuple[float, float] | None:
        """Of the count and the error, without first tokens."""
        if not len(self._sample):
            return None
        count, error = np.median(np.nan_to_num(self._sample, nan=np.inf, posinf=np.inf), 0)
        return float(count), float(error)

    def misfit(self) -> str | None:
        if (medians := self.medians) is None:
            return None
        (count, error), one = medians, self.features
        is_of_stream = one.site in _STREAM and not one.output_site
        if not error <= (_MOST_ERROR_OF_THE_STREAM if is_of_stream else _MOST_ERROR):
            sign = f"its reconstruction error is {error:.0%}"
        elif count > one.encoding.width:
            sign = f"{count:,.0f} features are active, more than the site has channels"
        else:
            return None
        return (
            f"The SAE {one.name!r} does not fit {one.place}: in the median row, {sign}. Check the "
            "model, the site, the layer (resid_pre of a layer is resid_post of the one before) and "
            f"the centring (center={one.encoding.center_target}). lensvllm.SAE sets them. "
            "Unusual text or a strong intervention can also be the cause."
        )

    def overflow(self) -> str | None:
        if not self._overfull:
            return None
        one, fix = self.features, f"Record again with lensvllm.SAE(sae, max_active={self._most})."
        if self._overfull == self._overfull_first:
            fix = "All are first tokens. Leave them out with select(position=slice(1, None))."
        return (
            f"Features of {one.name!r} are missing: {self._overfull:,} of {self.rows:,} rows have "
            f"up to {self._most:,} active, and only the {one.slots:,} strongest are stored. {fix}"
        )
