"""Making rows smaller on their device: projecting them on directions, and adding up runs."""

from __future__ import annotations

import numpy as np
import torch

from lensvllm.spool.transfer import to_device


class Reduction:
    def __init__(self, directions: dict[str, np.ndarray], device: torch.device) -> None:
        """``directions`` has (slot, direction, width) for each field that is projected.

        One more channel is a bias.
        """
        self._device = device
        self._directions = {n: torch.from_numpy(d).to(device).mT for n, d in directions.items()}

    def begin(self, keep: np.ndarray | None, lengths: np.ndarray | None) -> None:
        """``keep`` lists the wanted rows unless all are; ``lengths`` cuts those into runs."""
        self._keep = None if keep is None else to_device(keep, self._device)
        self._run_of_row = None
        if lengths is not None:
            self.lengths = to_device(lengths, self._device)
            self._run_of_row = to_device(np.repeat(np.arange(len(lengths)), lengths), self._device)

    def reduce(self, name: str, slot: int, rows: torch.Tensor) -> torch.Tensor:
        rows = (rows if self._keep is None else rows.index_select(0, self._keep)).float()
        if name in self._directions:
            weights, width = self._directions[name][slot], rows.shape[1]
            rows = rows @ weights[:width]
            if len(weights) > width:
                rows += weights[width]
        if self._run_of_row is None:
            return rows
        sums = rows.new_zeros(len(self.lengths), rows.shape[1])
        return sums.index_add_(0, self._run_of_row, rows)
