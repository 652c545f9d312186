"""Telling one rank's partial sums from whole tensors, and adding them up, during discovery."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lensvllm.errors import UnsupportedError


def summed(tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[bool]]:
    """Each (row, width) tensor, or its sum where the ranks differ in it; and whether they do.

    Every tensor-parallel rank must make the same calls, even after a fault.
    """
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    if group.world_size == 1:
        return tensors, [False] * len(tensors)
    # Objects may differ in size from rank to rank, which would hang a collective of tensors.
    seen: list[Any] = [None] * group.world_size
    own = [tensor.shape for tensor in tensors], list(map(_fingerprint, tensors))
    torch.distributed.all_gather_object(seen, own, group.cpu_group)
    if any(shapes != own[0] for shapes, _ in seen):
        raise UnsupportedError("The ranks pass on tensors of different shapes.")
    differs = [not _agree(*each) for each in zip(*(prints for _, prints in seen), strict=True)]
    sums = list(tensors)
    for place in np.flatnonzero(differs):
        total = tensors[place].to("cpu", torch.float32, copy=True)
        torch.distributed.all_reduce(total, group=group.cpu_group)
        sums[place] = total.to(tensors[place])
    return sums, differs


def _fingerprint(tensor: torch.Tensor) -> list[float]:
    return [x for part in tensor.float().chunk(4, -1) for x in part.abs().sum(-1).tolist()]


def _agree(first: list[float], *others: list[float]) -> bool:
    # All-reduce may round differently on each rank; a partial sum differs far more.
    return all(np.allclose(first, other, rtol=1e-2, equal_nan=True) for other in others)
