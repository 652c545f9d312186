"""Reading and changing a site's whole rows, however the ranks share them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lensvllm.engine.protocol import Point


class Ranks:
    """The tensor-parallel group of this worker. Every rank must make the same calls."""

    def __init__(self) -> None:
        from vllm.distributed import get_tp_group

        self._group = get_tp_group()
        self.count: int = self._group.world_size
        self.own: int = self._group.rank_in_group

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.count == 1 else self._group.all_gather(rows.contiguous(), dim=-1)

    def add_up(self, rows: torch.Tensor) -> torch.Tensor:
        # Some back ends reduce in place.
        return rows if self.count == 1 else self._group.all_reduce(rows.clone().contiguous())

    def from_first(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.count == 1 else self._group.broadcast(rows.contiguous(), src=0)


class SiteAccess:
    def __init__(self, point: Point, ranks: Ranks, device: torch.device) -> None:
        self.point, self._ranks = point, ranks
        self._terms = [SiteAccess(term, ranks, device) for term in point.earlier]
        self._kept: dict[int, torch.Tensor] = {}
        self._earlier: torch.Tensor | None = None
        """The sum of the earlier terms, in this step."""
        self._order: torch.Tensor | None = None
        if point.parts is not None or point.interleave:
            indexes = _columns(point, ranks)
            self._order, self._own, self._places = (torch.from_numpy(i).to(device) for i in indexes)

    def keep_term(self, number: int, given: Any, rows: int) -> None:
        term = self._terms[number]
        values = term.read(term.tensors(given, rows), slice(None))
        self._kept[number] = values.to(torch.float32, copy=True)

    def tensors(self, given: Any, rows: int) -> list[torch.Tensor]:
        """The point's tensors among a module's arguments or outputs, with rows first."""
        found = []
        for item in self.point.items:
            tensor = given[item]
            # Transformers adds a batch of 1.
            tensor = tensor[0] if len(tensor) != rows and len(tensor) == 1 else tensor
            if len(tensor) != rows or tensor.numel() != rows * self.point.width:
                raise RuntimeError(
                    f"{self.point.module} gave a tensor of shape {tuple(tensor.shape)}, not "
                    f"{rows} rows of {self.point.width}"
                )
            found.append(tensor)
        if self._terms:
            if len(self._kept) < len(self._terms):
                raise RuntimeError(f"a part that adds to {self.point.module} did not run before it")
            self._earlier, self._kept = torch.stack(list(self._kept.values())).sum(0), {}
        return found

    def read(self, tensors: list[torch.Tensor], rows: torch.Tensor | slice) -> torch.Tensor:
        first, *others = (tensor[rows].reshape(-1, self.point.width) for tensor in tensors)
        values = self._ranks.add_up(first) if self.point.is_partial else first
        values = values + others[0] if others else values
        if self.point.parts is not None:
            values = self._ranks.gather(values)
        if self._order is not None:
            values = values.index_select(1, self._order)
        if self.point.scale != 1:
            values = values.float() * self.point.scale
        return values if self._earlier is None else values + self._earlier[rows]

    def holds(self, tensors: list[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
        """For each row, whether it is finite in the tensors' own type."""
        return (values / self.point.scale).to(tensors[0].dtype).isfinite().all(-1, keepdim=True)

    def write(
        self, tensors: list[torch.Tensor], rows: torch.Tensor, old: torch.Tensor, new: torch.Tensor
    ) -> None:
        """Change the tensors in place. A row that is as it was keeps its bits."""
        changed = (new != old).any(-1, keepdim=True)
        if self._earlier is not None:
            new = new - self._earlier[rows]
        if self.point.is_partial:
            # Ranks may round a sum differently, and all or none must give up their share of it.
            changed = self._ranks.from_first(changed.float()).bool()
        for number, tensor in enumerate(tensors):
            held = tensor[rows].reshape(-1, self.point.width)
            # The first tensor of the first rank takes a sum's whole value, and the others none.
            if number or (self.point.is_partial and self._ranks.own):
                own = torch.zeros_like(held)
            else:
                own = (new / self.point.scale).to(held.dtype)
                if self._order is not None:
                    own = held.index_copy(1, self._own, own.index_select(1, self._places))
            tensor[rows] = torch.where(changed, own, held).view(-1, *tensor.shape[1:])


def _columns(point: Point, ranks: Ranks) -> list[np.ndarray]:
    """Where the site's columns lie among all ranks', this rank's own, and their places in it."""
    order: list[int] = []
    own: list[int] = []
    places: list[int] = []
    for start, stop, copies in point.parts or [[0, point.width, ranks.count]]:
        first = len(order) + ranks.own // copies * (stop - start)
        own += range(start, stop)
        places += range(first, first + stop - start)
        for rank in range(0, ranks.count, copies):
            order += range(rank * point.width + start, rank * point.width + stop)
    taken = np.arange(len(order))
    if point.interleave:
        taken = taken.reshape(-1, 2, point.interleave // 2).swapaxes(1, 2).ravel()
    return [np.array(order)[taken], np.array(own), taken.argsort()[places]]
