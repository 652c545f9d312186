"""``trace.experts``: the measures of routing."""

from __future__ import annotations

from typing import Any

import pandas as pd
import xarray as xr

from lensvllm.analysis.routing import cooccurrence, load, scores, specialization, tokens
from lensvllm.analysis.routing import expert_parallel as parallel
from lensvllm.analysis.rows.groups import By
from lensvllm.plan.layers import Layers
from lensvllm.store.snapshot import Snapshot


class Experts:
    """Measures of routing, for E experts of which each token visits k.

    Every result has ``attrs["chance"]``, its value under uniformly random routing. ``by`` names
    labels, row coordinates or request columns, and adds a leading dimension for each.

    >>> trace.experts.utilization(by=["domain", "generated"])  # doctest: +SKIP
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __repr__(self) -> str:
        names = [name for name in vars(Experts) if not name.startswith("_")]
        return f"<Measures of routing: {', '.join(names)}>"

    def counts(self, by: By = None, weighted: bool = False) -> xr.DataArray:
        """(moe_layer, expert): how many tokens visit each expert, or the sum of their weights.

        >>> trace.experts.counts(by="role")  # doctest: +SKIP
        """
        return load.counts(self._snapshot, by, weighted)

    def utilization(self, by: By = None, weighted: bool = False) -> xr.DataArray:
        """(moe_layer, expert): the share of tokens that visit each expert; chance is k/E.

        ``weighted`` gives the expert's share of the layer's mixing weight; chance is 1/E.

        >>> trace.experts.utilization(by="domain").sel(domain="code")  # doctest: +SKIP
        """
        return load.utilization(self._snapshot, by, weighted)

    def dead(self, by: By = None, *, below: float = 0.0) -> pd.DataFrame:
        """One line for each expert that no token visits, or at most ``below`` times chance.

        >>> trace.experts.dead(below=0.05)  # doctest: +SKIP
        """
        return load.dead(self._snapshot, by, below)

    def overloaded(self, by: By = None, *, above: float = 2.0) -> pd.DataFrame:
        """One line for each expert with at least ``above`` times the mean load, busiest first.

        >>> trace.experts.overloaded(above=3)  # doctest: +SKIP
        """
        return load.overloaded(self._snapshot, by, above)

    def max_violation(self, by: By = None) -> xr.DataArray:
        """(moe_layer): MaxVio, (largest load - mean load) / mean load; chance tends to 0.

        ``attrs["noise"]`` is about what random routing gives for this many tokens.

        >>> trace.experts.max_violation(by="domain")  # doctest: +SKIP
        """
        return load.max_violation(self._snapshot, by)

    def balance_loss(self, by: By = None) -> xr.DataArray:
        """(moe_layer): the load-balance loss E * sum(f * P); chance is 1.

        f is the share of first choices, and P the mean of the scores normalized over all experts.

        >>> trace.experts.balance_loss().mean()  # doctest: +SKIP
        """
        return scores.balance_loss(self._snapshot, by)

    def scores(self, *, raw: bool = False) -> xr.DataArray:
        """Lazy (token, moe_layer, expert): the scores whose top k are ``expert_ids``.

        They follow the layer's own rule, with its bias added and -inf in the groups left out.
        ``raw`` leaves out bias and groups, and gives the scores that weights are taken from.

        >>> trace.experts.scores().sel(moe_layer=3).isel(token=0).compute()  # doctest: +SKIP
        """
        return scores.scores(self._snapshot, raw)

    def agreement(self, by: By = None) -> xr.DataArray:
        """(moe_layer): the share of tokens for which ``scores()`` reproduces ``expert_ids``.

        >>> trace.experts.agreement().min()  # doctest: +SKIP
        """
        return scores.agreement(self._snapshot, by)

    def entropy(self, by: By = None) -> xr.DataArray:
        """Lazy (token, moe_layer): the entropy of the normalized scores, in nats, at most ln E.

        With ``by``, each group's mean.

        >>> trace.experts.entropy(by="domain")  # doctest: +SKIP
        """
        return scores.entropy(self._snapshot, by)

    def margin(self, by: By = None) -> xr.DataArray:
        """Lazy (token, moe_layer): the k-th score minus the next; 0 is a tie.

        With ``by``, each group's mean.

        >>> (trace.experts.margin() < 1e-3).mean("token").compute()  # doctest: +SKIP
        """
        return scores.margin(self._snapshot, by)

    def specialization(
        self, by: By = None, *, confidence: float = 0.95, resamples: int = 1000, seed: int = 0
    ) -> xr.Dataset:
        """(by, moe_layer, expert): the share of each group's tokens that visit the expert.

        The variables are ``specialization`` (chance is k/E), its bootstrap interval over prompts
        ``low`` and ``high`` (NaN for a single prompt), and ``lift``, the multiple of chance.
        ``contrast``, with ``contrast_low`` and ``contrast_high``, is the share minus the other
        groups' mean: it tells a specialist from an expert that every token visits.

        >>> table = trace.experts.specialization("domain").to_dataframe()  # doctest: +SKIP
        >>> table.loc["code"].nlargest(5, "contrast_low")                  # doctest: +SKIP
        """
        return specialization.specialization(self._snapshot, by, confidence, resamples, seed)

    def vocabulary_specialization(
        self,
        layer: Layers = None,
        *,
        of: str = "input",
        n: int = 500,
        min_count: int = 5,
        token_ids: Any = None,
        by: By = None,
    ) -> xr.DataArray:
        """(token_id, moe_layer, expert): the share of a token's rows that visit the expert.

        ``of`` is ``"input"`` or ``"next"``. It covers the ``n`` most frequent tokens with at
        least ``min_count`` rows, or the given ``token_ids``. Chance is k/E.

        >>> trace.experts.vocabulary_specialization(layer=-1, of="next")  # doctest: +SKIP
        """
        return tokens.vocabulary_specialization(
            self._snapshot, layer, of, n, min_count, token_ids, by
        )

    def top_tokens(
        self, layer: int, expert: int, n: int = 10, *, of: str = "input", order: str = "evidence"
    ) -> pd.DataFrame:
        """The tokens that an expert serves most: ``visits`` of their ``tokens`` rows, a ``share``.

        ``order`` is ``"visits"``, ``"share"`` or ``"evidence"``, the lower end of the share's
        95% interval, which favours neither common tokens nor ones seen once.

        >>> trace.experts.top_tokens(layer=12, expert=7)  # doctest: +SKIP
        """
        return tokens.top_tokens(self._snapshot, layer, expert, n, of, order)

    def examples(
        self, layer: int, expert: int, n: int = 10, *, context: int = 8, distinct: str | None = None
    ) -> pd.DataFrame:
        """The rows that give an expert the most weight, as ``before``, ``text`` and ``after``.

        ``context`` counts the tokens on each side. ``distinct`` keeps only the strongest row for
        each value of a name, such as ``"token_id"`` or ``"request"``.

        >>> trace.experts.examples(layer=12, expert=7, distinct="token_id")  # doctest: +SKIP
        """
        return tokens.examples(self._snapshot, layer, expert, n, context, distinct)

    def coactivation(self, layer: Layers = None, by: By = None) -> xr.DataArray:
        """(moe_layer, expert, other_expert): N(both) / N(expert); chance is (k - 1)/(E - 1).

        It is NaN on the diagonal and for an expert that no token visits.

        >>> trace.experts.coactivation(layer=12)  # doctest: +SKIP
        """
        return cooccurrence.coactivation(self._snapshot, layer, by)

    def transitions(
        self, layer: Layers = None, by: By = None, *, to: int | None = None, first: bool = False
    ) -> xr.DataArray:
        """(moe_layer, expert, next_expert): where an expert's tokens go next; chance is k/E.

        The next layer is the next recorded one, or ``to``. ``first`` follows only each token's
        heaviest expert; chance is then 1/E.

        >>> trace.experts.transitions(layer=12)  # doctest: +SKIP
        """
        return cooccurrence.transitions(self._snapshot, layer, to, first, by)

    def repetition(self, by: By = None) -> xr.Dataset:
        """(moe_layer): how often consecutive tokens share the ``first_expert``, or ``any_expert``.

        Chance is 1/E and 1 - C(E - k, k)/C(E, k).

        >>> trace.experts.repetition().to_dataframe()  # doctest: +SKIP
        """
        return cooccurrence.repetition(self._snapshot, by)

    def rank_load(
        self, ranks: int | None = None, placement: Any = None, by: By = None
    ) -> xr.DataArray:
        """(moe_layer, rank): the (token, expert) pairs that each expert-parallel rank would get.

        ``placement`` is ``"linear"`` (the default) or ``"round_robin"``, as in vLLM; each
        expert's rank, of shape (expert) or (moe_layer, expert); or a dict of each rank's experts,
        in which the copies of an expert share its load evenly.

        >>> trace.experts.rank_load(ranks=8, placement="round_robin")  # doctest: +SKIP
        """
        return parallel.rank_load(self._snapshot, ranks, placement, by)

    def balancedness(
        self, ranks: int | None = None, placement: Any = None, by: By = None
    ) -> xr.DataArray:
        """The ranks' mean load over their largest, each summed over layers; chance tends to 1.

        Ranks wait for each other in every step, so ``by="step"`` is what an engine would feel.
        ``attrs["noise"]`` is about what random routing gives for this many tokens.

        >>> trace.experts.balancedness(ranks=8, by="step").mean()  # doctest: +SKIP
        """
        return parallel.balancedness(self._snapshot, ranks, placement, by)
