"""Running minimum, maximum, mean and variance of channels, on the device, in constant memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

PIECE_VALUES = 1 << 23
"""How many values are reduced at once, which bounds the temporary copies."""
BYTES_PER_CHANNEL = 24


@dataclass(frozen=True)
class Moments:
    """Each is (group, channel), and ``count`` (group, 1). A group is an expert, or all rows."""

    low: torch.Tensor
    high: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor

    def add(self, rows: torch.Tensor) -> None:
        """Add rows to the only group."""
        for piece in rows.split(self._piece_rows):
            piece = piece.float()
            self.low.copy_(self.low.minimum(piece.amin(0)))
            self.high.copy_(self.high.maximum(piece.amax(0)))
            mean = piece.mean(0)
            self._merge(len(piece), mean, (piece - mean).square_().sum(0))

    def add_by_group(
        self, rows: torch.Tensor, groups: torch.Tensor, picks: torch.Tensor | None = None
    ) -> None:
        """Add each row, or each of ``rows[picks]``, to its group. Nothing waits for the device."""
        for start in range(0, len(groups), self._piece_rows):
            part = slice(start, start + self._piece_rows)
            piece, group = rows[part if picks is None else picks[part]].float(), groups[part]
            index = group[:, None].expand_as(piece)
            self.low.scatter_reduce_(0, index, piece, "amin")
            self.high.scatter_reduce_(0, index, piece, "amax")
            count = torch.zeros_like(self.count).index_add_(
                0, group, torch.ones_like(group[:, None])
            )
            mean = torch.zeros_like(self.low).index_add_(0, group, piece) / count.clamp(min=1)
            squares = (piece - mean[group]).square_()
            self._merge(count, mean, torch.zeros_like(self.low).index_add_(0, group, squares))

    @property
    def _piece_rows(self) -> int:
        return max(PIECE_VALUES // max(self.low.shape[1], 1), 1)

    def _merge(self, count: torch.Tensor | int, mean: torch.Tensor, squares: torch.Tensor) -> None:
        # Plain sums of squares would lose the variance of a channel whose mean is large.
        self.count.add_(count)
        total = self.count.clamp(min=1).double()
        share, gap = count / total, mean - self.mean
        self.mean.addcmul_(gap, share)
        self.variance.addcmul_(gap.square_(), share).mul_(1 - share).add_(squares / total)


class MomentTable:
    """Many ``Moments`` in one allocation, so that memory runs out at once or never."""

    def __init__(self, shapes: Sequence[tuple[int, int]], device: torch.device) -> None:
        sizes, groups = [g * channels for g, channels in shapes], [g for g, _ in shapes]
        self._extremes = torch.full((2, sum(sizes)), torch.inf, dtype=torch.float32, device=device)
        self._extremes[1] = -torch.inf
        self._moments = torch.zeros(2, sum(sizes), dtype=torch.float64, device=device)
        self._counts = torch.zeros(sum(groups), 1, dtype=torch.int64, device=device)
        columns = [row.split(sizes) for row in (*self._extremes, *self._moments)] if shapes else []
        counts = self._counts.split(groups) if shapes else []
        self.parts = [
            Moments(*(column[i].view(shape) for column in columns), counts[i])  # type: ignore[call-arg]
            for i, shape in enumerate(shapes)
        ]

    def counts(self) -> np.ndarray:
        """Every part's groups, one after another."""
        return self._counts[:, 0].cpu().numpy()

    def read(self, start: int, size: int) -> np.ndarray:
        """(min, max, mean, variance) of some of the parts' channels, one after another."""
        part = slice(start, start + size)
        return torch.cat([self._extremes[:, part], self._moments[:, part].float()]).cpu().numpy()
