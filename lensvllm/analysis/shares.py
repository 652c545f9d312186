"""The share of a group's rows that have an expert or feature, with intervals over prompts."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lensvllm.analysis import arguments
from lensvllm.analysis.rows.coding import factorize_rows
from lensvllm.analysis.rows.groups import By, CodedValues, Groups, ratio
from lensvllm.errors import UsageError
from lensvllm.plan.arguments import integer, short
from lensvllm.store.snapshot import Snapshot

MOST_BUNDLES = 200
"""More prompts than this in a group are resampled in this many random bundles."""
_MOST_RESAMPLED = 1 << 32


class Shares(NamedTuple):
    """(group, layer, expert or feature), but for ``prompts``, which counts each group's."""

    share: np.ndarray
    low: np.ndarray
    high: np.ndarray
    prompts: np.ndarray


@dataclass(frozen=True)
class Resampling:
    confidence: float
    resamples: int
    seed: int

    @classmethod
    def of(cls, confidence: Any, resamples: Any, seed: Any) -> Resampling:
        if not isinstance(confidence, numbers.Real) or not 0 < float(confidence) < 1:
            raise UsageError(
                f"confidence={short(confidence)} must lie between 0 and 1, such as 0.95."
            )
        resamples = integer(resamples, "resamples", 20)
        return cls(float(confidence), resamples, integer(seed, "seed", 0))

    def shares(
        self,
        snapshot: Snapshot,
        groups: Groups,
        cells: Sequence[int],
        count: Callable[[Groups], np.ndarray],
        advice: str,
    ) -> Shares:
        """``count`` gives (group, *cells): how many rows of each of some groups have each id."""
        confidence, resamples = self.confidence, self.resamples
        random, by = np.random.default_rng(self.seed), " and ".join(map(repr, groups.coords))
        bundles, group_of_bundle, prompts = _bundles(snapshot, groups, random)
        arguments.require_room(f"Resampling by={by}", [bundles.count, *cells], advice)
        widest = max(cells[1], MOST_BUNDLES)
        arguments.require_room(f"resamples={resamples}", [resamples, widest], advice)
        if int((prompts > 1).sum()) * resamples * cells[0] * cells[1] > _MOST_RESAMPLED:
            raise UsageError(
                f"by={by} makes {groups.count:,} groups, too many to resample. {advice}"
            )
        sums = count(bundles)
        share, low, high = np.full((3, groups.count, *cells), np.nan)
        edges = np.searchsorted(group_of_bundle, np.arange(groups.count + 1))
        for group in np.flatnonzero(prompts):
            own = slice(edges[group], edges[group + 1])
            share[group] = sums[own].sum(0) / groups.tokens[group]
            if prompts[group] > 1:
                bounds = _interval(sums[own], bundles.tokens[own], confidence, resamples, random)
                widening = _small_sample_factor(own.stop - own.start, confidence)
                low[group], high[group] = np.clip(
                    share[group] + widening * (bounds - share[group]), 0, 1
                )
        return Shares(share, low, high, prompts)


def require_groups(caller: str, by: By) -> None:
    if isinstance(by, type(None) | list | tuple) and not by:
        raise UsageError(
            f"{caller}() compares groups of rows, so it needs by=, as in "
            f"trace.label(domain=[...]) and then {caller}(by='domain')."
        )


def against_the_others(
    share: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An expert that every token visits has the largest share of each group, but no contrast.

    The groups are taken as independent, so the arms of their intervals add in quadrature.
    """
    has_rows = ~np.isnan(share)
    others = has_rows.sum(0) - 1

    def sum_of_others(values: np.ndarray) -> np.ndarray:
        return values.sum(0, where=has_rows) - values

    def arm(own: np.ndarray, opposite: np.ndarray) -> np.ndarray:
        return np.sqrt(own**2 + ratio(sum_of_others(opposite**2), others**2))

    contrast = share - ratio(sum_of_others(share), others)
    down, up = share - low, high - share
    return contrast, contrast - arm(down, up), contrast + arm(up, down)


def _bundles(
    snapshot: Snapshot, groups: Groups, random: np.random.Generator
) -> tuple[Groups, np.ndarray, np.ndarray]:
    """What is resampled, the group of each such bundle, and how many prompts each group has.

    The tokens of a prompt, and its samples, are not independent, so they stay together.
    """
    prompt = CodedValues.of_rows(snapshot, "prompt_index")
    keys = groups.codes * np.int64(len(prompt.values))
    keys += prompt.codes
    pair_of_row, pairs = factorize_rows(keys)
    # Rows without a group have negative keys, which come first.
    outside = int(pairs.searchsorted(0))
    pairs = pairs[outside:]
    prompts = np.bincount(pairs // len(prompt.values), minlength=groups.count)
    sizes = np.minimum(prompts, MOST_BUNDLES)
    bundle_of_pair = np.concatenate(
        [
            first + (random.permutation(count) % size if count > size else np.arange(count))
            for first, count, size in zip(sizes.cumsum() - sizes, prompts, sizes, strict=True)
        ]
    )
    codes = np.append(np.full(outside, -1), bundle_of_pair).astype(np.int32)[pair_of_row]
    bundles = Groups(codes, {"bundle": np.arange(sizes.sum())})
    return bundles, np.repeat(np.arange(groups.count), sizes), prompts


def _small_sample_factor(count: int, confidence: float) -> float:
    """How much too narrow a percentile interval from this few bundles is.

    Resampling understates the variance by (n - 1)/n, and takes it as known, with z in place of t.
    """
    from scipy import special

    level = (1 + confidence) / 2
    t, z = special.stdtrit(count - 1, level), special.ndtri(level)
    return float(math.sqrt(count / (count - 1)) * t / z)


def _interval(
    sums: np.ndarray,
    tokens: np.ndarray,
    confidence: float,
    resamples: int,
    random: np.random.Generator,
) -> np.ndarray:
    """(2, layer, id): the percentile interval of the pooled share."""
    count = len(tokens)
    draws = random.multinomial(count, np.full(count, 1 / count), resamples).T.astype(np.float64)
    tail = (1 - confidence) / 2
    bounds = []
    for layer in range(sums.shape[1]):
        shares = np.sort(ratio(sums[:, layer].T @ draws, tokens @ draws), -1)
        place = int(tail * (resamples - 1))
        bounds.append([shares[:, place], shares[:, -1 - place]])
    return np.moveaxis(np.array(bounds), 0, 1)
