"""A finished request, and the coordinates and table line that describe it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import is_integer, short
from lensvllm.plan.media import TEXT, Medium, modalities
from lensvllm.plan.message_parts import UNKNOWN, parts_of_completion
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store.schema import REQUEST_COLUMNS, fill_value

_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens")
_FIELDS = ("prompt_index", "sample", "finish_reason", "lora", "api_id")
_JSON = json.JSONEncoder(default=repr, skipkeys=True)
_INT64 = range(-(2**63), 2**63)


def require_storable(settings: Mapping[str, Any], sample: int = 0) -> None:
    """Raise if a column of ``requests`` would hold another number than the one given."""
    for name in _SETTINGS:
        value: Any = settings.get(name)
        if value is None or REQUEST_COLUMNS[name] != "int64" or not is_integer(value):
            continue
        # vLLM gives each further sample of a prompt the next seed.
        last = int(value) + (settings.get("n", 1) - 1 - sample) * (name == "seed")
        if value < _INT64.start or last >= _INT64.stop:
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
    parts: np.ndarray | None = None
    """Likewise: which part of the assistant's message it is."""
    interventions: tuple[int, ...] = ()
    """Those that changed a row of it, by their place in the block's list."""
    missed: tuple[int, ...] = ()
    """Those that were meant for it, at positions that it does not have."""
    fingerprint: int | None = None
    """From ``collect``: a hash of the prompt as it was given."""
    api_id: str = ""
    """The id that an async engine's caller gave it."""
    media: list[Medium] = field(default_factory=list)
    thumbnails: list[str] = field(default_factory=list)
    """For each of ``media``."""

    @property
    def rows(self) -> int:
        """How many tokens passed through the model."""
        return len(self.prompt_ids) + max(len(self.output_ids) - 1, 0)

    @property
    def token_ids(self) -> np.ndarray:
        return np.concatenate([self.prompt_ids, self.output_ids]).astype(np.int32, copy=False)

    def columns(
        self, number: int, positions: range | np.ndarray, steps: np.ndarray, vocabulary: Vocabulary
    ) -> dict[str, np.ndarray]:
        """Everything that is stored of the request besides its sites, by path."""
        return request_columns([self], number, [positions], steps, vocabulary)


def request_columns(
    requests: Sequence[Request],
    first_number: int,
    positions: Sequence[range | np.ndarray],
    steps: np.ndarray,
    vocabulary: Vocabulary,
) -> dict[str, np.ndarray]:
    """``Request.columns`` of several requests that follow each other."""
    counts = list(map(len, positions))
    table = _table(requests, vocabulary) | {"rows": counts}
    lines = {name: np.array(values, _dtype(name)) for name, values in table.items()}
    lines["request"] = first_number + np.arange(len(requests))
    all_ids = np.concatenate([ids for one in requests for ids in (one.prompt_ids, one.output_ids)])
    all_ids, lengths = all_ids.astype(np.int32), lines["prompt_tokens"] + lines["output_tokens"]
    kept = np.fromiter(chain.from_iterable(positions), np.int32, sum(counts))
    if ((kept < 0) | (kept >= np.repeat(lengths, counts))).any():
        raise IndexError("A row lies outside its request's tokens.")
    ends = np.repeat(lengths.cumsum(), counts)
    places = ends - np.repeat(lengths, counts) + kept
    ids = all_ids[places]
    roles, turns = np.empty(len(kept), object), np.full(len(kept), -1)
    roles[:] = UNKNOWN
    parts = roles.copy()
    modality = np.empty(len(kept), object)
    modality[:] = TEXT
    for one, (start, end) in zip(requests, pairwise(accumulate(counts, initial=0)), strict=True):
        if one.media:
            modality[start:end] = modalities(one.media, one.rows)[kept[start:end]]
        if one.roles is not None:
            roles[start:end] = one.roles[kept[start:end]]
        if (own := _parts(one, vocabulary)) is not None:
            parts[start:end] = own[kept[start:end]]
        if one.turns is not None:
            turns[start:end] = one.turns[kept[start:end]]
    return {
        "request": np.repeat(lines["request"], counts),
        "position": kept,
        "token_id": ids,
        "next_token_id": np.where(places + 1 < ends, all_ids.take(places + 1, mode="clip"), -1),
        "token_text": np.array(vocabulary.texts(ids), object),
        "generated": kept >= np.repeat(lines["prompt_tokens"], counts),
        "special": vocabulary.is_special(ids),
        "step": steps,
        "role": roles,
        "turn": turns,
        "message_part": parts,
        "modality": modality,
        "requests/token_ids": all_ids,
        **{f"requests/{name}": values for name, values in lines.items()},
    }


def _parts(request: Request, vocabulary: Vocabulary) -> np.ndarray | None:
    if request.parts is not None or len(request.output_ids) < 2:
        return request.parts
    if (found := parts_of_completion(vocabulary, request.prompt_ids, request.output_ids)) is None:
        return None
    return np.concatenate([np.full(len(request.prompt_ids), UNKNOWN, object), found])


def _table(requests: Sequence[Request], vocabulary: Vocabulary) -> dict[str, list[Any]]:
    """The columns of ``requests`` that do not depend on the store."""

    def text(given: str | None, ids: np.ndarray) -> str:
        return vocabulary.decode(ids) if given is None else given

    table = {name: [getattr(one, name) for one in requests] for name in _FIELDS}
    for name in _SETTINGS:
        fill, given = fill_value(REQUEST_COLUMNS[name]), (r.settings.get(name) for r in requests)
        table[name] = [fill if value is None else value for value in given]
    return table | {
        "prompt": [text(one.prompt, one.prompt_ids) for one in requests],
        "output": [text(one.output, one.output_ids) for one in requests],
        "prompt_tokens": [len(one.prompt_ids) for one in requests],
        "output_tokens": [len(one.output_ids) for one in requests],
        "interventions": [",".join(map(str, one.interventions)) for one in requests],
        "media": [_JSON.encode(one.media) for one in requests],
        "thumbnails": [_JSON.encode(one.thumbnails) if one.media else "" for one in requests],
        "settings": [_JSON.encode(one.settings) for one in requests],
    }


def _dtype(column: str) -> Any:
    return object if (dtype := REQUEST_COLUMNS.get(column, "string")) == "string" else dtype
