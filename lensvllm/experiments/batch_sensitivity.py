"""``batch_sensitivity``: whether a prompt's answer depends on its batch, and why."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.batcher import Answer, Batcher, engine_traits, logprob_gap
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.token_ids import prompt_ids
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UsageError, WrongTypeError, each_warning_once, warn
from lensvllm.experiments.batch_sensitivity_result import BatchSensitivity, shortfalls
from lensvllm.experiments.compare import Comparison, compare
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import integer, integers, is_several, short
from lensvllm.plan.layers import Layers
from lensvllm.plan.sites import ROUTER
from lensvllm.plan.tokens import shared_start
from lensvllm.recording.capture import capture
from lensvllm.recording.coverage import eager_blocks
from lensvllm.recording.options import CaptureOptions
from lensvllm.recording.planning import plan_recording
from lensvllm.trace import Trace

_MAX_TOKENS = 32


@dataclass
class _BatchRun:
    name: str
    answers: list[Answer]
    """The whole batch. The prompt's copies come first."""
    copies: int
    baseline: _BatchRun | None = None
    """A run of the same size is held against copy by copy; another, by its first copy."""
    first_request: int = 0
    captured: dict[str, Any] = field(default_factory=dict)

    def pairs(self) -> list[tuple[int, int]]:
        """Each copy's place in this batch, after that of its partner in the baseline."""
        is_repeat = self.baseline is not None and len(self.baseline.answers) == len(self.answers)
        return [(copy * is_repeat, copy) for copy in range(self.copies)]


@each_warning_once()
@eager_blocks()
def batch_sensitivity(
    llm: Any,
    prompt: Any,
    batch_sizes: Iterable[int] = (1, 2, 10, 20),
    *,
    params: Any = None,
    max_tokens: int | None = None,
    others: Iterable[Any] | None = None,
    sites: str | Iterable[str] | None = None,
    layers: Layers = None,
    layer: Layers = NOT_GIVEN,
) -> BatchSensitivity:
    """Run one prompt in batches of several sizes, and say whether and why its answer changes.

    Each size first runs as the engine was built, with the prefix cache cold and then warm, and
    then under capture. The largest runs twice, as a control. The user's own cache stays as it is.

    Args:
        llm: An ordinary ``vllm.LLM`` with no unfinished requests.
        prompt: A text, a list of token ids, or a chat.
        batch_sizes: The smallest is the baseline.
        params: One ``vllm.SamplingParams``. The default is greedy.
        max_tokens: How many tokens to generate. The default is that of ``params``, or else 32.
        others: Prompts that fill each batch, in turn. By default it is all copies of ``prompt``.
        sites: What to capture. The default is the stream, the routing and ``"logprobs"``.
        layers: As for ``capture``.

    >>> print(batch_sensitivity(llm, "The future of AI is"))
    """
    layers, client = one_spelling(layers, layer), Client(llm)
    if max_tokens is not None:
        max_tokens = integer(max_tokens, "max_tokens", 1)
    batcher = Batcher(client, params, max_tokens or (_MAX_TOKENS if params is None else None))
    traits = engine_traits(client)
    sizes = _sizes(batch_sizes, traits["largest_batch"])
    given = {"prompt": prompt} | _others(others, sizes[-1] - 1)
    ids, *company = (prompt_ids(client, one, name, "generate") for name, one in given.items())
    facts = discover(client)
    options = CaptureOptions(_usual_sites(facts) if sites is None else sites, layers)
    layout = plan_recording(facts, options).layout
    is_unseeded = batcher.params.temperature > 0 and batcher.params.seed is None
    seed = 0 if is_unseeded else batcher.params.seed

    def run(
        name: str, size: int, baseline: _BatchRun | None = None, salt: str | None = None
    ) -> _BatchRun:
        batch = [ids, *islice(cycle(company or [ids]), size - 1)]
        answers = batcher.run(batch, None if name == "unseeded" else seed, salt)
        return _BatchRun(name, answers, 1 if company else size, baseline)

    def each_size(name: str, control: str) -> list[_BatchRun]:
        first = run(name, sizes[0])
        runs = [first, *(run(name, size, first) for size in sizes[1:])]
        return [*runs, run(control, sizes[-1], runs[-1])]

    with client.exclusive():
        runs = each_size("cold", "control")
        if traits["has_cache"]:
            salt = secrets.token_hex(16)
            run("warm", 1, salt=salt)
            for cold in runs[: len(sizes)]:
                warm = run("warm", len(cold.answers), cold, salt)
                if not warm.answers[0].cached_tokens:
                    break
                runs.append(warm)
        if is_unseeded:
            runs.append(run("unseeded", sizes[0], run("unseeded", sizes[0])))
    chosen = layout.layers or (None if layers is None else layout.moe_layers or None)
    with capture(llm, sites=layout.sites, layers=chosen, progress=False) as trace:
        captured = each_size("captured", "captured control")
    comparisons = _compare_captured(trace, captured)
    table = pd.DataFrame(_line(one, len(ids)) for one in runs + captured)
    table = table.astype({"position": "Int64", "flips": "Int64"})
    for shortfall in shortfalls(table):
        warn(shortfall)
    return BatchSensitivity(table, trace, comparisons, traits)


