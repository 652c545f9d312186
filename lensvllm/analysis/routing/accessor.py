"""``trace.experts``: the measures of routing."""

from __future__ import annotations

from lensvllm.analysis.accessor import Measures, method
from lensvllm.analysis.routing import cooccurrence, expert_load, expert_parallel, tokens
from lensvllm.analysis.routing.scores import agreement, balance_loss, entropy, margin, scores
from lensvllm.analysis.routing.specialization import specialization
from lensvllm.analysis.routing.token_dependence import token_dependence


class Experts(Measures):
    """Measures of routing, for E experts of which each token visits k.

    Every result has ``attrs["chance"]``, its value under uniformly random routing. ``by`` names
    labels, row coordinates or request columns, and adds a leading dimension for each.

    >>> trace.experts.utilization(by=["domain", "generated"])
    """

    counts = method(expert_load.counts)
    utilization = method(expert_load.utilization)
    dead = method(expert_load.dead)
    overloaded = method(expert_load.overloaded)
    max_violation = method(expert_load.max_violation)
    balance_loss = method(balance_loss)
    scores = method(scores)
    agreement = method(agreement)
    entropy = method(entropy)
    margin = method(margin)
    specialization = method(specialization)
    vocabulary_specialization = method(tokens.vocabulary_specialization)
    token_dependence = method(token_dependence)
    top_tokens = method(tokens.top_tokens)
    examples = method(tokens.examples)
    coactivation = method(cooccurrence.coactivation)
    transitions = method(cooccurrence.transitions)
    repetition = method(cooccurrence.repetition)
    rank_load = method(expert_parallel.rank_load)
    balancedness = method(expert_parallel.balancedness)

    _subject = "routing"
