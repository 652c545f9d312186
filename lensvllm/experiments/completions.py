"""Running given completions through the model as if it had generated them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import read_prompts, require_generation
from lensvllm.engine.client.request_ledger import chat_roles
from lensvllm.errors import EngineError, UsageError
from lensvllm.experiments.questions import Prompt
from lensvllm.interventions.plan import Interventions
from lensvllm.recording.capture import record
from lensvllm.recording.options import CaptureOptions
from lensvllm.store.request import Request
from lensvllm.store.snapshot import Snapshot


def read_completions(
    client: Client,
    prompts: Sequence[Prompt],
    completions: Sequence[Sequence[int]],
    options: CaptureOptions,
    interventions: Interventions,
) -> Snapshot:
    """Each prompt and its completion are read as one prompt.

    Interventions still count positions in the prompt alone: ``-1`` is its last token, and
    ``"generated"`` is the completion.
    """
    require_generation(client)
    whole = [[*prompt.ids, *ids] for prompt, ids in zip(prompts, completions, strict=True)]
    longest = client.config.model_config.max_model_len - 1
    for prompt, ids in zip(prompts, whole, strict=True):
        if len(ids) > longest:
            raise UsageError(
                f"With its completion, {prompt.name} has {len(ids):,} tokens, and this LLM reads "
                f"at most {longest:,}. Shorten them, or build it with a larger max_model_len."
            )
    with record(client, None, options, interventions, "w-", False) as sink:
        sink.block.as_asked = lambda number, request: as_asked(client, prompts[number], request)
        read_prompts(client, whole)
    if len((recorded := sink.source.snapshot()).requests) != len(whole):
        raise EngineError("vLLM did not finish every request. Its log says why.")
    return recorded


def as_asked(client: Client, prompt: Prompt, request: Request) -> Request:
    """The request as interventions are to see it: the prompt alone, with any roles."""
    request = replace(request, prompt_ids=request.prompt_ids[: len(prompt.ids)])
    roles = chat_roles(client.vocabulary, prompt.chat)
    return roles(request) if roles else request


def predicting_rows(recorded: Snapshot, number: int, prompt: Prompt) -> np.ndarray:
    """Of a capture of whole prompts: the row before each token of a request's completion."""
    span = recorded.row_span(number)
    return np.arange(span.start + len(prompt.ids) - 1, span.stop - 1)
