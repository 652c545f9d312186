"""``trace.features``: the measures of each SAE's features, by the name that it was given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis import top_k
from lensvllm.analysis.features import measures, with_experts
from lensvllm.analysis.features.rows import FeatureRows
from lensvllm.analysis.first_tokens import check_first_rows
from lensvllm.analysis.rows.groups import By
from lensvllm.errors import NoSuchFeaturesError, did_you_mean
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import number, short
from lensvllm.plan.layers import Layers
from lensvllm.store.snapshot import Snapshot
from lensvllm.views.markup import count
from lensvllm.views.summaries.render import Summarized, Summary


class Features(Summarized):
    """One SAE's features in a trace or a selection. ``by`` is as for ``trace.experts``.

    >>> features = encoded.select(position=slice(1, None)).features["res"]
    >>> int(features.density().idxmax())
    """

    def __init__(self, rows: FeatureRows) -> None:
        self._rows = rows

    @property
    def ids(self) -> xr.DataArray:
        """Lazy (token, slot): each row's active features, strongest first, and then -1."""
        self._rows.warn_of_overflow()
        return self._array(self._rows.about.arrays.ids)

    @property
    def values(self) -> xr.DataArray:
        """Lazy (token, slot): their activations, and then 0."""
        self._rows.warn_of_overflow()
        return self._array(self._rows.about.arrays.values)

    @property
    def count(self) -> xr.DataArray:
        """Lazy (token): how many features are active, the L0, whether or not all had room."""
        return self._array(self._rows.about.arrays.count_)

    @property
    def error(self) -> xr.DataArray:
        """Lazy (token): the reconstruction error. 0 is perfect, and 1 no better than a guess.

        It is the squared error, over that of guessing the decoder's bias or zero, the better one.
        """
        return self._array(self._rows.about.arrays.error)

    def dense(self, features: Any = None) -> xr.DataArray:
        """Lazy (token, feature): the activations of all features or of these, with 0 if inactive.

        >>> encoded.features["res"].dense([3, 7]).max("token").compute()
        """
        return measures.dense(self._rows, features)

    def density(self, by: By = None) -> xr.DataArray:
        """(feature): the share of tokens on which each feature is active.

        >>> encoded.features["res"].density(by="domain")
        """
        return measures.mean_over_rows(self._rows, "density", by, weighted=False)

    def mean(self, by: By = None) -> xr.DataArray:
        """(feature): each feature's mean activation over all tokens.

        >>> encoded.select(position=slice(1, None)).features["res"].mean(by="request")
        """
        return measures.mean_over_rows(self._rows, "mean", by, weighted=True)

    def dead(self, *, below: float = 0.0) -> np.ndarray:
        """The features that are never active here, or whose density is at most ``below``.

        >>> len(encoded.features["res"].dead())
        """
        below = number(below, "below", 0, 1)
        return np.flatnonzero(self.density().values <= below)

    def examples(
        self, feature: int, n: int = 10, *, context: int = 8, distinct: str | None = None
    ) -> pd.DataFrame:
        """The rows on which a feature is strongest, as ``before``, ``text`` and ``after``.

        ``context`` counts the tokens on each side. ``distinct`` keeps only the strongest row for
        each value of a name, such as ``"token_id"`` or ``"request"``.

        >>> encoded.select(position=slice(1, None)).features["res"].examples(7, distinct="request")
        """
        rows, feature = self._rows, self._rows.number(feature)
        rows.require("examples()")
        values, slots, _ = top_k.weights_of(feature, rows.ids, rows.values, rows.check)
        table = top_k.example_table(rows.snapshot, values, slots, n, context, distinct)
        if (table["position"] == 0).any():
            stored = rows.snapshot.rows[rows.about.arrays.values]
            check_first_rows(rows.snapshot, stored, "a feature's examples", power=64)
        table.attrs["description"] = f"The tokens on which feature {feature} is strongest"
        return table.rename(columns={"weight": "value"})

    def top_tokens(
        self, feature: int, n: int = 10, *, of: str = "input", order: str = "evidence"
    ) -> pd.DataFrame:
        """The tokens on which a feature is most often active, as ``experts.top_tokens`` gives.

        >>> encoded.features["res"].top_tokens(7, of="next")
        """
        rows, feature = self._rows, self._rows.number(feature)
        rows.require("top_tokens()")
        is_active = partial(top_k.rows_with, feature, rows.ids, rows.check)
        table = top_k.token_table(rows.snapshot, is_active, n, of, order)
        table.attrs["density"] = table.attrs.pop("utilization")
        table.attrs["description"] = f"The {of} tokens on which feature {feature} is active most"
        return table

    def contrast(
        self,
        by: By = None,
        n: int = 10,
        *,
        confidence: float = 0.95,
        resamples: int = 1000,
        seed: int = 0,
    ) -> pd.DataFrame:
        """For each group, the ``n`` features whose density most exceeds the other groups' mean.

        ``contrast_low`` and ``contrast_high`` are a bootstrap interval over prompts. It does not
        allow for having picked the best of many features, so confirm one on other prompts.
        It is NaN if a group has only one prompt, however many samples that has.

        >>> encoded.features["res"].contrast("domain").loc["code"]
        """
        return measures.contrast(self._rows, by, n, confidence, resamples, seed)

    def experts(
        self, features: Any = None, layer: Layers = None, *, layers: Layers = NOT_GIVEN
    ) -> xr.DataArray:
        """(feature, moe_layer, expert): the share of a feature's tokens that visit the expert.

        Set it against the coordinate ``utilization``, which is that share of all tokens.

        >>> encoded.features["res"].experts(7).idxmax("expert")
        """
        return with_experts.expert_shares(self._rows, features, one_spelling(layer, layers))

    def expert_pairs(
        self, layer: Layers = None, n: int = 20, *, min_count: int = 5, layers: Layers = NOT_GIVEN
    ) -> pd.DataFrame:
        """The features and experts that go together most, by their ``correlation`` over tokens.

        Of the feature's ``active`` tokens, a ``share`` visit the expert; of all tokens,
        ``utilization``. Features that are active on fewer than ``min_count`` are left out.

        >>> encoded.features["res"].expert_pairs(n=5)
        """
        return with_experts.expert_pairs(self._rows, one_spelling(layer, layers), n, min_count)

    def _array(self, name: str) -> xr.DataArray:
        array, dim = self._rows.snapshot.dataset[name], self._rows.about.slot_dim
        return array.rename({dim: "slot"}) if dim in array.dims else array

    def _summarize(self) -> Summary:
        about, fit = self._rows.about, self._rows.fit
        medians, call = fit.medians, f"trace.features[{about.name!r}]"
        typical = medians and f"{medians[0]:,.0f} active, error {medians[1]:.1%}"
        facts = {
            "reads": about.place + ", centred" * about.encoding.center,
            "predicts": about.output_site or "",
            "median row": typical or "",
            "try": [
                (f"{call}.examples(0)", "# the tokens on which a feature is strongest"),
                (f"{call}.contrast(by=...)", "# the features that mark each group"),
            ],
        }
        return Summary(
            f"Features {about.name!r}",
            f"{about.encoding}, {count(fit.rows, 'row')}",
            warnings=[note for note in (fit.misfit(), fit.overflow()) if note],
            facts=facts,  # type: ignore[arg-type]
            in_brackets=True,
        )


class FeaturesByName(Mapping[str, Features]):
    def __init__(self, snapshot: Snapshot) -> None:
        self._rows = {one.name: FeatureRows(snapshot, one) for one in snapshot.layout.features}

    def __getitem__(self, name: str) -> Features:
        if isinstance(name, str) and name in self._rows:
            return Features(self._rows[name])
        held = f"It has {', '.join(map(repr, self))}." if self else ""
        raise NoSuchFeaturesError(
            f"This trace has no features {short(name)}.{did_you_mean(name, self)} "
            + (held or "Capture with features={'name': sae}, or use trace.encode.")
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        sets = (rows.about for rows in self._rows.values())
        lines = [f"{one.name!r}: {one.encoding}, on {one.place}" for one in sets]
        return f"<Features by name: {'; '.join(lines) or 'none'}>"
