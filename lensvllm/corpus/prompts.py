"""A corpus as ``collect`` sees it: numbered prompts, their labels, and what is still to do."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, Sized
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pandas as pd

from lensvllm.analysis.rows.labelling import check_new_names, label_values
from lensvllm.corpus.formats.rows import BadRowError
from lensvllm.corpus.formats.tables import table_rows
from lensvllm.corpus.prompt_columns import Column, PromptColumns, from_sharegpt
from lensvllm.corpus.prompt_table import PromptTable
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import plain, short
from lensvllm.plan.images import as_picture, picture_hash
from lensvllm.plan.prompts import plain_prompt
from lensvllm.store.corpus import Collected
from lensvllm.store.labels import Label

_LONGEST_RANGE, _PRINTED_WHOLE = 1 << 27, 1000
_START_AGAIN = "Pass the same prompts in the same order, or mode='w' to start again."


@dataclass(frozen=True)
class Item:
    index: int
    prompt: Any
    """A text, a dict of vLLM's, a list of messages, or ``None`` for a skipped row."""
    own_settings: dict[str, Any] = field(default_factory=dict)
    stored_samples: frozenset[int] = frozenset()

    @property
    def fingerprint(self) -> int:
        given = [self.prompt, self.own_settings] if self.own_settings else self.prompt
        text = json.dumps(given, sort_keys=True, default=_as_text)
        digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


class Corpus:
    def __init__(
        self,
        prompts: Any,
        labels: Any,
        column: Column = None,
        lists: Mapping[str, int] | None = None,
        own_settings: Callable[[int], dict[str, Any]] = lambda index: {},
    ) -> None:
        """``lists`` has the length of each argument that gives a prompt its ``own_settings``."""
        if (rows := table_rows(prompts)) is not None:
            prompts = PromptTable(rows, PromptColumns(column, "column="), "pass_empty")
        elif hasattr(type(prompts), "columns"):
            # A table of pyarrow or polars would give its columns as the prompts.
            raise WrongTypeError(
                f"prompts is a table of {type(prompts).__module__.partition('.')[0]}. Make it a "
                "pandas DataFrame, as with .to_pandas()."
            )
        elif isinstance(prompts, str | bytes | os.PathLike | Mapping | Set) or not (
            isinstance(prompts, Iterable) or hasattr(prompts, "__getitem__")
        ):
            raise WrongTypeError(
                "prompts must be a DataFrame, a Dataset, or an iterable in a fixed order, not a "
                f"{type(prompts).__name__}. Put one prompt in a list, take one split of a dataset, "
                "or give a file to the command: lensvllm collect MODEL PROMPTS STORE."
            )
        elif column is not None:
            raise UsageError(
                f"column= needs a DataFrame or a datasets.Dataset, not a {type(prompts).__name__}. "
                "Make one of it, or pass the prompts alone, as in (row['text'] for row in rows)."
            )
        table = prompts if isinstance(prompts, PromptTable) else None
        self._prompts = prompts
        self.total = len(prompts) if isinstance(prompts, Sized) else None
        self.labels = _encode_labels(table and table.labels, self.total)
        """With one code a prompt."""
        self.labels |= _encode_labels(labels, self.total)
        self._own_settings = own_settings
        self._lengths = {f"The label {n!r}": len(one.codes) for n, one in self.labels.items()}
        self._lengths |= lists or {}
        if self.total is not None:
            self._require_lengths(self.total)
        if self.total is None:
            self.total = min(self._lengths.values(), default=None)
        elif table:
            self.total -= len(table.skipped)

    def remaining(self, stored: Collected, samples: int, spill: IO[bytes]) -> Iterator[Item]:
        """Hold the stored part against the input now, and give the rest as it is asked for.

        Prompts that were skipped earlier can be many and long, so they wait in ``spill``.
        """
        items, count, spilled = self._items(), 0, 0
        for item in islice(items, stored.reach):
            done, fingerprint = stored.of_prompt(item.index)
            if fingerprint not in (None, item.fingerprint):
                raise UsageError(
                    f"Cannot resume: prompt {item.index} is now {reprlib.repr(item.prompt)}, "
                    f"and the store holds another, or ran it with other params or another LoRA "
                    f"adapter. {_START_AGAIN}"
                )
            if len(done) < samples and item.prompt is not None:
                pickle.dump(replace(item, stored_samples=done), spill)
                spilled += 1
            count += 1
        if count < stored.reach:
            raise UsageError(
                f"Cannot resume: there are {count:,} prompts, and the store has reached prompt "
                f"{stored.reach - 1:,}. {_START_AGAIN} A generator can be read only once."
            )
        first = list(islice(items, 1))
        if not count and not first:
            raise UsageError("There are no prompts. A generator can be read only once.")
        spill.seek(0)
        rest = (item for item in chain(first, items) if item.prompt is not None)
        return chain((pickle.load(spill) for _ in range(spilled)), rest)

    def _items(self) -> Iterator[Item]:
        count = 0
        for index, prompt in enumerate(self._prompts):
            for name, length in self._lengths.items():
                if index == length:
                    raise _mismatch(name, index, "more")
            is_skipped = prompt is None and isinstance(self._prompts, PromptTable)
            read = None if is_skipped else _prompt(prompt, f"Prompt {index}")
            yield Item(index, read, self._own_settings(index))
            count += 1
        self._require_lengths(count)

    def _require_lengths(self, count: int) -> None:
        for name, length in self._lengths.items():
            if length != count:
                raise _mismatch(name, length, f"{count:,}")


