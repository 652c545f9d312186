"""Fitted linear models in ``project=``, whose own scores are stored."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import short, valid_text
from lensvllm.plan.vectors import MOST_DIRECTIONS, as_array

_ROWS_AT_ONCE = 1024
_STEP = 64.0


@dataclass(frozen=True)
class LinearScores:
    names: list[Any]
    values: np.ndarray
    """(layer, score, width + 1), with the bias last. One layer stands for all."""
    layers: list[int] | None = None
    site: str | None = None
    """Like ``layers``: what it was fitted on, if that is known."""

    def in_layers(self, layers: Sequence[int | None], width: int, site: str) -> np.ndarray:
        if self.site not in (None, site) or self.values.shape[-1] != width + 1:
            raise UsageError(
                f"project= reads {self.values.shape[-1] - 1} channels of {self.site or 'a site'}, "
                f"and this capture has {width} of {site}. Capture the site that it was fitted on."
            )
        if self.layers is None:
            if len(self.values) not in (1, len(layers)):
                raise UsageError("project= must have one set of weights, or one for each layer.")
            return np.broadcast_to(self.values, (len(layers), *self.values.shape[1:]))
        if missing := [layer for layer in layers if layer not in self.layers]:
            raise UsageError(
                f"project= has no probe for layer {missing[0]}. Choose layers= from "
                f"{short(self.layers)}, or leave it out."
            )
        return self.values[[self.layers.index(layer or 0) for layer in layers]]


class HasLinearScores:
    def _linear_scores(self) -> LinearScores:
        raise NotImplementedError


def linear_scores(given: Any) -> LinearScores | None:
    """From a model or a dict of them; ``None`` if ``project=`` holds directions instead."""
    if not isinstance(given, Mapping):
        return _of_model(given)
    found = {
        valid_text(str(name), "A name in project"): _of_model(one) for name, one in given.items()
    }
    if not (models := {name: one for name, one in found.items() if one}):
        return None
    kinds = {(one.values.shape[-1], one.site, *(one.layers or ())) for one in models.values()}
    if len(models) < len(given) or len(kinds) > 1:
        raise UsageError(
            "A dict in project= holds directions, or models that have their own names and were "
            "fitted on the same site and layers. Capture each kind on its own."
        )
    names = [
        f"{name}: {own}" if len(one.names) > 1 else name
        for name, one in models.items()
        for own in one.names
    ]
    first, values = next(iter(models.values())), [one.values for one in models.values()]
    return LinearScores(names, np.concatenate(values, 1), first.layers, first.site)


def _of_model(given: Any) -> LinearScores | None:
    if isinstance(given, LinearScores):
        return given
    if isinstance(given, HasLinearScores):
        return given._linear_scores()
    if type(given).__name__ == "Linear" and hasattr(given, "in_features"):
        weights = as_array(given.weight, "project", np.float64)
        bias = np.zeros(len(weights)) if given.bias is None else as_array(given.bias, "project")
        return LinearScores(list(range(len(weights))), np.column_stack([weights, bias])[None])
    if not hasattr(given, "fit") or hasattr(given, "shape"):
        return None
    name, classes = type(given).__name__, getattr(given, "classes_", None)
    function = getattr(given, "predict" if classes is None else "decision_function", None)
    if function is None or not hasattr(given, "n_features_in_"):
        raise UsageError(
            f"project= takes a linear model that has been fitted, and this {name} has no "
            "n_features_in_ or no scores. Fit one such as LogisticRegression or Ridge."
        )
    values = _read_off(function, given.n_features_in_, name)
    labels = [] if classes is None else [str(one) for one in classes[len(classes) == 2 :]]
    is_by_class = (
        len(labels) == len(values) and getattr(given, "decision_function_shape", "") != "ovo"
    )
    return LinearScores(labels if is_by_class else list(range(len(values))), values[None])


def _read_off(function: Callable[[np.ndarray], Any], width: int, name: str) -> np.ndarray:
    """From the model's own outputs, so that a pipeline's scaling is folded in."""

    def scores(rows: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            return np.asarray(function(rows), float).reshape(len(rows), -1)

    bias = scores(np.zeros((1, width)))
    if bias.size > MOST_DIRECTIONS:
        raise UsageError(f"project= has {bias.size:,} outputs; the limit is {MOST_DIRECTIONS}.")
    starts = range(0, width, _ROWS_AT_ONCE)
    parts = [scores(_STEP * np.eye(min(_ROWS_AT_ONCE, width - at), width, at)) for at in starts]
    weights = (np.concatenate(parts) - bias) / _STEP
    trial = np.random.default_rng(0).normal(size=(12, width)) * np.resize([0.1, 1, 100], (12, 1))
    allowed = 1e-4 * (abs(trial) @ abs(weights) + abs(bias))
    if not weights.any() or not (abs(scores(trial) - trial @ weights - bias) <= allowed).all():
        raise UsageError(
            f"project= takes a linear model, and the scores of this {name} are not linear in its "
            "input. Store the site itself, and apply the model to that."
        )
    return np.concatenate([weights, bias]).T
