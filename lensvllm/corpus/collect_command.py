"""``lensvllm collect``: everything that can be wrong without a model is found before it loads."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from lensvllm.corpus.collect import check_rows_kept, collect, require_same_settings
from lensvllm.corpus.prompt_files import read_prompt_file
from lensvllm.corpus.prompt_table import PromptTable
from lensvllm.corpus.prompts import Corpus
from lensvllm.engine.client.offline_llm.feeder import build_engine, build_params, describe_params
from lensvllm.plan.sites import resolve_sites
from lensvllm.store.corpus import Collected
from lensvllm.store.labels import KIND_NAMES
from lensvllm.store.location import Location
from lensvllm.store.write_access import write_errors, writer_lock
from lensvllm.trace import Trace

_EXPLAINED_ROWS = 20
_SHOWN_CHARACTERS = 300


def collect_file(
    model: str,
    path: str,
    store: str,
    *,
    engine: dict[str, Any],
    params: dict[str, Any] | None,
    reading: dict[str, Any],
    mode: str = "a",
    **options: Any,
) -> Trace:
    """The three dicts are arguments for ``LLM``, ``SamplingParams`` and ``read_prompt_file``."""
    if "sites" in options:
        resolve_sites(options["sites"])
    check_rows_kept(options.get("tokens", "all"), generates=params is not None)
    with _warnings_as_notes():
        prompts = read_prompt_file(path, **reading)
    corpus, location = Corpus(prompts, None), Location.parse(store)
    _describe(prompts, corpus)
    stored = Collected.read(location, mode)
    with write_errors(location), writer_lock(location), open(os.devnull, "wb") as nowhere:
        corpus.remaining(stored, 1, nowhere)
    sampling = None if params is None else build_params(params)
    settings = {"params": describe_params(sampling), "labels": sorted(corpus.labels)}
    require_same_settings(stored, settings)
    if params is None:
        # Every step is recorded, and so runs eagerly: compiling would only delay the start.
        engine = {"enforce_eager": True, **engine}
    llm = build_engine(model, engine)
    with _warnings_as_notes():
        return collect(llm, prompts, store, params=sampling, mode=mode, **options)


def _describe(prompts: PromptTable, corpus: Corpus) -> None:
    """Say how the file was read, while there is time to stop."""
    skipped = list(prompts.skipped.items())
    for place, problem in skipped[:_EXPLAINED_ROWS]:
        _note(f"Skipping {place}: {problem}.")
    if rest := skipped[_EXPLAINED_ROWS:]:
        _note(f"Skipping {len(rest):,} more: {', '.join(place for place, _ in rest)}.")
    kinds = [f"{n} ({KIND_NAMES[label.values.dtype.kind]})" for n, label in corpus.labels.items()]
    columns = " and ".join(map(repr, prompts.chosen))
    _note(
        f"{corpus.total:,} prompts"
        + f" from {columns}" * bool(columns)
        + f", labelled with {', '.join(kinds)}" * bool(kinds)
        + "."
    )
    place, prompt = prompts.example
    if isinstance(prompt, list):
        turns = [f"{message['role']}: {_shown(message.get('content'))}" for message in prompt]
        more = f"\n  and {len(turns) - 4:,} more messages" * (len(turns) > 4)
        seen = "these messages in its chat template:\n  " + "\n  ".join(turns[:4]) + more
    elif isinstance(prompt, str):
        seen = f"this text, with no chat template:\n  {_shown(prompt)}"
    else:
        seen = f"these token ids:\n  {_shown(prompt['prompt_token_ids'])}"
    _note(f"For {place}, the model sees {seen}")


def _shown(content: object) -> str:
    """Both ends, since the last column of a prompt comes last."""
    text, half = repr(content), _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _note(message)
        yield


def _note(message: object) -> None:
    # Unlike print, this keeps clear of the progress bar's line.
    tqdm.write(f"lensvllm: {message}", file=sys.stderr)