def _as_text(value: Any) -> str:
    """The same in every process, and another for other pixels or samples."""
    if (picture := as_picture(value)) is not None:
        return picture_hash(picture)
    if hasattr(value, "detach"):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu" and value.size > _PRINTED_WHOLE:
        return hashlib.blake2b(value.tobytes()).hexdigest()
    return str(value)


def _prompt(given: Any, name: str) -> Any:
    if isinstance(given, Mapping) and "multi_modal_data" in given:
        return dict(given)
    try:
        is_turns = isinstance(given, np.ndarray) and given.dtype == object
        return plain_prompt(from_sharegpt(given.tolist() if is_turns else given), name)
    except BadRowError as error:
        raise UsageError(f"{name}: {error}.") from None
    except WrongTypeError as error:
        advice = " Records with other entries go in a table: pandas.DataFrame(records)."
        raise WrongTypeError(f"{error}{advice * isinstance(given, Mapping)}") from None


def _encode_labels(labels: Any, total: int | None) -> dict[str, Label]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping | pd.DataFrame):
        raise WrongTypeError(
            f"labels must be a dict of lists or a DataFrame, such as {{'domain': [...]}}, "
            f"not a {type(labels).__name__}."
        )
    check_new_names(labels, "labels={'domain': [...]}")
    columns = {name: plain(labels[name]) for name in labels}
    for name, given in columns.items():
        if isinstance(given, Iterable) and not isinstance(given, str):
            if isinstance(given, Mapping | Set) or not isinstance(given, Sized):
                raise WrongTypeError(
                    f"The label {name!r} needs a list with one value a prompt, not a "
                    f"{type(given).__name__}."
                )
            if isinstance(given, range) and total is None and given[_LONGEST_RANGE:]:
                raise UsageError(f"The label {name!r} is {short(given)}. Give one value a prompt.")
            total = len(given) if total is None else total
            if len(given) != total:
                raise _mismatch(f"The label {name!r}", len(given), f"{total:,}")
    encoded = {}
    for name, given in columns.items():
        if total is None:
            raise UsageError(
                f"The label {name!r} has one value for all prompts, whose number is not known. "
                f"Give it when the run has ended: trace.label({name}={given!r})."
            )
        encoded[name] = Label.encode(name, "request", label_values(name, given, total))
    return encoded


def _mismatch(name: str, values: int, prompts: str) -> UsageError:
    return UsageError(
        f"{name} has {values:,} values, and there are {prompts} prompts. "
        "Give one value a prompt, with None where there is none."
    )
