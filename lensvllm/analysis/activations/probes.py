"""Fitting a linear probe for each layer, and testing it on prompts that it has not seen."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.analysis.activations.vectors import vectors
from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.analysis.rows.groups import Groups
from lensvllm.errors import UsageError, WrongTypeError, warn
from lensvllm.plan.arguments import integer, number, short
from lensvllm.store.snapshot import Snapshot

MOST_CLASSES = 64
_MOST_VALUES = 1 << 28


@dataclass(frozen=True)
class _Examples:
    rows: np.ndarray
    targets: np.ndarray
    """A class's number, or the value itself."""
    classes: np.ndarray | None
    prompts: np.ndarray

    @classmethod
    def of(
        cls, snapshot: Snapshot, label: str, most: int, random: np.random.Generator
    ) -> _Examples:
        groups = Groups.of(snapshot, label)
        rows, values = np.flatnonzero(groups.codes >= 0), groups.coords[label]
        if len(rows) > most:
            rows = np.sort(random.choice(rows, most, replace=False))
        used, codes = np.unique(groups.codes[rows], return_inverse=True)
        if len(values := values[used]) < 2:
            raise UsageError(
                f"{label!r} is {short(values[0])} in every row, so there is nothing to learn."
            )
        # By text, so that a prompt's samples and repeats stay on one side.
        texts = pd.factorize(snapshot.requests["prompt"])[0]
        prompts = np.repeat(texts, snapshot.requests["rows"])[rows]
        if values.dtype.kind == "f" and len(values) > 2:
            if not np.isfinite(values).all():
                raise UsageError(f"{label!r} holds an infinity. Select the other rows.")
            return cls(rows, values[codes], None, prompts)
        if len(values) > MOST_CLASSES:
            raise UsageError(
                f"{label!r} has {len(values):,} values, and a probe tells at most {MOST_CLASSES} "
                "apart. Label with fewer, or with floats to predict a number."
            )
        return cls(rows, codes, values, prompts)

    @property
    def by_prompt(self) -> pd.Series | None:
        """Each prompt's target, if all its rows have the same."""
        grouped = pd.Series(self.targets).groupby(self.prompts)
        return grouped.first() if (grouped.nunique() == 1).all() else None

    def held_out(self, share: float, random: np.random.Generator) -> np.ndarray:
        """For each row. Where a class is a prompt's, that share of each class is taken."""
        own = None if self.classes is None else self.by_prompt
        strata = [np.unique(self.prompts)] if own is None else own.groupby(own).groups.values()
        chosen = []
        for prompts in map(np.asarray, strata):
            count = min(max(round(share * len(prompts)), 1), len(prompts) - 1)
            chosen += random.choice(prompts, count, replace=False).tolist()
        is_test = np.isin(self.prompts, chosen)
        classes = 2 if self.classes is None else len(self.classes)
        counts = [len(np.unique(self.targets[side])) for side in (~is_test, is_test)]
        if counts[0] < classes or counts[1] < 2:
            raise UsageError(
                "A probe is tested on other prompts than it learns from, and there are too few: "
                "each class must occur in two prompts at least. Record more prompts."
            )
        return is_test

    def shuffled(self, is_test: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Within each side, and by whole prompts if the label is theirs."""
        own, targets = self.by_prompt, self.targets.copy()
        for side in (is_test, ~is_test):
            if own is None:
                targets[side] = random.permutation(targets[side])
            else:
                prompts, places = np.unique(self.prompts[side], return_inverse=True)
                targets[side] = random.permutation(own.loc[prompts].to_numpy())[places]
        return targets


def fit_probes(
    snapshot: Snapshot,
    label: Any,
    site: str,
    layers: Any,
    held_out: float,
    penalty: float,
    max_rows: int,
    seed: int,
) -> xr.Dataset:
    """See ``Trace.probe``, and ``Probes`` for the variables."""
    if not isinstance(label, str):
        raise WrongTypeError(
            f"label={short(label)} must be a label's name. Store values first, with trace.label()."
        )
    share, penalty = number(held_out, "held_out", 0.01, 0.99), number(penalty, "penalty", 1e-9)
    max_rows = integer(max_rows, "max_rows", 4)
    random = np.random.default_rng(integer(seed, "seed", 0))
    site = snapshot.layout.stored_name(site)
    vectors(snapshot, "probe()", site)
    kind = snapshot.layout.site(site)
    if (dim := kind.layer_dim) is None:
        raise UsageError(
            f"probe() goes through layers, and {site} has none. Give site='resid_post'."
        )
    numbers = arguments.layer_numbers(snapshot, dim, layers, "layers")
    rows = snapshot.rows[site].sel({dim: numbers})
    examples = _Examples.of(snapshot, label, max_rows, random)
    if len(examples.rows) * rows.shape[-1] > _MOST_VALUES:
        raise UsageError(
            f"These rows take too much memory. Give max_rows={_MOST_VALUES // rows.shape[-1]}."
        )
    is_test = examples.held_out(share, random)
    shuffled = examples.shuffled(is_test, random)
    is_used = np.isin(np.arange(len(rows)), examples.rows)
    check_first_rows(snapshot, rows, "how a probe scales its inputs", is_used - 1, power=2)
    found = [
        _fit_layer(rows.variable[examples.rows, place].values, examples, shuffled, is_test, penalty)
        for place in range(len(numbers))
    ]
    if unfinished := [n for n, one in zip(numbers, found, strict=True) if one.pop("is_unfinished")]:
        warn(f"The probes of layers {unfinished} did not converge. Give a larger penalty=.")
    classes, channel = examples.classes, rows.dims[-1]
    coordinates: dict[str, Any] = {"layer": numbers}
    if classes is not None:
        coordinates["class"] = classes if len(classes) > 2 else classes[1:]
    variables = {
        name: (("layer", "class", channel)[: 1 + np.ndim(first)], [one[name] for one in found])
        for name, first in found[0].items()
    }
    test = examples.targets[is_test]
    about = {"label": label, "site": kind.source, "model": snapshot.attributes.get("model", "")}
    chance = 0.0 if classes is None else np.bincount(test).max() / len(test)
    tested = np.unique(snapshot.rows["request"].values[examples.rows[is_test]]).tolist()
    about |= {"rows": len(is_test), "chance": chance, "held_out": tested}
    about["is_number"] = classes is None
    fitted = xr.Dataset(variables, coordinates, about)
    return fitted.squeeze("class") if fitted.sizes["class"] == 1 else fitted


def _fit_layer(
    values: np.ndarray,
    examples: _Examples,
    shuffled: np.ndarray,
    is_test: np.ndarray,
    penalty: float,
) -> dict[str, Any]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.preprocessing import StandardScaler

    if not np.isfinite(values).all():
        raise UsageError("These rows hold NaN or an infinity. Select the others, or other layers.")
    scaler, targets = StandardScaler().fit(values[~is_test]), examples.targets
    train, test = (scaler.transform(values[side]) for side in (~is_test, is_test))
    is_number, most = examples.classes is None, 1000

    def fit(wanted: np.ndarray) -> Any:
        model = Ridge(penalty) if is_number else LogisticRegression(C=1 / penalty, max_iter=most)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return model.fit(train, wanted[~is_test])

    probe, control = fit(targets), fit(shuffled)
    weights = np.atleast_2d(probe.coef_).astype(float) / scaler.scale_
    found = {
        "accuracy": probe.score(test, targets[is_test]),
        "control": control.score(test, shuffled[is_test]),
        "weights": weights,
        "bias": np.atleast_1d(probe.intercept_) - weights @ scaler.mean_,
        "is_unfinished": not is_number and probe.n_iter_.max() >= most,
    }
    seen, known = values[~is_test], targets[~is_test]
    sides = (
        [known > np.median(known)] if is_number else [known == n for n in range(known.max() + 1)]
    )
    if not sides[0].any():
        sides = [known > known.min()]
    differences = [seen[own].mean(0, np.float64) - seen[~own].mean(0, np.float64) for own in sides]
    return found | {"mean_difference": np.array(differences[-len(weights) :])}
