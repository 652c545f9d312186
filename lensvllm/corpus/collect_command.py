"""``lensvllm collect``: everything that can be wrong without a model is found before it loads."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from lensvllm.analysis.rows.labelling import TAKEN_NAMES
from lensvllm.corpus.collect import check_rows_kept, collect, require_same_settings
from lensvllm.corpus.prompt_files import PromptFile
from lensvllm.corpus.prompts import Corpus
from lensvllm.engine.client.offline_llm.feeder import build_engine, build_params, describe_params
from lensvllm.errors import UsageError
from lensvllm.plan.sites import resolve_sites
from lensvllm.store.corpus import Collected
from lensvllm.store.labels import KIND_NAMES
from lensvllm.store.location import Location
from lensvllm.store.write_access import write_errors, writer_lock
from lensvllm.trace import Trace


class _AsChat:
    def __init__(self, prompts: PromptFile) -> None:
        self._prompts = prompts

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[Any]:
        for prompt in self._prompts:
            yield [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def collect_file(
    model: str,
    path: str,
    store: str,
    *,
    engine: dict[str, Any],
    params: dict[str, Any] | None,
    chat: bool = False,
    column: str | None = None,
    encoding: str | None = None,
    mode: str = "a",
    **options: Any,
) -> Trace:
    """``engine`` and ``params`` are arguments for ``LLM`` and ``SamplingParams``."""
    if "sites" in options:
        resolve_sites(options["sites"])
    check_rows_kept(options.get("tokens", "all"), generates=params is not None)
    file = PromptFile(path, column, encoding)
    prompts, labels = _AsChat(file) if chat else file, _with_free_names(file.labels)
    corpus, location = Corpus(prompts, labels), Location.parse(store)
    kinds = [f"{n} ({KIND_NAMES[label.values.dtype.kind]})" for n, label in corpus.labels.items()]
    _note(f"{len(file):,} prompts" + f", labelled with {', '.join(kinds)}" * bool(kinds) + ".")
    stored = Collected.read(location, mode)
    with write_errors(location), writer_lock(location), open(os.devnull, "wb") as nowhere:
        corpus.remaining(stored, 1, nowhere)
    sampling = None if params is None else build_params(params)
    require_same_settings(stored, {"params": describe_params(sampling), "labels": sorted(labels)})
    if params is None:
        # Every step is recorded, and so runs eagerly: compiling would only delay the start.
        engine = {"enforce_eager": True, **engine}
    llm = build_engine(model, engine)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _note(message)
        return collect(llm, prompts, store, params=sampling, labels=labels, mode=mode, **options)


def _with_free_names(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Files often have an ``output`` or a ``role``, and a trace has its own."""
    labels = {}
    for name, values in columns.items():
        free = f"label_{name}" if name in TAKEN_NAMES or not name else name
        if free != name:
            if free in columns:
                raise UsageError(f"A label cannot be called {name!r}. Rename that column.")
            _note(f"The column {name!r} becomes the label {free!r}, as a trace uses that name.")
        labels[free] = values
    return labels


def _note(message: object) -> None:
    # Unlike print, this keeps clear of the progress bar's line.
    tqdm.write(f"lensvllm: {message}", file=sys.stderr)
