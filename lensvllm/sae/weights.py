"""An SAE as plain tensors, with what its object knows about its place in a model."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.features import Encoding

_PIECE_VALUES = 1 << 22
_OF_THE_DECODER = ("W_dec", "b_dec", "W_skip")
_BY_FEATURE = ("W_enc", "b_enc", "gain", "threshold", "b_gate", "W_dec")


@dataclass(frozen=True, eq=False)
class Weights:
    encoding: Encoding
    tensors: dict[str, Any] = field(repr=False)
    """By the names of ``encoding.shapes``. They are the user's own, in any type, on any device."""

    @classmethod
    def of(cls, tensors: dict[str, Any], **rule: Any) -> Weights:
        """``None`` stands for a tensor that it lacks."""
        tensors = {name: one.detach() for name, one in tensors.items() if one is not None}
        optional: Any = tuple(sorted(tensors.keys() - {"W_enc", "b_enc"}))
        (size, width), (output_width,) = tensors["W_enc"].shape, tensors["b_dec"].shape
        encoding = Encoding(size, width, output_width, optional, **rule)
        for name, shape in encoding.shapes.items():
            if tuple(tensors[name].shape) != shape:
                raise UsageError(
                    f"The SAE's {name} has shape {tuple(tensors[name].shape)}, and {size:,} "
                    f"features of {width} channels need {shape}."
                )
        return cls(encoding, tensors)

    def pieces(self) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each tensor's name, and a few megabytes of its flat values with their offset."""
        for name, shape in self.encoding.shapes.items():
            width = math.prod(shape[1:])
            for start in range(0, shape[0], step := max(_PIECE_VALUES // width, 1)):
                part = self.tensors[name][start : start + step]
                values = part.float().cpu().contiguous().numpy().ravel()
                # A threshold may be infinite, to switch a feature off.
                if np.isnan(values).any() or (name != "threshold" and np.isinf(values).any()):
                    raise UsageError(f"The SAE's {name} holds NaN or an infinity. Load it again.")
                yield name, start * width, values

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for *_, values in self.pieces():
            digest.update(values.data)
        return digest.hexdigest()[:16]

    def encoder(self) -> Any:
        """An ``Encoder`` on the tensors' own device."""
        from lensvllm.sae.encoder import Encoder

        return Encoder(self.encoding, {name: one.float() for name, one in self.tensors.items()})

    def decoder_rows(self, ids: Sequence[int]) -> np.ndarray:
        return np.asarray(self.tensors["W_dec"][list(ids)].float().cpu())

    @cached_property
    def without_decoder(self) -> Weights:
        kept: Any = tuple(name for name in self.encoding.optional if name not in _OF_THE_DECODER)
        encoding = replace(self.encoding, optional=kept)
        return Weights(encoding, {name: self.tensors[name] for name in encoding.shapes})

    def only(self, ids: Sequence[int]) -> Weights:
        """Some features on their own. Their values stay the same, unless they competed for k."""
        encoding = replace(self.encoding, size=len(ids), selection="relu", k=0)
        tensors = {n: t[list(ids)] if n in _BY_FEATURE else t for n, t in self.tensors.items()}
        return Weights(encoding, tensors)


@dataclass(frozen=True)
class SAEPlace:
    """``None`` is unknown, or for the layer of a site that has no layers."""

    site: str | None = None
    layer: int | None = None
    output_site: str | None = None
    problem: str = ""
    """Why the object's own hook has no site here, if it names one that has none."""


def require_width(
    encoding: Encoding, width: int, site: str, called: str, is_output: bool = False
) -> None:
    if width != (own := encoding.output_width if is_output else encoding.width):
        raise UsageError(
            f"{called} {'writes' if is_output else 'reads'} {own} channels, and {site} has "
            f"{width}. It was trained on another model or site. Check both, and set the site with "
            "lensvllm.SAE(sae, site=...)."
        )
