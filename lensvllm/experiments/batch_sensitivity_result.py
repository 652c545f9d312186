"""What ``batch_sensitivity`` found: its causes, the remedies that apply, and the words for both."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from lensvllm.errors import UsageError
from lensvllm.experiments.compare import Comparison
from lensvllm.plan.arguments import integer
from lensvllm.trace import Trace
from lensvllm.views.captions import quoted
from lensvllm.views.summaries.comparison import place
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure

SAMPLING, RUN, BATCH, CACHE = "sampling", "run to run", "batch size", "prefix cache"


@dataclass(frozen=True, repr=False, eq=False)
class BatchSensitivity(Summarized):
    """What ``batch_sensitivity`` returns. It prints as its ``summary`` and ``runs``.

    >>> batch_sensitivity(llm, "The future of AI is").causes
    """

    runs: pd.DataFrame
    """A line for each run, against the run that it is compared with."""
    trace: Trace
    """The captured runs, with the labels ``run`` and ``batch_size``."""
    comparisons: dict[int, Comparison]
    """By batch size: the first captured request of the smallest batch against each copy."""
    _engine: dict[str, Any]

    @cached_property
    def causes(self) -> tuple[str, ...]:
        """Of ``"sampling"``, ``"run to run"``, ``"batch size"`` and ``"prefix cache"``: those seen.

        Runs that do not even repeat hide what batch size and cache add, so those are not named.

        >>> result.causes
        """
        unsteady = self._differs("control", "captured control")
        seen = {
            SAMPLING: self._changes("unseeded"),
            RUN: unsteady,
            BATCH: self._differs("cold", "captured") and not unsteady,
            CACHE: self._differs("warm") and not unsteady,
        }
        return tuple(cause for cause, is_seen in seen.items() if is_seen)

    @property
    def reproduced(self) -> bool | None:
        """Whether capture shows what the plain runs do: drift, and changed tokens if they have any.

        ``None`` if the plain runs do not differ, sampling aside.

        >>> result.reproduced
        """
        if not self._differs("cold", "control", "warm"):
            return None
        plain, captured = ("cold", "control"), ("captured", "captured control")
        if not (self._differs(*plain) and self._differs(*captured)):
            return False
        return self._changes(*captured) or not self._changes(*plain, "warm")

    @cached_property
    def remedies(self) -> tuple[str, ...]:
        """What to change, for these causes on this engine.

        >>> result.remedies
        """
        return tuple(self._remedies())

    @cached_property
    def summary(self) -> str:
        """The findings and the remedies in plain words.

        >>> result.summary
        """
        findings = [*self._sampling(), *self._drift(), *self._cache(), *self._captured()]
        remedies = [f"Remedy: {remedy}" for remedy in self.remedies]
        return "\n".join([*findings, *shortfalls(self.runs), *remedies])

    def plot(self, batch_size: int | None = None, *, theme: str | None = None) -> Figure:
        """One size's error by layer and token: by default the smallest batch that differs.

        >>> result.plot(batch_size=20)
        """
        sizes = list(self.comparisons)
        if batch_size is None:
            changed = [n for n in sizes if self.comparisons[n].changed_token]
            batch_size = (changed or self._differing_sizes() or sizes[-1:])[0]
        if (batch_size := integer(batch_size, "batch_size")) not in sizes:
            raise UsageError(f"batch_size={batch_size} was not run. Choose one of {sizes}.")
        return self.comparisons[batch_size].plot(theme=theme)

    def _summarize(self) -> Summary:
        runs = self.runs.drop(columns="output")
        return Summary(sentences=self.summary.split("\n"), tables={"runs": runs})

    def _of(self, *names: str) -> pd.DataFrame:
        return self.runs[self.runs["run"].isin(names)]

    def _changes(self, *names: str) -> bool:
        return bool(self._of(*names)["changed"].any())

    def _differs(self, *names: str) -> bool:
        return bool((self._of(*names)[["changed", "logprob_error", "error"]] > 0).any(axis=None))

    def _differing_sizes(self) -> list[int]:
        return [size for size, one in self.comparisons.items() if not one.identical]

    def _effect(self, *names: str) -> str:
        runs = self._of(*names)
        changed = runs[runs["changed"] > 0]
        drift = f"log-probabilities moved by up to {runs['logprob_error'].max():.2g}"
        if changed.empty:
            return f"{drift}, and no token changed"
        first = changed.iloc[0]
        return (
            f"{drift}, and in a batch of {first.batch_size} the answer changed at position "
            f"{first.position}, where the top two candidates were {first.gap:.2g} nats apart"
        )

    def _sampling(self) -> Iterator[str]:
        if len(self._of("unseeded")):
            outcome = "gave different answers" if self._changes("unseeded") else "happened to agree"
            yield (
                f"These params sample without a seed, and two equal runs {outcome}. That is "
                "chance, not batching. All other runs used one seed, which leaves numerical drift."
            )

    def _drift(self) -> Iterator[str]:
        sizes = ", ".join(map(str, self.comparisons))
        if self._differs("control"):
            yield (
                f"The same batch, run twice, does not repeat: {self._effect('control')}. So what "
                f"the batch size adds cannot be told apart. Across sizes, {self._effect('cold')}."
            )
        elif self._differs("cold"):
            yield (
                f"The batch size causes numerical drift: across batches of {sizes}, "
                f"{self._effect('cold')}. The same batch, run twice, repeats exactly."
            )
        else:
            yield (
                f"No difference: batches of {sizes} gave the same tokens and log-probabilities, "
                "bit for bit, and so did a second run."
            )

    def _cache(self) -> Iterator[str]:
        if not self._engine["has_cache"]:
            yield "The prefix cache is off, so it is no cause."
        elif self._of("warm").empty:
            yield "This prompt is too short to come from the prefix cache, so that is no cause."
        elif self._differs("warm"):
            yield f"With a warm prefix cache, against a cold one, {self._effect('warm')}."
        else:
            yield "A warm prefix cache gave the same as a cold one."

    def _captured(self) -> Iterator[str]:
        if sizes := self._differing_sizes():
            first = self.comparisons[sizes[0]].first_difference
            flips = self._of("captured")["flips"].sum()
            if first is not None:
                yield (
                    f"Under capture, activations first differ in a batch of {sizes[0]}, at "
                    f"position {first.position} ({quoted(first.token_text)}), in {place(first)}, "
                    f"with an error of {first.error:.2g}."
                    + f" Experts flipped {flips:,} times."
                    * bool(flips)
                )
        elif self._differs("captured"):
            yield (
                "Under capture the recorded activations are identical and the log-probabilities "
                "are not, so the drift arises after them, as in the output head."
            )
        else:
            yield "Under capture, the activations are identical at every size."
        if self._differs("captured control") and not self._differs("control"):
            yield "Under capture, the same batch does not repeat when run twice."
        if self.reproduced is False:
            yield self._not_reproduced()
        elif self.reproduced is None and self._differs("captured"):
            yield "That drift shows only under capture, which runs without compiled code."

    def _not_reproduced(self) -> str:
        opening = "The divergence does not reproduce under capture"
        if not self._differs("cold", "control"):
            return f"{opening}, which never reads the prefix cache."
        if self._differs("captured", "captured control"):
            return f"{opening} in full: the drift is there, but it changes no token."
        if self._engine["is_compiled"]:
            return f"{opening}, which runs eagerly: compiled code or graphs are the likely cause."
        return f"{opening}, although this engine runs eagerly either way. It may come and go."

    def _remedies(self) -> Iterator[str]:
        engine, causes = self._engine, set(self.causes)
        if len(self._of("unseeded")):
            yield "Give SamplingParams a seed, or use temperature=0."
        if not causes - {SAMPLING}:
            return
        if CACHE in causes:
            yield "Build the LLM with enable_prefix_caching=False."
        plain, captured = ("cold", "control"), ("captured", "captured control")
        if engine["is_compiled"] and self._differs(*plain) and not self._differs(*captured):
            yield "Build the LLM with enforce_eager=True."
        if engine["can_be_invariant"] and not engine["is_invariant"]:
            yield (
                "Set VLLM_BATCH_INVARIANT=1 before the LLM is built. vLLM then uses slower kernels "
                "whose results do not depend on the batch."
            )
        if engine["is_quantized"] or engine["dtype"] != "float32":
            unquantized = "an unquantized checkpoint with " * engine["is_quantized"]
            yield f"Use {unquantized}dtype='float32'. Drift remains, but is far smaller."
        if BATCH in causes and not engine["can_be_invariant"]:
            yield (
                "For equal bits, run one request at a time, as with max_num_seqs=1. vLLM has no "
                "batch-invariant mode for this device."
            )


def shortfalls(runs: pd.DataFrame) -> Iterator[str]:
    for size, short in runs[runs["together"] < runs["batch_size"]].groupby("batch_size"):
        yield (
            f"The batch of {size} did not really have that size: in some runs, no step held "
            f"more than {short['together'].min()} of its requests. Raise max_tokens, or the "
            "LLM's max_num_batched_tokens or its room for the KV cache."
        )
