"""Where two traces part: the first difference, the flipped experts, the first changed token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import require_room
from lensvllm.analysis.comparing.differences import error_runs, lacking, shared_sites, site_errors
from lensvllm.analysis.comparing.matching import match_rows
from lensvllm.analysis.comparing.tallies import NO_ROW, FirstDifferences, Spread
from lensvllm.analysis.routing import scores
from lensvllm.analysis.rows.blockwise import each_block
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import number
from lensvllm.plan.routing import SCORINGS
from lensvllm.plan.sites import READ_OUT
from lensvllm.store.snapshot import Snapshot

MOST_FLIPS = 1 << 21
KEPT_ERRORS = 1 << 22
"""Up to this many errors stay in memory. Of more, those that are asked for are computed again."""
_WITHIN_A_LAYER = (
    *("deepstack", "q", "k", "v", "z", "attn_out", "resid_mid", "mlp_in", "router_logits"),
    *("expert_ids", "expert_weights", "expert_output_norm", "mlp_hidden", "shared_expert_out"),
    *("mlp_out", "resid_post", *READ_OUT),
)
"""The sites in the order in which a layer computes them."""
_COORDINATES = ("request", "position", "token_id", "token_text", "generated", "request_b")
_ADDRESS = ("request", "request_b", "position", "token_text")


@dataclass(frozen=True)
class Difference:
    """A place where two traces' values differ. ``layer`` is ``None`` at a site without layers."""

    request: int
    request_b: int
    position: int
    token_text: str
    layer: int | None
    site: str
    error: float


@dataclass(frozen=True)
class ChangedToken:
    """The first token that two requests do not share.

    ``gap`` is how far the likeliest candidate for it lay above the second in ``a``, in nats, and
    ``gap_b`` in ``b``. They are NaN unless ``sites="logprobs"`` recorded the row before.
    """

    request: int
    request_b: int
    position: int
    generated: bool
    """False if the prompts differ."""
    token_id: int
    token_id_b: int
    token_text: str
    token_text_b: str
    gap: float
    gap_b: float


