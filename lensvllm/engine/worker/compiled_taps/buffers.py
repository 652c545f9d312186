"""What taps do in a step that a CUDA graph may replay: tensor operations on fixed buffers.

A replay runs no Python, and its last rows may be padding that holds anything. So nothing here
reads a value on the host, and every choice that can differ between steps is data.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lensvllm.engine.worker.compiled_taps.edit_table import (
    CLEARED,
    FORBIDDEN,
    ROUTER_TERMS,
    TERMS,
    EditTable,
    apply_terms,
)
from lensvllm.engine.worker.interventions.routing_rule import TorchRule
from lensvllm.plan.routing import MASKED


@dataclass(frozen=True)
class RowsTap:
    """Sees one tensor with a row for each token, or two whose sum is the site."""

    width: int
    dtype: torch.dtype
    scale: float = 1.0
    is_logits: bool = False


@dataclass(frozen=True)
class ChoiceTap:
    """Sees the weights and ids that a router chose."""

    width: int
    logits: int | None = None
    """The number of the tap that has seen its logits."""
    rule: TorchRule | None = None
    """For a router whose own choice may not follow changed logits."""
    scale: float = 1.0
    sees_logits: bool = True


class TapBuffers:
    def __init__(
        self,
        taps: Sequence[RowsTap | ChoiceTap],
        rows: int,
        device: torch.device,
        records: bool = True,
    ) -> None:
        """``rows`` is the most that a step can have. On the meta device this takes no memory."""
        self.taps, self.rows = taps, rows
        self.edits = EditTable([tap.width for tap in taps], rows, device)

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.values: list[list[torch.Tensor]] = []
        """By tap: its rows, unscaled; or a router's weights and ids."""
        for tap in taps:
            if isinstance(tap, ChoiceTap):
                dtypes = [torch.float32, torch.int32] * records
            else:
                dtypes = [tap.dtype] * (records or tap.is_logits)
            self.values.append([zeros(rows, tap.width, dtype=dtype) for dtype in dtypes])
        self._counts = zeros(len(taps) + rows)
        self._fired, self.failures = self._counts.split([len(taps), rows])
        """For each row, 1 + the number of a tap at which its change failed, or 0."""
        self._fired_by_tap = self._fired.unbind()
        self._codes = torch.arange(1, len(taps) + 1, dtype=torch.int32, device=device).unbind()
        self._terms = self.edits.terms.unbind()
        self._changed = zeros(len(taps), rows, 1, dtype=torch.bool).unbind()
        self._first_rows = rows, self.values
        self._fused_change: Callable[..., Any] | None = None

    @property
    def nbytes(self) -> int:
        edits, values = self.edits, (tensor for own in self.values for tensor in own)
        others = edits.vectors, edits.terms, edits.programs, self._counts, *self._changed
        return sum(tensor.nbytes for tensor in (*values, *others))

    def fuse(self) -> None:
        """Have Inductor make a change one or two kernels, since a graph runs it in every step."""
        self._fused_change = torch.compile(_change_rows, dynamic=True, fullgraph=True)

    def first_rows(self, rows: int) -> list[list[torch.Tensor]]:
        """Views of ``values``. Steps repeat their size, and a view costs as much as a copy."""
        if self._first_rows[0] != rows:
            self._first_rows = rows, [[buffer[:rows] for buffer in own] for own in self.values]
        return self._first_rows[1]

    def begin(self) -> None:
        self._counts.zero_()

    def misfired(self, rows: int) -> torch.Tensor:
        """For each tap, whether it failed to see this many rows, exactly once, since ``begin``."""
        seen = self._fired - self.rows
        return (seen < rows) | (seen > self.rows)

    def capture(self, number: int, tensors: list[torch.Tensor]) -> None:
        """All that the tap may have to do in any step, as a graph needs."""
        if (rows := tensors[0].numel() // self.taps[number].width) and rows <= self.rows:
            tap = self.taps[number]
            terms = TERMS if isinstance(tap, RowsTap) and not tap.is_logits else ROUTER_TERMS
            self.fire(number, tensors, terms, self._fused_change)

    def fire(
        self,
        number: int,
        tensors: list[torch.Tensor],
        used: Collection[int],
        change: Callable[..., Any] | None = None,
    ) -> None:
        """Change, copy and count. Terms that are not ``used`` must be zero in every row."""
        # Transformers adds a batch of 1.
        tensors = [tensor[0] if tensor.ndim == 3 else tensor for tensor in tensors]
        rows = tensors[0].shape[0]
        tap, values = self.taps[number], self.first_rows(rows)[number]
        if any(tensor.shape != (rows, tap.width) for tensor in tensors):
            raise RuntimeError(f"a tap saw {tuple(tensors[0].shape)}, not rows of {tap.width}")
        if isinstance(tap, ChoiceTap):
            # Some kernels ask for unsigned ids, for which torch has few operations.
            weights, ids = tensors
            ids = ids.view(torch.int32) if ids.dtype is torch.uint32 else ids
            if used and tap.logits is not None:
                self._follow_logits(number, tap, weights, ids)
            for buffer, tensor in zip(values, (weights, ids), strict=False):
                buffer.copy_(tensor)
        else:
            if used:
                changed = (change or _change_rows)(
                    tensors,
                    self.edits.vectors,
                    self._terms[number],
                    self.edits.programs[:rows],
                    self.failures[:rows],
                    self._codes[number],
                    tap,
                    used,
                )
                if tap.is_logits:
                    self._changed[number][:rows] = changed
            if values and len(tensors) == 2:
                torch.add(*tensors, out=values[0])
            elif values:
                values[0].copy_(tensors[0])
        # One number shows both how often the tap fired and how many rows it saw.
        self._fired_by_tap[number].add_(self.rows + rows)

    def _follow_logits(
        self, number: int, tap: ChoiceTap, weights: torch.Tensor, ids: torch.Tensor
    ) -> None:
        assert tap.logits is not None
        rows, edits = len(ids), self.edits
        if tap.rule:
            logits, changed = self.values[tap.logits][0][:rows], self._changed[tap.logits][:rows]
            tap.rule.choose_again(logits, changed, weights, ids, tap.scale, tap.sees_logits)
        cleared = self._terms[tap.logits][edits.programs[:rows], CLEARED]
        # Padding may have any id, and an index out of range would end the CUDA context.
        known = ids.long().clamp(0, self.taps[tap.logits].width - 1)
        is_forbidden = (edits.vectors[cleared[:, None], known] == FORBIDDEN).any(-1)
        _note(self.failures[:rows], is_forbidden, self._codes[number])


def _change_rows(
    tensors: list[torch.Tensor],
    vectors: torch.Tensor,
    terms: torch.Tensor,
    programs: torch.Tensor,
    failures: torch.Tensor,
    code: torch.Tensor,
    tap: RowsTap,
    used: Collection[int],
) -> torch.Tensor:
    """Change the tensors in place, and return which rows changed. The others keep their bits."""
    first, *others = tensors
    held = first + others[0] if others else first
    old, own = held.float() if tap.scale == 1 else held.float() * tap.scale, terms[programs]
    new = apply_terms(old, vectors, own, used)
    new = new.clamp(min=MASKED) if tap.is_logits else new
    unscaled = (new if tap.scale == 1 else new / tap.scale).to(first.dtype)
    is_edited = own.any(-1) & (new != old).any(-1)
    # NaN must not reach the KV cache: a block's next user would multiply it by 0.
    spoils = is_edited & held.isfinite().all(-1) & ~unscaled.isfinite().all(-1)
    _note(failures, spoils, code)
    changed = (is_edited & ~spoils)[:, None]
    first.copy_(torch.where(changed, unscaled, first))
    for other in others:
        other.masked_fill_(changed, 0)
    return changed


def _note(failures: torch.Tensor, has_failed: torch.Tensor, code: torch.Tensor) -> None:
    failures.copy_(torch.where(has_failed & (failures == 0), code, failures))
