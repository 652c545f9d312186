"""``attribute``: which parts of a model write a logit difference."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.linear_maps import LinearMaps
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import require_site
from lensvllm.errors import UnsupportedError, UsageError, each_warning_once
from lensvllm.experiments.attribution.directions import (
    CannotAttributeError,
    Readout,
    logit_readout,
    tolerance,
)
from lensvllm.experiments.attribution.result import Attribution
from lensvllm.experiments.attribution.units import UNITS, UnitSite, in_layer, sources, unit_parts
from lensvllm.experiments.completions import read_completions
from lensvllm.experiments.questions import answer_pairs, prompt_coordinates, tokenized_prompts
from lensvllm.interventions.plan import Interventions
from lensvllm.plan.arguments import choice, flag, is_several, items
from lensvllm.recording.options import CaptureOptions
from lensvllm.store.snapshot import Snapshot

MOST_PROMPTS, MOST_PARTS = 10_000, 1 << 27
_DIMS = {
    "heads": ("layer", "head"),
    "neurons": ("layer", "neuron"),
    "experts": ("moe_layer", "expert"),
}
_ADDITIONS = {"attn": "attn_out", "mlp": "mlp_out"}


@each_warning_once()
def attribute(
    llm: Any,
    prompts: Any,
    answers: Any,
    *,
    units: str | Iterable[str] | None = None,
    interventions: Interventions = (),
    uncapped: bool = False,
) -> Attribution:
    """Divide the next token's logit difference between layers, heads, neurons and experts.

    A part is what it writes into the last token's stream, read through the model's final norm, at
    its real scale, and its head. That is its direct effect: what it does through later layers
    counts for those. The parts are checked to add up to the real difference.

    Args:
        llm: An ordinary ``vllm.LLM``.
        prompts: One or several: texts, lists of token ids or chats. A chat that ends with the
            assistant goes on inside that message.
        answers: The right and the wrong next token, as texts or ids: one pair, or one a prompt.
        units: Which of ``"heads"``, ``"neurons"`` and ``"experts"`` are needed. By default, all
            that the model has and that can be computed.
        interventions: As for ``capture``. They must not add to the stream themselves.
        uncapped: For a model with a soft cap on its logits, attribute the logits before it.

    >>> parts = attribute(llm, "The capital of France is", answers=(" Paris", " Tokyo"))
    >>> parts.heads.mean("prompt")
    """
    client, kinds, uncapped = Client(llm), _kinds(units), flag(uncapped, "uncapped")
    asked = tokenized_prompts(client, prompts, "prompts", "predict")
    if len(asked) > MOST_PROMPTS:
        raise UsageError(f"attribute takes {MOST_PROMPTS:,} prompts at a time. Give fewer.")
    pairs = answer_pairs(client, answers, len(asked))
    facts, maps = discover(client), LinearMaps(client)
    require_site(facts, "logits", (None,), "read")
    missing = {kind: f"units={kinds!r} left them out" for kind in UNITS if kind not in kinds}
    planned: dict[str, dict[int, UnitSite]] = {}

    def give_up(kind: str, error: CannotAttributeError) -> None:
        if units is not None:
            raise UnsupportedError(f"Cannot attribute to the {kind} of {facts.model}: {error}.")
        missing[kind] = str(error)

    for kind in kinds:
        try:
            planned[kind] = _within_limit(sources(facts, kind), len(asked))
        except CannotAttributeError as error:
            give_up(kind, error)
    inner = [site for own in planned.values() for one in own.values() for site in one.sites]
    additions = [
        site for site in _ADDITIONS.values() if facts.having(site, range(facts.layer_count))
    ]
    # A prediction is among the sites so that a change to the final norm is refused.
    sites = ["embed", "resid_post", "next_logprob", *additions, *inner]
    options = CaptureOptions(list(dict.fromkeys(sites)), tokens="last_prompt")
    recorded = read_completions(client, asked, [()] * len(asked), options, interventions)
    streams = in_layer(recorded, "resid_post", facts.layer_count - 1)
    try:
        readout, total = logit_readout(maps, facts, streams, pairs, uncapped)
        parts = _by_layer(facts, recorded, readout, streams)
    except CannotAttributeError as error:
        raise UnsupportedError(f"Cannot attribute the logits of {facts.model}: {error}.") from None
    texts = np.array(client.vocabulary.texts(pairs.ravel()), object).reshape(-1, 2)
    coordinates = prompt_coordinates(client, asked)
    coordinates |= {"right": ("prompt", texts[:, 0]), "wrong": ("prompt", texts[:, 1])}
    about = {"model": client.model}
    whole = xr.Dataset(parts | {"total": ("prompt", total)}, coordinates, about)
    arrays = {}
    for kind, own in planned.items():
        values = np.full((len(asked), len(own), max(s.count for s in own.values())), np.nan, "f4")
        try:
            for place, (layer, source) in enumerate(own.items()):
                found = unit_parts(maps, facts, recorded, readout, kind, layer, source)
                values[:, place, : source.count] = found
        except CannotAttributeError as error:
            give_up(kind, error)
            continue
        labels = dict(zip(_DIMS[kind], (list(own), np.arange(values.shape[2])), strict=True))
        arrays[kind] = xr.DataArray(values, coordinates | labels, ("prompt", *labels), kind, about)
    return Attribution(whole.assign_coords(layer=range(facts.layer_count)), arrays, missing)


def _kinds(units: Any) -> list[str]:
    if units is None:
        return list(UNITS)
    named = items(units, "units", "a list of names", most=64) if is_several(units) else [units]
    return list(dict.fromkeys(choice(one, "units", list(UNITS)) for one in named))


def _within_limit(found: dict[int, UnitSite], prompts: int) -> dict[int, UnitSite]:
    if (each := len(found) * max(one.count for one in found.values())) * prompts > MOST_PARTS:
        raise CannotAttributeError(
            f"they are too many for more than {MOST_PARTS // each:,} prompts"
        )
    return found


def _by_layer(
    facts: ModelFacts, recorded: Snapshot, readout: Readout, streams: np.ndarray
) -> dict[str, Any]:
    summed = recorded.rows["embed"].values.astype(float)
    parts: dict[str, Any] = {"embed": ("prompt", readout.of(summed))}
    usual = readout.usual(streams)
    for name, site in _ADDITIONS.items():
        values = np.zeros((len(streams), facts.layer_count))
        for layer in range(facts.layer_count) if site in recorded.layout.sites else ():
            added = in_layer(recorded, site, layer)
            summed, usual = summed + added, np.maximum(usual, readout.usual(added))
            values[:, layer] = readout.of(added)
        parts[name] = ("prompt", "layer"), values
    if not (abs(readout.of(summed - streams)) <= tolerance(facts) * usual).all():
        raise CannotAttributeError(
            "its embedding and its layers' outputs do not add up to its last stream. An "
            "intervention on resid_post or resid_mid does that: change attn_out or mlp_out instead"
        )
    return parts
