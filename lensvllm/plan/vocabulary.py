"""Token ids as bytes and text, with no tokenizer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lensvllm.plan.arguments import integers, most_for


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Token ``i`` is the UTF-8 bytes ``data[ends[i - 1]:ends[i]]``, maybe part of a character.

    >>> vocabulary = Vocabulary.from_pieces([b"<s>", b"caf\\xc3", b"\\xa9"], special=[0])
    >>> vocabulary.decode([1, 2])
    'café'
    """

    data: np.ndarray
    ends: np.ndarray
    special: np.ndarray

    @classmethod
    def from_pieces(cls, pieces: list[bytes], special: Iterable[int] = ()) -> Vocabulary:
        return cls(
            np.frombuffer(b"".join(pieces), np.uint8),
            np.cumsum([len(piece) for piece in pieces], dtype=np.int64),
            np.isin(np.arange(len(pieces)), list(special)),
        )

    def __len__(self) -> int:
        return len(self.ends)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens, {self.special.sum():,} of them special>"

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        """Each token's bytes. An id outside the vocabulary has none."""
        known = self._pieces
        return [known[i] if 0 <= i < len(known) else b"" for i in _ids(ids)]

    def texts(self, ids: Iterable[int]) -> list[str]:
        """Each token's own text, in which part of a character shows as a ``\\x`` escape.

        >>> trace.vocabulary.texts(trace.token_ids(0))
        """
        return [piece.decode(errors="backslashreplace") for piece in self.pieces(ids)]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of a run of tokens."""
        return b"".join(self.pieces(ids)).decode(errors="replace")

    def is_special(self, ids: np.ndarray) -> np.ndarray:
        if getattr(getattr(ids, "dtype", None), "kind", "") not in ("i", "u"):
            ids = np.array(_ids(ids), object).clip(-1, len(self)).astype(np.int64)
        known = (ids >= 0) & (ids < len(self))
        return known & self.special[np.where(known, ids, 0)]

    @cached_property
    def _pieces(self) -> list[bytes]:
        data, ends = self.data.tobytes(), self.ends.tolist()
        return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    @cached_property
    def _ids_by_piece(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        for i, piece in enumerate(self._pieces):
            ids.setdefault(piece, []).append(i)
        return ids


def ids_with_text(vocabulary: Vocabulary, text: str) -> list[int]:
    """The tokens with exactly this text, ascending. A fallback byte precedes the usual token."""
    return vocabulary._ids_by_piece.get(text.encode(), []) if text else []


def _ids(given: Iterable[int]) -> list[int]:
    if type(given) is np.ndarray and given.ndim == 1 and given.dtype.kind in "iu":
        return list(given.tolist())
    return integers(given, "ids", empty=True, most=most_for(given), ordered=True)
