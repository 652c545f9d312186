"""Sparse features as plain data: how rows are encoded, and what a trace stores of the result."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import short
from lensvllm.plan.sites import Origin, Site, TopK, site_place

MOST_FEATURES, MOST_SLOTS, MOST_SETS = 1 << 24, 1 << 16, 256
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")

Selection = Literal["relu", "topk", "abstopk", "groupmax"]
Normalization = Literal["none", "constant_norm_rescale", "layer_norm", "rms"]
OptionalWeight = Literal["b_in", "gain", "threshold", "b_gate", "W_dec", "b_dec", "W_skip"]


@dataclass(frozen=True)
class Encoding:
    """An SAE or transcoder without its weights. ``sae/encoder.py`` has the arithmetic."""

    size: int
    """How many features it has."""
    width: int
    output_width: int
    optional: tuple[OptionalWeight, ...]
    """The weights that it has besides ``W_enc`` and ``b_enc``."""
    selection: Selection = "relu"
    k: int = 0
    center: bool = False
    """Whether its input is centred."""
    center_target: bool = False
    """Whether what it predicts is. A transcoder may read a norm's output, which is not."""
    normalization: Normalization = "none"
    is_transcoder: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.size <= MOST_FEATURES:
            raise UsageError(f"An SAE has 1 to {MOST_FEATURES:,} features, not {self.size:,}.")
        if not (0 < self.k <= self.size if self.selection != "relu" else self.k == 0):
            raise UsageError(f"k={self.k} must be from 1 to the SAE's {self.size:,} features.")
        if self.selection == "groupmax" and self.size % self.k:
            raise UsageError(f"{self.size:,} features do not make k={self.k} equal groups.")
        is_square = self.is_transcoder or self.width == self.output_width
        if min(self.width, self.output_width) < 1 or not is_square:
            raise UsageError(
                f"This SAE reads {self.width} channels and writes {self.output_width}. If it is a "
                "transcoder, give lensvllm.SAE its output_site=."
            )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        every = {
            **dict.fromkeys(("b_enc", "gain", "threshold", "b_gate"), (self.size,)),
            "W_enc": (self.size, self.width),
            "b_in": (self.width,),
            "W_dec": (self.size, self.output_width),
            "b_dec": (self.output_width,),
            "W_skip": (self.output_width, self.width),
        }
        return {name: every[name] for name in ("W_enc", "b_enc", *self.optional)}

    @property
    def nbytes(self) -> int:
        """Of its weights, in float32."""
        return 4 * sum(map(math.prod, self.shapes.values()))

    def __str__(self) -> str:
        kind = {"topk": "TopK", "abstopk": "AbsTopK", "groupmax": "GroupMax"}.get(self.selection)
        kind = kind or ("JumpReLU" if "threshold" in self.optional else None)
        kind = kind or ("gated" if "b_gate" in self.optional else "ReLU")
        what = "transcoder" if self.is_transcoder else "SAE"
        return f"{kind} {what} of {self.size:,} features" + f", k={self.k}" * bool(self.k)


class FeatureArrays(NamedTuple):
    """The names of a set's variables."""

    ids: str
    values: str
    count_: str
    error: str


@dataclass(frozen=True)
class FeatureSet:
    """The features of one SAE, under the name that ``features=`` gave it."""

    name: str
    encoding: Encoding
    site: str
    layer: int | None
    output_site: str | None
    """What a transcoder predicts, in the same layer."""
    slots: int
    """How many active features a row has room for."""
    digest: str
    """Of the weights."""

    def __post_init__(self) -> None:
        check_name(self.name)
        if not 0 < self.slots <= min(self.encoding.size, MOST_SLOTS):
            raise UsageError(
                f"A row has room for at most {MOST_SLOTS:,} active features, not {self.slots:,}. "
                "Give lensvllm.SAE a smaller max_active=."
            )
        has_decoder = {"W_dec", "b_dec"} <= set(self.encoding.optional)
        if not has_decoder or self.encoding.is_transcoder != (self.output_site is not None):
            raise UsageError("Features need a decoder, and those of a transcoder an output site.")

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> FeatureSet:
        return cls(**{**plain, "encoding": encoding_from(plain["encoding"])})

    @property
    def arrays(self) -> FeatureArrays:
        parts = ("ids", "values", "count", "error")
        return FeatureArrays(*(f"{self.name}_feature_{part}" for part in parts))

    @property
    def slot_dim(self) -> str:
        return f"{self.name}_slot"

    @property
    def place(self) -> str:
        return site_place(self.site, self.layer)

    @property
    def sites(self) -> tuple[Site, ...]:
        ids, values, count, error = self.arrays
        about: dict[str, Any] = {"origin": Origin.FEATURES, "source": self.site}
        slots, pair = (self.slot_dim,), TopK(ids, values)
        return (
            Site(ids, slots, "Active features, strongest first", "int32", top_k=pair, **about),
            Site(values, slots, "Their activations", top_k=pair, **about),
            Site(count, (), "How many features are active", "int32", **about),
            Site(error, (), "Their relative squared reconstruction error", **about),
        )


def encoding_from(plain: dict[str, Any]) -> Encoding:
    return Encoding(**{**plain, "optional": tuple(plain["optional"])})


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise (UsageError if isinstance(name, str) else WrongTypeError)(
            f"features= has the name {short(name)}. It becomes part of a file's name, so use 1 to "
            "100 ASCII letters, digits, '_', '.' or '-', and begin with a letter or digit."
        )