class Divergence:
    """The measures behind ``Comparison``, whose docstrings describe them."""

    def __init__(self, a: Snapshot, b: Snapshot, pairs: Any, sites: Any, tolerance: Any) -> None:
        self.a, self.b, self.tolerance = a, b, number(tolerance, "tolerance", 0, finite=False)
        self.has_given_pairs = pairs is not None
        self.matching = match_rows(a, b, pairs)
        self.shared = shared_sites(a, b, sites)
        self.main_site = min(self.shared.sites, key=self._preference)
        """The stream if it was compared, and otherwise the most telling site that was."""
        places = [(layer, s) for s in self.shared.sites for layer in self.shared.layers(s)]
        self._places = sorted(places, key=self._model_order)
        count = len(self.matching.table)
        self._first = FirstDifferences(count, self.tolerance)
        self.spread = Spread()
        self._worst = np.full(count, np.nan, np.float32)
        """Like ``spread``, of the main site: each pair's largest error."""
        self.flip_counts = np.zeros(count, np.int64)
        self.replaced: Any = 0.0
        """By MoE layer, the sum of the errors of ``expert_ids``."""
        self.other_predictions, self.first_other_prediction = 0, NO_ROW
        """How many rows have another likeliest next token, and the first of them."""
        self._held: dict[str, np.ndarray] = {}
        is_small = self.matching.size * len(places) <= KEPT_ERRORS
        for site in self.shared.sites:
            self._measure(site, keep=is_small)
        if is_small:
            # Its errors then outlive the stores.
            self.errors(self.shared.sites)

    def _model_order(self, place: tuple[int | None, str]) -> tuple[float, float]:
        """An SAE's features come just after the site that they are read from."""
        if (features := self.shared.features.get(place[1])) is None:
            return _depth(place[1], place[0])
        layer, within = _depth(features.site, features.layer)
        return layer, within + 0.5

    def _preference(self, site: str) -> tuple[bool, ...]:
        return not site.startswith("resid_post"), not self.shared.layer_dim(site), site in READ_OUT

    def _measure(self, site: str, keep: bool) -> None:
        """The one pass over a site from which the summary and the table of pairs come."""
        places = np.array([n for n, (_, own) in enumerate(self._places) if own == site])
        kept, every_row = [], range(self.matching.size)
        for start, errors in error_runs(self.shared, site, self.matching, every_row):
            pair = self.matching.pair_of(np.arange(start, start + len(errors)))
            self._first.add(start, errors, pair, places)
            if site == self.main_site:
                self.spread.add(start, errors)
                np.fmax.at(self._worst, pair, np.fmax.reduce(errors, axis=1))
            if site == "expert_ids":
                np.add.at(self.flip_counts, pair, (errors > 0).sum(1))
                self.replaced += errors.sum(0, np.float64)
            if site == "top_token_ids" and len(rows := start + np.flatnonzero(errors == 1)):
                self.other_predictions += len(rows)
                self.first_other_prediction = min(self.first_other_prediction, int(rows[0]))
            if keep:
                kept.append(errors)
        if keep:
            self._held[site] = np.concatenate(kept)

    def errors(self, sites: list[str]) -> xr.Dataset:
        """Every error of these sites, which from now on stay in memory."""
        for site in sites:
            require_room(
                f"Listing every error of {site}",
                [self.matching.size, len(self.shared.layers(site))],
                "summary, pairs and plot() have no such limit. For the errors, compare a part at "
                "a time, with trace.select().",
            )
        variables, layers = {}, {}
        for site in sites:
            errors = self._held[site] = self.errors_at(site, slice(None))
            if dim := self.shared.layer_dim(site):
                variables[site] = xr.Variable(("token", dim), errors)
                layers[dim] = self.shared.rows[0][dim].to_numpy()
            else:
                variables[site] = xr.Variable("token", errors[:, 0])
        for name in _COORDINATES:
            self._held[name] = self.coordinate(name, slice(None))
        coordinates = {name: ("token", self._held[name]) for name in _COORDINATES}
        return xr.Dataset(variables, coordinates | dict(sorted(layers.items())))

    def errors_at(self, site: str, rows: slice) -> np.ndarray:
        """(row, layer): the errors of some compared rows."""
        if site in self._held:
            return self._held[site][rows]
        return site_errors(self.shared, site, self.matching, range(self.matching.size)[rows])

    def coordinate(self, name: str, rows: Any) -> np.ndarray:
        """A coordinate of ``errors`` at some compared rows."""
        if name in self._held:
            return self._held[name][rows]
        own, other = self.matching.places(rows)
        if name == "request_b":
            return self.b.rows.variables["request"][other].values
        return self.a.rows.variables[name][own].values

    @cached_property
    def differing(self) -> np.ndarray:
        """The pairs with an error above the tolerance."""
        return np.flatnonzero(self._first.row != NO_ROW)

    @cached_property
    def first_difference(self) -> Difference | None:
        """In the first pair that differs, the first row and its earliest place in the model."""
        if not len(self.differing):
            return None
        line, first = self.differing[0], self._first
        address = {name: self.coordinate(name, [first.row[line]]).item() for name in _ADDRESS}
        layer, site = self._places[first.place[line]]
        layer = self.shared.features[site].layer if site in self.shared.features else layer
        return Difference(**address, layer=layer, site=site, error=float(first.error[line]))

    @cached_property
    def changes(self) -> dict[int, ChangedToken]:
        """For each pair whose tokens differ, the first that does."""
        table = self.matching.table[self.matching.table["position"] >= 0]
        columns = {name: table[name].tolist() for name in table}
        generated = np.ones(len(table), bool)
        for snapshot, side in ((self.a, ""), (self.b, "_b")):
            requests = columns[f"request{side}"]
            generated &= columns["position"] >= snapshot.requests["prompt_tokens"][requests].values
            columns[f"token_text{side}"] = snapshot.vocabulary.texts(columns[f"token_id{side}"])
            columns[f"gap{side}"] = _gaps(snapshot, requests, columns["position"]).tolist()
        columns["generated"] = generated.tolist()
        return {
            pair: ChangedToken(**{name: values[line] for name, values in columns.items()})
            for line, pair in enumerate(table.index)
        }

    @cached_property
    def has_other_lengths(self) -> bool:
        """Whether a request has more tokens than its partner."""
        lengths = ["prompt_tokens", "output_tokens"]
        own, other = (
            one.requests.loc[self.matching.table[name], lengths].sum(axis=1)
            for one, name in ((self.a, "request"), (self.b, "request_b"))
        )
        return not np.array_equal(own, other)

    def require_routing(self, caller: str) -> None:
        if "expert_ids" not in self.shared.sites:
            raise UsageError(
                f"{caller} needs expert_ids, and only {', '.join(self.shared.sites)} were "
                "compared. For an MoE model, capture both traces with 'router' among the sites."
            )

    def flips(self, most: int | None = None) -> pd.DataFrame:
        """The table of all flips, or of the first so many."""
        if most is None and (count := int(self.flip_counts.sum())) > MOST_FLIPS:
            raise UsageError(
                f"There are {count:,} flips, and a table takes at most {MOST_FLIPS:,}. Compare a "
                "part with trace.select(), or read pairs.flips and saturation."
            )
        flipped, column = self._flipped(most)
        rows, line = np.unique(flipped, return_inverse=True)
        table: dict[str, Any] = {name: self.coordinate(name, rows)[line] for name in _ADDRESS}
        layers = self.shared.rows[0]["moe_layer"].to_numpy()
        table["layer"] = layers[column]
        places = self.matching.places(rows)
        sides = zip(self.shared.rows, places, strict=True)
        inputs = [one["expert_ids"].variable[at] for one, at in sides]
        swaps = [swap for block in each_block(_swaps, *inputs) for swap in block][:most]
        table["dropped"], table["added"] = (pd.Series([s[i] for s in swaps]) for i in (0, 1))
        for name, snapshot, at in zip(
            ("margin", "margin_b"), (self.a, self.b), places, strict=True
        ):
            table[name] = _margins(snapshot, at, layers)[line, column]
        return pd.DataFrame(table)

    def _flipped(self, most: int | None) -> np.ndarray:
        """The compared row and the column of each flip, or of the first so many."""
        found, count = [np.empty((0, 2), np.int64)], 0
        for rows, errors in self._runs_with_flips(most):
            cells = np.argwhere(errors > 0)
            cells[:, 0] = rows[cells[:, 0]]
            found.append(cells)
            count += len(cells)
            if most is not None and count >= most:
                break
        return np.concatenate(found)[:most].T

    def _runs_with_flips(self, most: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Compared rows with their errors of ``expert_ids``. Pairs without a flip are not read."""
        has_flips = np.zeros(len(self.flip_counts), bool)
        has_flips[np.flatnonzero(self.flip_counts)[:most]] = True
        rows = np.flatnonzero(has_flips.repeat(self.matching.lengths))
        if "expert_ids" in self._held:
            yield rows, self._held["expert_ids"][rows]
            return
        for start, errors in error_runs(self.shared, "expert_ids", self.matching, rows):
            yield rows[start:], errors

    @cached_property
    def pairs(self) -> pd.DataFrame:
        table, lines = self.matching.table[["request", "request_b"]].copy(), self.differing
        table["rows"], table["error"] = self.matching.lengths, self._worst
        if "expert_ids" in self.shared.sites:
            table["flips"] = self.flip_counts
        positions = self.coordinate("position", self._first.row[lines])
        places = [self._places[place] for place in self._first.place[lines].tolist()]
        table["first_position"] = pd.Series(positions, lines, "Int64")
        table["first_layer"] = pd.Series([layer for layer, _ in places], lines, "Int64")
        table["first_site"] = pd.Series([site for _, site in places], lines, object)
        table["changed_position"] = _column(self.changes, "position", "Int64")
        for name in ("token_text", "token_text_b", "gap", "gap_b"):
            table[name] = _column(self.changes, name, float if name.startswith("gap") else object)
        return table


def _column(records: dict[int, Any], name: str, kind: Any) -> pd.Series:
    return pd.Series({line: getattr(one, name) for line, one in records.items()}, dtype=kind)


def _depth(site: str, layer: int | None) -> tuple[float, int]:
    """Orders places as the model computes them. A module's name gives its layer, if it has one."""
    plain = site.removesuffix("_mean").removesuffix("_projection")
    if layer is not None:
        return layer, (*_WITHIN_A_LAYER, plain).index(plain)
    if numbers := [int(part) for part in plain.split(".") if part.isdecimal()]:
        return numbers[0], _WITHIN_A_LAYER.index("mlp_out")
    return (-1 if "embed" in plain else np.inf), plain in READ_OUT


def _swaps(ids: np.ndarray, ids_b: np.ndarray) -> list[tuple[tuple[int, ...], ...]]:
    """For each flip in these rows, the experts that only one side used."""
    sides = (ids, lacking(ids, ids_b)), (ids_b, lacking(ids_b, ids))
    return [
        tuple(tuple(sorted(own[row, layer][only[row, layer]].tolist())) for own, only in sides)
        for row, layer in np.argwhere(sides[0][1].any(-1)).tolist()
    ]


def _margins(snapshot: Snapshot, rows: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """By row and layer; NaN where the logits or the rule are not known."""
    margins, rules = np.full((len(rows), len(layers)), np.nan), snapshot.rules
    is_known = np.array([n in rules and rules[n].scoring in SCORINGS for n in layers.tolist()])
    if len(rows) and is_known.any() and "router_logits" in snapshot.layout.sites:
        distinct, places = np.unique(rows, return_inverse=True)
        narrowed = replace(snapshot, moe_layers=tuple(layers[is_known].tolist()))
        narrowed = narrowed.take(distinct, snapshot.requests.index.to_numpy())
        margins[:, is_known] = scores.margin(narrowed, None).to_numpy()[places]
    return margins


def _gaps(snapshot: Snapshot, requests: list[int], positions: list[int]) -> np.ndarray:
    """How close the two likeliest candidates for each of these tokens were."""
    gaps = np.full(len(requests), np.nan)
    if "top_logprobs" not in snapshot.layout.sites or snapshot.rows.sizes["candidate"] < 2:
        return gaps
    held, rows = snapshot.rows["position"].to_numpy(), {}
    for line, (request, position) in enumerate(zip(requests, positions, strict=True)):
        span = snapshot.row_span(request)
        if len(found := np.flatnonzero(held[span] == position - 1)):
            rows[line] = span.start + found[0]
    if rows:
        top = snapshot.rows["top_logprobs"].variable[list(rows.values()), :2].values
        gaps[list(rows)] = top[:, 0] - top[:, 1]
    return gaps
