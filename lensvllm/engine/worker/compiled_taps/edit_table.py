"""Interventions as data in fixed tensors, so that one captured graph can apply any of them.

Each row of a step names a *program*. For each tap, a program names one vector for each *term*:

    x = where(CLEARED, 0, x) + BEFORE
    x = x + NORMED * |x| - sum((x . d) * d for d in DIRECTIONS) + AFTER

Program 0 and vector 0 are all zeros, and change nothing. Padding has program 0.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
import torch

from lensvllm.engine.protocol import Edit
from lensvllm.plan.routing import MASKED
from lensvllm.spool.transfer import to_device

CLEARED, BEFORE, NORMED, AFTER, *DIRECTIONS = TERMS = tuple(range(8))
ROUTER_TERMS = (CLEARED, BEFORE)
"""All that a router's logits can take, which keeps its graph small."""
FORBIDDEN = 2
"""In the place of 1 in ``CLEARED``, for an expert that must not be chosen."""
VECTORS = 1024

Program = Mapping[int, Sequence[Edit]]
"""By tap, the edits of a row in their order."""


class EditTable:
    def __init__(self, widths: Sequence[int], rows: int, device: torch.device) -> None:
        """``widths`` has each tap's, and ``rows`` is the most that a step can have."""
        self._widths, self._device = widths, device
        self.vectors = torch.zeros(VECTORS, max(widths, default=0), device=device)
        self.terms = torch.zeros(len(widths), rows + 1, len(TERMS), dtype=torch.long, device=device)
        """(tap, program, term): a row of ``vectors``."""
        self.programs = torch.zeros(rows, dtype=torch.long, device=device)
        """Each row's, in the step in progress."""
        self._forget()

    def load(self, wanted: Mapping[Hashable, Program]) -> dict[Hashable, int] | None:
        """The number of each program, once all are on the device; or ``None`` if they do not fit.

        A key must stand for the same edits whenever it is given.
        """
        for _ in range(2):
            if any(key in self._too_long for key in wanted):
                return None
            if self._add({key: wanted[key] for key in wanted if key not in self._numbers}):
                return {key: self._numbers[key] for key in wanted}
        return None

    def _forget(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._rows: dict[bytes, int] = {}
        self._too_long: set[Hashable] = set()
        self.used: dict[int, dict[int, set[int]]] = {}
        """By program and tap, the terms that are not zero."""

    def _add(self, programs: Mapping[Hashable, Program]) -> bool:
        """If they do not fit, this empties the table, to make room."""
        if not programs:
            return True
        first_number, first_row = len(self._numbers) + 1, len(self._rows) + 1
        terms = np.zeros((len(self._widths), len(programs), len(TERMS)), np.int64)
        for place, (key, program) in enumerate(programs.items()):
            self._numbers[key] = number = first_number + place
            self.used[number] = {}
            for tap, edits in program.items():
                vectors = as_terms(edits, self.vectors.shape[1], self._widths[tap])
                if vectors is None or number >= self.terms.shape[1]:
                    self._forget()
                    self._too_long.update([key] * (vectors is None))
                    return False
                self.used[number][tap] = used = set(np.flatnonzero(vectors.any(1)).tolist())
                for term in used:
                    row = self._rows.setdefault(vectors[term].tobytes(), len(self._rows) + 1)
                    terms[tap, place, term] = row
            if len(self._rows) >= VECTORS:
                self._forget()
                return False
        if new := bytearray().join(list(self._rows)[first_row - 1 :]):
            values = np.frombuffer(new, np.float32).reshape(-1, self.vectors.shape[1])
            self.vectors[first_row : first_row + len(values)] = to_device(values, self._device)
        self.terms[:, first_number : first_number + len(programs)] = to_device(terms, self._device)
        return True


def as_terms(edits: Sequence[Edit], padded_width: int, width: int) -> np.ndarray | None:
    """The (term, padded width) vectors that do what the edits do in turn, if any can."""
    padded = np.zeros((len(TERMS), padded_width), np.float32)
    terms, reads_row = padded[:, :width], False
    for edit in edits:
        columns = slice(None) if edit.columns is None else edit.columns
        values = np.full((1, width), MASKED) if edit.values is None else edit.values
        if edit.kind == "add":
            terms[AFTER if reads_row else BEFORE, columns] += values[0, columns]
        elif reads_row:
            # Each term that depends on the row sees it as the first line leaves it.
            return None
        elif edit.kind in ("set", "mask") and len(values) == 1:
            mark = FORBIDDEN if edit.kind == "mask" else 1
            terms[CLEARED, columns] = np.maximum(terms[CLEARED, columns], mark)
            terms[BEFORE, columns] = values[0, columns]
        elif edit.site == "router_logits" or edit.columns is not None:
            return None
        elif edit.kind == "add_normed":
            terms[NORMED], reads_row = values[0], True
        elif edit.kind == "project_out" and len(values) <= len(DIRECTIONS):
            terms[DIRECTIONS[: len(values)]], reads_row = values, True
        else:
            return None
    return padded


def apply_terms(
    old: torch.Tensor, vectors: torch.Tensor, terms: torch.Tensor, used: Collection[int]
) -> torch.Tensor:
    """The formula above, for float32 rows and their (row, term) numbers.

    Terms that are not ``used`` must be zero in every row.
    """
    width = old.shape[1]
    term = {name: vectors[terms[:, name], :width] for name in used}
    new = torch.where(term[CLEARED] != 0, 0, old) if CLEARED in term else old
    new = start = new + term[BEFORE] if BEFORE in term else new
    if NORMED in term:
        # A length can overflow where no number does, and 0 times that would be NaN.
        length = torch.where(terms[:, NORMED, None] != 0, start.norm(dim=-1, keepdim=True), 0)
        new = new + term[NORMED] * length
    for direction in (term[name] for name in DIRECTIONS if name in term):
        new = new - (start * direction).sum(-1, keepdim=True) * direction
    return new + term[AFTER] if AFTER in term else new
