"""Trying many sums of a few (token, width) tensors, through their inner products for each token."""

from __future__ import annotations

import numpy as np
import torch

_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}

Sum = list[tuple[list[int], float]]
"""Its terms: tensors, by their place in a list, and what their sum is multiplied by."""


class SumFit:
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        # A buffer that a call is to fill can hold anything before.
        stacked = torch.stack([tensor.double().nan_to_num(0, 0, 0) for tensor in tensors], 1)
        self._products = (stacked @ stacked.mT).numpy()
        self._tolerance = max(_TOLERANCE.get(tensor.dtype, 0) for tensor in tensors)

    def completed(
        self, sums: list[Sum], more: list[list[int]], targets: list[list[int]], scales: list[float]
    ) -> list[Sum]:
        """Each sum with ``more`` terms, times those of ``scales`` nearest to least squares."""
        gaps = self._weights([[*s, (t, -1.0)] for s, t in zip(sums, targets, strict=True)])
        is_used = self._weights([[(places, 1.0)] for places in more])
        # Each token counts alike, though a first token's stream can be far longer.
        lengths = self._lengths([[(target, 1.0)] for target in targets])
        products = np.einsum("ts,tij->sij", 1 / np.maximum(lengths, 1e-30) ** 2, self._products)
        among = products * is_used[:, :, None] * is_used[:, None, :]
        fitted = np.linalg.pinv(among, hermitian=True) @ (products @ -gaps[..., None])
        nearest = np.array(scales)[np.abs(fitted - scales).argmin(-1)]
        return [
            [*start, *(([place], float(own[place])) for place in places)]
            for start, places, own in zip(sums, more, nearest, strict=True)
        ]

    def best(self, sums: list[Sum], targets: list[list[int]]) -> int | None:
        """Which sum equals its target, more closely than its smallest term could explain."""
        if not sums:
            return None
        wholes = [[(target, 1.0)] for target in targets]
        gaps = [[*terms, (target, -1.0)] for terms, target in zip(sums, targets, strict=True)]
        with np.errstate(all="ignore"):
            lengths, gap_lengths = self._lengths(wholes), self._lengths(gaps)
            errors = np.nan_to_num(np.median(gap_lengths / lengths, 0), nan=np.inf)
            best = int(errors.argmin())
            terms = self._lengths([[term] for term in sums[best]])
            shares = np.median(gap_lengths[:, best, None] / terms, 0)
        return best if errors[best] < self._tolerance and shares.max() < 0.5 else None

    def _weights(self, sums: list[Sum]) -> np.ndarray:
        weights = np.zeros((len(sums), self._products.shape[-1]))
        for row, terms in zip(weights, sums, strict=True):
            for places, scale in terms:
                row[places] += scale
        return weights

    def _lengths(self, sums: list[Sum]) -> np.ndarray:
        """(token, sum)."""
        weights = self._weights(sums)
        return np.sqrt(np.abs((weights @ self._products * weights).sum(-1)))
