"""The direction of the stream whose length is a logit difference, and its way back through norms.

A norm divides by its input's length. With that length held at its real value, the norm is linear.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lensvllm.engine.client.linear_maps import LinearMaps
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UnsupportedError

_TOLERANCES = {"float32": 5e-3, "float16": 2e-2, "bfloat16": 8e-2}
_QUANTIZED = 0.15
_ROUNDING = {"float32": 2.0**-20, "float16": 2.0**-9, "bfloat16": 2.0**-6}


class CannotAttributeError(UnsupportedError):
    """Its message reads after a colon."""


@dataclass(frozen=True)
class Readout:
    """For each prompt: a vector's part of the logit difference is its product with ``along``."""

    along: np.ndarray
    bias: np.ndarray
    """What the norms and the head add on the way."""

    def of(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(np.einsum("ph,ph->p", vectors, self.along, dtype=np.float64))

    def usual(self, vectors: np.ndarray) -> np.ndarray:
        """The part of a random vector that is as long."""
        lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(self.along, axis=1)
        return np.asarray(lengths / np.sqrt(vectors.shape[1]))

    def scaled(self, factor: float) -> Readout:
        return Readout(self.along * factor, self.bias * factor)


def tolerance(facts: ModelFacts) -> float:
    """How far parts may be from their whole, as a share of their usual size."""
    model = facts.settings.model
    return _QUANTIZED if model["quantization"] else _TOLERANCES[model["dtype"]]


def logit_readout(
    maps: LinearMaps, facts: ModelFacts, streams: np.ndarray, pairs: np.ndarray, uncapped: bool
) -> tuple[Readout, np.ndarray]:
    """The readout of each prompt's last stream, and its real logit difference."""
    given = streams / np.float32(facts.stream_scale)
    head = maps.head(given, pairs)
    if (cap := head["soft_cap"].max()) and not uncapped:
        raise CannotAttributeError(
            f"its logits pass through a soft cap of {cap:g}, which is not linear. Pass "
            "uncapped=True to attribute the logits before it"
        )
    weights, bias, total = (
        -np.diff(head[n].astype(float), axis=1)[:, 0] for n in ("weights", "bias", "logits")
    )
    readout = through_norm(maps, facts, str(facts.final_norm), given, Readout(weights, bias))
    readout = Readout(readout.along / facts.stream_scale, readout.bias)
    rounding = np.abs(head["logits"]).max(1) * _ROUNDING[facts.settings.model["dtype"]]
    allowed = tolerance(facts) * (readout.usual(streams) + abs(total)) + rounding
    if not (abs(readout.of(streams) + readout.bias - total) <= allowed).all():
        raise CannotAttributeError("its head is not linear in the output of its final norm")
    return readout, total


def through_norm(
    maps: LinearMaps, facts: ModelFacts, name: str, inputs: np.ndarray, after: Readout
) -> Readout:
    """The readout of a norm's input, from that of its output."""
    if (norm := maps.norm(name, inputs)) is None:
        raise CannotAttributeError(f"{name} lies on the way to the stream, and is no norm")
    gain = norm["gain"].astype(float)
    centres = np.linalg.norm(norm["ones"]) < 0.5 * np.linalg.norm(gain)

    def centred(rows: np.ndarray) -> np.ndarray:
        return np.asarray(rows - centres * rows.mean(1, keepdims=True))

    unscaled, made = gain * centred(inputs), norm["outputs"] - norm["bias"]
    squares = (unscaled * unscaled).sum(1, keepdims=True)
    scale = (made * unscaled).sum(1, keepdims=True) / np.where(squares == 0, 1, squares)
    errors = np.linalg.norm(scale * unscaled - made, axis=1)
    if not (errors <= tolerance(facts) * np.linalg.norm(made, axis=1)).all():
        raise CannotAttributeError(
            f"{name} is neither an RMS norm nor a layer norm, or has overflowed"
        )
    return Readout(centred(gain * after.along) * scale, after.bias + after.along @ norm["bias"])
