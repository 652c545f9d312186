"""A finished request, and the coordinates and table line that describe it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import is_integer, short
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.schema import REQUEST_COLUMNS, fill_value

_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens")
_INT64 = np.iinfo(np.int64)


def require_storable(settings: Mapping[str, Any], sample: int = 0) -> None:
    """Raise if a column of ``requests`` would hold another number than the one given."""
    for name in _SETTINGS:
        value: Any = settings.get(name)
        if not is_integer(value) or REQUEST_COLUMNS[name] != "int64":
            continue
        # vLLM gives each further sample of a prompt the next seed.
        last = int(value) + (settings.get("n", 1) - 1 - sample) * (name == "seed")
        if value < _INT64.min or last > _INT64.max:
            raise UsageError(
                f"{name}={short(value)} cannot be stored: a trace holds signed 64-bit integers. "
                f"Use a smaller one{', such as seed % 2**62' * (name == 'seed')}."
            )


@dataclass(frozen=True)
class Request:
    prompt_ids: np.ndarray
    output_ids: np.ndarray
    prompt_index: int
    sample: int = 0
    prompt: str | None = None
    output: str | None = None
    finish_reason: str = "length"
    lora: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """Sampling settings, as plain data."""
    roles: np.ndarray | None = None
    turns: np.ndarray | None = None
    """Like ``roles``: one for each token of prompt plus output, in a chat."""
    interventions: tuple[int, ...] = ()
    """Those that changed a row of it, by their place in the block's list."""
    missed: tuple[int, ...] = ()
    """Those that were meant for it, at positions that it does not have."""
    fingerprint: int | None = None
    """From ``collect``: a hash of the prompt as it was given."""

    @property
    def rows(self) -> int:
        """How many tokens passed through the model."""
        return len(self.prompt_ids) + max(len(self.output_ids) - 1, 0)

    @property
    def token_ids(self) -> np.ndarray:
        return np.concatenate([self.prompt_ids, self.output_ids]).astype(np.int32)

    def columns(
        self, number: int, positions: range | np.ndarray, steps: np.ndarray, vocabulary: Vocabulary
    ) -> dict[str, np.ndarray]:
        """Everything that is stored of the request besides its sites, by path."""
        all_ids, kept = self.token_ids, np.array(positions, np.int32)
        ids, count = all_ids[kept], len(kept)
        line = {
            "request": number,
            "prompt_index": self.prompt_index,
            "sample": self.sample,
            "prompt": vocabulary.decode(self.prompt_ids) if self.prompt is None else self.prompt,
            "output": vocabulary.decode(self.output_ids) if self.output is None else self.output,
            "prompt_tokens": len(self.prompt_ids),
            "output_tokens": len(self.output_ids),
            "finish_reason": self.finish_reason,
            "rows": count,
            "lora": self.lora,
            "interventions": ",".join(map(str, self.interventions)),
            "settings": json.dumps(self.settings, default=repr, skipkeys=True),
        }
        for name in _SETTINGS:
            value = self.settings.get(name)
            line[name] = fill_value(REQUEST_COLUMNS[name]) if value is None else value
        return {
            "request": np.full(count, number),
            "position": kept,
            "token_id": ids,
            "next_token_id": np.append(all_ids, -1)[kept + 1],
            "token_text": np.array(vocabulary.texts(ids.tolist()), object),
            "generated": kept >= len(self.prompt_ids),
            "special": vocabulary.is_special(ids),
            "step": steps,
            "role": np.full(count, "unknown", object) if self.roles is None else self.roles[kept],
            "turn": np.full(count, -1) if self.turns is None else self.turns[kept],
            "requests/token_ids": all_ids,
            **{
                f"requests/{name}": np.array([value], object if isinstance(value, str) else None)
                for name, value in line.items()
            },
        }
