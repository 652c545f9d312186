"""The number by which a patching sweep judges a prompt's next token."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.unembed import read_out
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UsageError, WrongTypeError, warn
from lensvllm.experiments.questions import answer_pairs
from lensvllm.plan.arguments import short

_LOGITS_AT_ONCE = 1 << 22
_FRACTION_BITS = {"bfloat16": 7, "float16": 10}


class Metric:
    def __init__(
        self, client: Client, facts: ModelFacts, answers: Any, metric: Any, pairs: int
    ) -> None:
        self._client, self._facts, self._own = client, facts, metric
        if (answers is None) == (metric is None):
            raise UsageError(
                "patching_sweep needs either answers=(right, wrong), for a logit difference, or "
                f"metric=, a function of the logits; got {'neither' if metric is None else 'both'}."
            )
        if metric is None:
            tokens, self._columns = np.unique(
                answer_pairs(client, answers, pairs), return_inverse=True
            )
            self._tokens: list[int] = tokens.tolist()
            right, wrong = client.vocabulary.texts(tokens[self._columns[0]])
            is_shared = (self._columns == self._columns[0]).all()
            self.name = f"logit of {right!r} minus {wrong!r}" if is_shared else "logit difference"
        elif callable(metric):
            self._tokens, own = list(range(facts.vocabulary_size)), getattr(metric, "__name__", "")
            self.name = f"metric {own}" if own.isidentifier() else "metric"
        else:
            raise WrongTypeError(
                f"metric={short(metric)} must be a function from the logits to a number."
            )

    def measure(self, streams: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """From what the head reads, which is far smaller than its logits, and each row's pair."""
        count = max(_LOGITS_AT_ONCE // len(self._tokens), 1)
        pieces = (streams[start : start + count] for start in range(0, len(streams), count))
        rows = (row for piece in pieces for row in self._read(piece)["logits"])
        return np.array([self._number(row, pair) for row, pair in zip(rows, pairs, strict=True)])

    def check_gap(self, ends: np.ndarray, clean: float, corrupted: float) -> int:
        """Every share is a share of this gap. Returns the first prompt's likeliest next token."""
        if clean == corrupted:
            raise UsageError(
                f"The {self.name} is {clean:.6g} on both prompts, so a patch has nothing to "
                "recover. Choose prompts or answers that the model tells apart."
            )
        found, dtype = self._read(ends[[0, -1]]), self._facts.settings.model["dtype"]
        if dtype in _FRACTION_BITS and self._own is None:
            step = 2 ** (np.floor(np.log2(np.abs(found["logits"]).max())) - _FRACTION_BITS[dtype])
            if (share := step / abs(clean - corrupted)) > 0.05:
                warn(
                    f"In {dtype}, these logits move in steps of {step:g}, which is {share:.0%} of "
                    "the gap between the prompts. For a finer map, use dtype='float32'."
                )
        return int(found["token_ids"][0, 0])

    def _read(self, streams: np.ndarray) -> dict[str, np.ndarray]:
        return read_out(self._client, self._facts, streams, np.array(-1), 1, self._tokens)

    def _number(self, logits: np.ndarray, pair: int) -> float:
        logits = logits.astype(np.float64)
        given = (
            np.subtract(*logits[self._columns[pair]]) if self._own is None else self._own(logits)
        )
        value = given.item() if getattr(given, "shape", None) == () else given
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UsageError(f"The {self.name} must be one finite number, and is {given!r:.80}.")
        return float(value)
