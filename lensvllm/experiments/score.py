"""``score``: how likely the model finds given completions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.analysis.arguments import number_among, require_room
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.errors import each_warning_once
from lensvllm.experiments.completions import predicting_rows, read_completions
from lensvllm.experiments.questions import prompt_coordinates, tokenized_prompts, with_completions
from lensvllm.interventions.plan import Interventions
from lensvllm.recording.options import CaptureOptions
from lensvllm.views.captions import base_name
from lensvllm.views.markup import count, shorten, tail
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Summarized):
    """What ``score`` returns.

    >>> scores.logprob / scores.logprob.tokens
    """

    logprob: xr.DataArray
    """(prompt): the sum over the completion's ``tokens``, in nats."""
    token_logprob: xr.DataArray
    """(prompt, token), with each ``token_text``. It is NaN past a completion's end."""

    def plot(self, prompt: int = 0, *, theme: str | None = None) -> Figure:
        """One completion's log-probabilities, token by token, as a plotly figure.

        >>> scores.plot(prompt=1)
        """
        from lensvllm.views.figures.scores import scores

        prompt = number_among("prompt", prompt, range(len(self.logprob)), "this result")
        return scores(self.token_logprob[prompt], theme)

    def _summarize(self) -> Summary:
        found = self.logprob
        table = {
            "prompt_text": [tail(text, 40) for text in found["prompt_text"].values],
            "completion": [shorten(text, 40) for text in found["completion"].values],
            "tokens": found["tokens"].values,
            "logprob": found.values,
        }
        return Summary(
            "Scores",
            f"{base_name(found.attrs['model'])}, {count(len(found), 'completion')}",
            tables={"scores": pd.DataFrame(table, found.indexes["prompt"])},
            float_format=".3f",
            most_lines=20,
        )


@each_warning_once()
def score(llm: Any, prompts: Any, completions: Any, interventions: Interventions = ()) -> Scores:
    """The log-probability of each completion after its prompt, in all and by token.

    Args:
        llm: An ordinary ``vllm.LLM``.
        prompts: One or several: texts, lists of token ids or chats. A chat that ends with the
            assistant goes on inside that message.
        completions: Texts or lists of token ids: one for each prompt, one for all, or several for
            one prompt. No end token is added.
        interventions: As for ``capture``. Each completion is one request, and counts as generated.

    >>> score(llm, "The capital of France is", [" Paris", " Tokyo"]).logprob
    """
    client = Client(llm)
    asked, ids = with_completions(
        client, tokenized_prompts(client, prompts, "prompts", "predict"), completions
    )
    shape = len(ids), max(map(len, ids))
    require_room("score()", shape, "Score fewer completions at a time.")
    options = CaptureOptions("next_logprob", tokens="prompt")
    recorded = read_completions(client, asked, ids, options, interventions)
    logprobs, vocabulary = recorded.rows["next_logprob"].values, client.vocabulary
    values, texts = np.full(shape, np.nan), np.full(shape, "", object)
    sums = np.zeros(len(ids))
    for number, (prompt, own) in enumerate(zip(asked, ids, strict=True)):
        values[number, : len(own)] = found = logprobs[predicting_rows(recorded, number, prompt)]
        texts[number, : len(own)], sums[number] = vocabulary.texts(own), found.sum(dtype=float)
    coordinates = prompt_coordinates(client, asked) | {
        "completion": ("prompt", np.array(list(map(vocabulary.decode, ids)), object)),
        "tokens": ("prompt", list(map(len, ids))),
    }
    dims, about = ("prompt", "token"), {"model": client.model}
    by_token = coordinates | {"token": np.arange(shape[1]), "token_text": (dims, texts)}
    return Scores(
        xr.DataArray(sums, coordinates, "prompt", "logprob", about),
        xr.DataArray(values, by_token, dims, "token_logprob", about),
    )
