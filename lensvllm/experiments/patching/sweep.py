"""``patching_sweep``: which activations of one prompt bring its answer back in another."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import read_prompts
from lensvllm.engine.discovery.site_lookup import require_site
from lensvllm.errors import UsageError, each_warning_once
from lensvllm.experiments.completions import read_completions
from lensvllm.experiments.patching.cells import Cells, first_differing_position
from lensvllm.experiments.patching.metric import Metric
from lensvllm.experiments.patching.result import PatchingResult
from lensvllm.experiments.questions import Prompt, tokenized_prompts
from lensvllm.interventions.classes import Patch
from lensvllm.interventions.targets import MOST_PATCH_BYTES
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import flag
from lensvllm.plan.layers import Layers
from lensvllm.plan.positions import Positions
from lensvllm.progress import count_bar
from lensvllm.recording.capture import capture
from lensvllm.recording.coverage import eager_blocks
from lensvllm.recording.options import CaptureOptions

MOST_CELLS = 100_000
CELLS_PER_CALL = 512


@each_warning_once()
@eager_blocks()
def patching_sweep(
    llm: Any,
    clean: Any,
    corrupted: Any,
    answers: Iterable[Any] | None = None,
    *,
    site: str = "resid_post",
    layers: Layers = None,
    positions: Positions = None,
    metric: Callable[[np.ndarray], Any] | None = None,
    progress: bool = True,
    layer: Layers = NOT_GIVEN,
    over: str | Iterable[str] = "position",
) -> PatchingResult:
    """Run the corrupted prompt for each layer and position or head, with the clean value there.

    Each cell of each pair is a request of its own, and hundreds share one call of the engine.

    Args:
        llm: An ordinary ``vllm.LLM``.
        clean: The prompt that gives the values, or a list of them: texts, lists of token ids, or
            chats. A chat that ends with the assistant goes on inside that message.
        corrupted: The prompts that get them. Each has as many tokens as its clean one.
        answers: The right and the wrong next token, as texts or ids: one pair, or one for each
            prompt. The default metric is the logit of the first minus that of the second.
        site: Any site that ``Patch`` takes. A glob of modules gives a row for each module.
        layers: An int, a slice or a sequence. Default: all that have the site.
        positions: Numbers or a slice; negatives count from the end. Default: all.
        metric: In the place of ``answers``, a function from the next token's logits, a numpy
            vector over the vocabulary, to one number.
        progress: Show a bar.
        over: ``"position"``; ``"head"``, to patch one head of ``q``, ``k``, ``v`` or ``z`` at all
            of ``positions``; or both.

    >>> clean, corrupted = "The capital of France is", "The capital of Japan is"
    >>> sweep = patching_sweep(llm, clean, corrupted, (" Paris", " Tokyo"))
    >>> sweep.plot()
    """
    layers, client = one_spelling(layers, layer), Client(llm)
    progress = flag(progress, "progress")
    good = tokenized_prompts(client, clean, "clean", "predict")
    bad = tokenized_prompts(client, corrupted, "corrupted", "predict")
    if (count := len(good)) != len(bad):
        raise UsageError(
            f"There are {count} clean prompts and {len(bad)} corrupted ones. Pair them."
        )
    firsts = [
        first_differing_position(client.vocabulary, *pair) for pair in zip(good, bad, strict=True)
    ]
    facts, lengths = discover(client), [len(prompt.ids) for prompt in good]
    require_site(facts, "logits", (None,), "read")
    judge = Metric(client, facts, answers, metric, count)
    cells = Cells(facts, site, layers, positions, over, lengths)
    if count * np.prod(cells.shape) > MOST_CELLS:
        sizes = [f"{n:,} {dim}s" for dim, n in zip(cells.dims, cells.shape, strict=True)]
        raise UsageError(
            f"{' by '.join(sizes + [f'{count:,} pairs'] * (count > 1))} is more than the limit of "
            f"{MOST_CELLS:,} cells. Narrow the sweep with layers= or positions=."
        )
    ends = _last_streams(client, good + bad, [])
    high, low = judge.measure(ends, np.tile(np.arange(count), 2)).reshape(2, count)
    prediction = client.vocabulary.texts([judge.check_gap(ends, high.mean(), low.mean())])[0]
    with capture(llm, sites=cells.sites, layers=cells.layers or None, progress=False) as source:
        read_prompts(client, [prompt.ids for prompt in good])
    # Before two prompts part, their activations are the same, so a patch there changes nothing.
    runs = [
        (cell, pair)
        for cell in np.ndindex(cells.shape)
        for pair in range(count)
        if cells.last_position(cell, pair) >= firsts[pair]
    ]
    values = np.tile(low, (*cells.shape, 1))
    step = max(min(CELLS_PER_CALL, MOST_PATCH_BYTES // 4 // cells.most_bytes), 1)
    with count_bar("Patching", len(runs), "cell", progress) as bar:
        for start in range(0, len(runs), step):
            batch, patches = runs[start : start + step], []
            for cell, own in groupby(enumerate(batch), lambda run: run[1][0]):
                requests, sources = zip(*((request, run[1]) for request, run in own), strict=True)
                patches.append(cells.patch(source, cell, requests, sources))
            pairs = np.array([pair for _, pair in batch])
            streams = _last_streams(client, [bad[pair] for pair in pairs], patches)
            places = np.transpose([cell for cell, _ in batch])
            values[(*places, pairs)] = judge.measure(streams, pairs)
            bar.update(len(batch))
    about = {"model": client.model, "site": site, "metric": judge.name, "prediction": prediction}
    by_pair = xr.Dataset(
        {
            "patched": (("pair", *cells.dims), np.moveaxis(values, -1, 0)),
            "clean": ("pair", high),
            "corrupted": ("pair", low),
        },
        cells.coordinates(client.vocabulary, good, bad) | {"pair": np.arange(count)},
    )
    patched = by_pair["patched"].mean("pair").assign_attrs(about, pairs=count)
    return PatchingResult(patched, float(high.mean()), float(low.mean()), by_pair)


def _last_streams(client: Client, prompts: list[Prompt], patches: list[Patch]) -> np.ndarray:
    options = CaptureOptions("resid_post", layers=-1, tokens="last_prompt")
    recorded = read_completions(client, prompts, [()] * len(prompts), options, patches)
    return recorded.rows["resid_post"].values[:, 0]
