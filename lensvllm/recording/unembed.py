"""Reading vectors as tokens: the user's own, and a capture's rows for the lens and logprobs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.unembed import read_out
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.arguments import flag
from lensvllm.plan.recording import FINAL, Recording
from lensvllm.plan.vectors import as_array, shape_of
from lensvllm.recording.planning import check_candidates

MOST_RESULTS = 1 << 20

Reader = Callable[..., dict[str, np.ndarray]]
"""``read_out``, without its first two arguments."""


def unembed(llm: Any, vectors: Any, *, candidates: int = 5, norm: bool = True) -> xr.Dataset:
    """Read directions of the residual stream as tokens, through the model's own norm and head.

    Args:
        llm: An ordinary ``vllm.LLM``.
        vectors: (..., hidden), as numpy, torch or xarray. An xarray keeps its labels.
        candidates: How many tokens to give for each, likeliest first.
        norm: Apply the final norm first, as the model does.

    Returns:
        ``token_id``, ``token_text`` and ``logprob`` along ``candidate``, and the ``entropy``.
        A trace's own tokens come back as ``input_token_id`` and ``input_token_text``. One call
        gives at most 1,048,576 tokens.

    >>> unembed(llm, direction).token_text.values
    """
    client = Client(llm)
    if "hidden" in getattr(vectors, "dims", ()):
        vectors = vectors.transpose(..., "hidden")
    facts = discover(client)
    if problem := facts.problem("next_logprob"):
        raise UnsupportedError(f"unembed() cannot read vectors with {facts.model}: {problem}.")
    count = check_candidates(facts, candidates)
    _require_few(shape := shape_of(vectors, "vectors"), count)
    if shape[-1:] != (facts.hidden,) or 0 in shape:
        raise UsageError(
            f"vectors has shape {shape}, and the stream of {facts.model} is {facts.hidden} "
            f"wide. Give (..., {facts.hidden})."
        )
    values = as_array(vectors, "vectors")
    found = read_out(client, facts, values, np.array(-1), count, norm=flag(norm, "norm"))
    if np.isnan(found["entropy"]).any():
        raise UsageError(
            f"vectors holds values as large as {np.abs(values).max():.3g}, which overflow in "
            f"{facts.model}. Scale them down."
        )
    numbered = ["vector"] if values.ndim == 2 else [f"dim_{i}" for i in range(values.ndim - 1)]
    dims, ids = tuple(getattr(vectors, "dims", [*numbered, ""])[:-1]), found["token_ids"]
    texts = np.array(client.vocabulary.texts(ids.ravel().tolist()), object)
    ranked = {"token_id": ids, "token_text": texts.reshape(ids.shape), "logprob": found["logprobs"]}
    variables = {name: ((*dims, "candidate"), one) for name, one in ranked.items()}
    coordinates = {
        # A trace's rows have a token_id of their own.
        f"input_{name}" if name in ranked else name: one.variable
        for name, one in getattr(vectors, "coords", {}).items()
        if set(one.dims) <= set(dims)
    }
    return xr.Dataset(variables | {"entropy": (dims, found["entropy"])}, coordinates)


def _require_few(shape: tuple[int, ...], candidates: int) -> None:
    if (count := math.prod(shape[:-1])) * candidates > MOST_RESULTS:
        raise UsageError(
            f"unembed() gives at most {MOST_RESULTS:,} tokens, and {count:,} vectors with "
            f"candidates={candidates} make more. Give fewer, or capture with sites='lens'."
        )


def read_out_sites(
    recording: Recording, read: Reader, values: dict[str, np.ndarray], next_ids: np.ndarray
) -> dict[str, np.ndarray]:
    """The sites that are read out of some rows' spooled streams."""
    layout = recording.layout
    sites: dict[str, np.ndarray] = {}
    options = layout.widths.get("candidate", 1), layout.coordinates.get("logit_token", ())
    if recording.has_lens:
        found = read(values["resid_post"], next_ids[:, None], *options)
        sites |= {f"lens_{name}": one for name, one in found.items()}
        sites["lens_probs"] = np.exp(found["logprobs"])
    if recording.has_prediction:
        found = read(values[FINAL.name][:, 0], next_ids, *options)
        sites |= {f"top_{name}": found[name] for name in ("token_ids", "logprobs")}
        sites |= {"next_logprob": found["logprob"], "logits": found["logits"]}
    return sites
