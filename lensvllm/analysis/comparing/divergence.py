"""Where two traces part: the first difference, the flipped experts, the first changed token."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import factor
from lensvllm.analysis.comparing.differences import lacking, shared_sites, site_errors
from lensvllm.analysis.comparing.matching import match_rows
from lensvllm.analysis.routing import scores
from lensvllm.analysis.rows.blockwise import each_block
from lensvllm.errors import UsageError
from lensvllm.plan.routing import SCORINGS
from lensvllm.plan.sites import READ_OUT
from lensvllm.store.snapshot import Snapshot

MOST_FLIPS = 1 << 21
_WITHIN_A_LAYER = (
    *("q", "k", "v", "z", "attn_out", "resid_mid", "router_logits", "expert_ids"),
    *("expert_weights", "expert_output_norm", "mlp_hidden", "shared_expert_out", "mlp_out"),
    *("resid_post", *READ_OUT),
)
"""The sites in the order in which a layer computes them."""
_COORDINATES = ("request", "position", "token_id", "token_text", "generated")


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
        self.a, self.b, self.tolerance = a, b, factor("tolerance", tolerance)
        self.has_given_pairs = pairs is not None
        self.matching = matching = match_rows(a, b, pairs)
        self.shared = shared = shared_sites(a, b, sites)
        variables = {site: site_errors(shared, site, matching.rows) for site in shared.sites}
        coordinates: dict[str, Any] = {
            name: ("token", a.rows[name].to_numpy()[matching.rows[0]]) for name in _COORDINATES
        }
        coordinates["request_b"] = "token", matching.table["request_b"].to_numpy()[matching.pair]
        dims = {str(dim) for one in variables.values() for dim in one.dims[1:]}
        coordinates |= {dim: shared.rows[0][dim].to_numpy() for dim in sorted(dims)}
        self.errors = xr.Dataset(variables, coordinates)

    @cached_property
    def main_site(self) -> str:
        """The stream if it was compared, and otherwise the most telling site that was."""

        def preference(site: str) -> tuple[bool, ...]:
            is_layered = self.errors[site].ndim > 1
            return not site.startswith("resid_post"), not is_layered, site in READ_OUT

        return min(self.shared.sites, key=preference)

    @cached_property
    def differs(self) -> np.ndarray:
        """For each compared row, whether an error is above the tolerance."""
        above = [one.to_numpy() > self.tolerance for one in self.errors.data_vars.values()]
        return np.any([one.reshape(len(one), -1).any(1) for one in above], axis=0)

    @cached_property
    def first_rows(self) -> dict[int, int]:
        """For each pair that differs, the first compared row that does."""
        rows = np.flatnonzero(self.differs)
        pairs, first = np.unique(self.matching.pair[rows], return_index=True)
        return dict(zip(pairs.tolist(), rows[first].tolist(), strict=True))

    def difference(self, row: int) -> Difference:
        """The earliest place in the model at which this row differs."""
        places = []
        for site in self.shared.sites:
            whole = self.errors.variables[site]
            errors = np.atleast_1d(whole.values[row])
            if len(above := np.flatnonzero(errors > self.tolerance)):
                layers = self.errors.indexes[whole.dims[1]] if whole.ndim > 1 else None
                layer = None if layers is None else int(layers[above[0]])
                places.append((_depth(site, layer), layer, site, float(errors[above[0]])))
        _, *place = min(places, key=lambda one: one[0])
        address = ("request", "request_b", "position", "token_text")
        return Difference(*(self.errors.variables[n].values.item(row) for n in address), *place)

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

    @cached_property
    def flipped(self) -> np.ndarray:
        """By compared row and MoE layer, whether the two used other experts."""
        if "expert_ids" not in self.errors:
            return np.zeros((len(self.matching.pair), 0), bool)
        return self.errors["expert_ids"].to_numpy() > 0

    def require_routing(self, caller: str) -> None:
        if "expert_ids" not in self.errors:
            raise UsageError(
                f"{caller} needs expert_ids, and only {', '.join(self.shared.sites)} were "
                "compared. For an MoE model, capture both traces with 'router' among the sites."
            )

    def flips(self, most: int | None = None) -> pd.DataFrame:
        """The table of all flips, or of the first so many."""
        if most is None and (count := int(self.flipped.sum())) > MOST_FLIPS:
            raise UsageError(
                f"There are {count:,} flips, and a table takes at most {MOST_FLIPS:,}. Compare a "
                "part with trace.select(), or read errors.expert_ids and saturation."
            )
        rows = np.flatnonzero(self.flipped.any(1))[:most]
        line, column = (index[:most] for index in np.nonzero(self.flipped[rows]))
        names = ("request", "request_b", "position", "token_text")
        table = {name: self.errors[name].to_numpy()[rows[line]] for name in names}
        layers = self.errors["moe_layer"].to_numpy()
        table["layer"] = layers[column]
        places = [at[rows] for at in self.matching.rows]
        sides = zip(self.shared.rows, places, strict=True)
        inputs = [one["expert_ids"].variable[at] for one, at in sides]
        swaps = [swap for block in each_block(_swaps, *inputs) for swap in block][:most]
        table["dropped"], table["added"] = (pd.Series([s[i] for s in swaps]) for i in (0, 1))
        for name, snapshot, at in zip(
            ("margin", "margin_b"), (self.a, self.b), places, strict=True
        ):
            table[name] = _margins(snapshot, at, layers)[line, column]
        return pd.DataFrame(table)

    @cached_property
    def pairs(self) -> pd.DataFrame:
        pair, table = self.matching.pair, self.matching.table[["request", "request_b"]].copy()
        table["rows"] = np.bincount(pair, minlength=len(table))
        worst = self.errors[self.main_site].to_numpy().reshape(len(pair), -1)
        table["error"] = pd.Series(np.fmax.reduce(worst, axis=1)).groupby(pair).max()
        if "expert_ids" in self.errors:
            table["flips"] = np.bincount(pair, self.flipped.sum(1), len(table)).astype(np.int64)
        firsts = {line: self.difference(row) for line, row in self.first_rows.items()}
        for name, kind in (("position", "Int64"), ("layer", "Int64"), ("site", object)):
            table[f"first_{name}"] = _column(firsts, name, kind)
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