def _sizes(batch_sizes: Any, largest: int) -> list[int]:
    sizes = sorted(set(integers(batch_sizes, "batch_sizes")))
    if sizes[0] < 1 or len(sizes) < 2:
        raise UsageError(
            f"batch_sizes gives {short(sizes)}, and needs two or more sizes of at least 1, such "
            "as (1, 8)."
        )
    if sizes[-1] > largest:
        raise UsageError(
            f"batch_sizes asks for {sizes[-1]:,}, and this engine runs at most {largest:,} "
            "requests in a step. Use smaller sizes, or build the LLM with a larger max_num_seqs "
            "and max_num_batched_tokens."
        )
    return sizes


def _others(others: Any, most: int) -> dict[str, Any]:
    """Only as many are read as a batch can take, so they may be endless."""
    if others is None:
        return {}
    if not is_several(others):
        raise WrongTypeError("others must be a list of prompts, as in others=['Hello'].")
    if not (some := list(islice(others, most))):
        raise UsageError("others is empty. Leave it out to fill the batch with copies.")
    return {f"others[{place}]": one for place, one in enumerate(some)}


def _usual_sites(facts: ModelFacts) -> list[str]:
    possible = [site for site in ("resid_post", *ROUTER) if not facts.problem(site)]
    return (possible or ["resid_post"]) + ["logprobs"] * (not facts.problem("top_logprobs"))


def _compare_captured(trace: Trace, runs: list[_BatchRun]) -> dict[int, Comparison]:
    """Label the trace, and give each run its measures."""
    sizes = [len(run.answers) for run in runs]
    trace.label(
        run=np.repeat([run.name for run in runs], sizes), batch_size=np.repeat(sizes, sizes)
    )
    rows, steps = trace.dataset, trace.steps["requests"]
    comparisons: dict[int, Comparison] = {}
    for run, first in zip(runs, np.cumsum([0, *sizes]).tolist(), strict=False):
        run.first_request = first
        baseline = (run.baseline or run).first_request
        pairs = [(baseline + partner, first + copy) for partner, copy in run.pairs()]
        comparison = compare(trace, trace, pairs=pairs)
        comparisons.setdefault(len(run.answers), comparison)
        is_copy = (rows["request"].values >= first) & (rows["request"].values < first + run.copies)
        table = comparison.pairs
        run.captured = {
            "together": int(steps.loc[rows["step"].values[is_copy]].max()),
            "error": table["error"].max(),
            "flips": table["flips"].sum() if "flips" in table else None,
        }
    return comparisons


def _line(run: _BatchRun, prompt_length: int) -> dict[str, Any]:
    copies, partners = run.answers[: run.copies], (run.baseline or run).answers
    changes, drift = [], 0.0
    for place, copy in run.pairs():
        own, other = partners[place], copies[copy]
        agreed = shared_start(own.token_ids, other.token_ids)
        # The first changed token was still predicted from the same ones.
        drift = max([drift, *map(logprob_gap, own.logprobs[: agreed + 1], other.logprobs)])
        if own.token_ids != other.token_ids:
            tables = own.logprobs[agreed : agreed + 1]
            top = sorted((value for table in tables for value in table.values()), reverse=True)
            changes.append((agreed, top[0] - top[1] if len(top) > 1 else math.nan, other.text))
    agreed, gap, output = min(changes, default=(-1, math.nan, copies[0].text))
    return {
        "run": run.name,
        "batch_size": len(run.answers),
        "together": max(answer.together for answer in copies),
        "cached_tokens": min(answer.cached_tokens for answer in copies),
        "changed": len(changes),
        "position": prompt_length + agreed if changes else None,
        "gap": gap,
        "logprob_error": drift,
        "error": math.nan,
        "flips": None,
        "output": output,
    } | run.captured
