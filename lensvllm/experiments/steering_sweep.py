"""``steering_sweep``: what a vector does to the output, and at what cost, by scale and layer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.offline_llm.generation import one_sample_params, require_generation
from lensvllm.engine.client.unembed import divergence, read_out
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.site_lookup import require_site
from lensvllm.errors import UsageError, each_warning_once
from lensvllm.experiments.completions import as_asked, predicting_rows, read_completions
from lensvllm.experiments.questions import Prompt, prompt_coordinates, tokenized_prompts
from lensvllm.interventions.classes import Steer
from lensvllm.interventions.plan import as_list
from lensvllm.interventions.resolve_activations import layer_vectors, site_places
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import is_several, items, number, short
from lensvllm.plan.layers import Layers, lasting_layers
from lensvllm.plan.positions import KINDS, Positions, check_positions
from lensvllm.plan.sites import LAYER_DIMS
from lensvllm.recording.block import Block
from lensvllm.recording.options import CaptureOptions
from lensvllm.views.captions import base_name
from lensvllm.views.markup import tail
from lensvllm.views.summaries.render import Summarized, Summary

if TYPE_CHECKING:
    from lensvllm.views.figures.canvas import Figure

MOST_RUNS = 10_000
_DIMS = ("prompt", "layer", "scale")


@dataclass(frozen=True, eq=False, repr=False)
class SteeringResult(Summarized):
    """What ``steering_sweep`` returns. Each array is (prompt, layer, scale).

    >>> steered.outputs.sel(prompt=0).to_pandas()
    """

    outputs: xr.DataArray
    """The generated texts. Those at scale 0 are the plain model's."""
    kl: xr.DataArray
    """KL(plain, steered) of the next token in nats, averaged along the plain model's output."""
    loss: xr.DataArray
    """The plain model's loss on the output, in nats a token. Repetition makes it low."""

    @property
    def table(self) -> pd.DataFrame:
        """A line for each output, with its ``kl`` and ``loss``.

        >>> steered.table.query("kl < 0.5")
        """
        columns = {"kl": self.kl, "loss": self.loss, "output": self.outputs}
        return pd.DataFrame({name: values.to_series() for name, values in columns.items()})

    def plot(self, *, theme: str | None = None) -> Figure:
        """The mean KL divergence by scale, with a line for each layer, as a plotly figure.

        >>> steered.plot(theme="dark")
        """
        from lensvllm.views.figures.steering import steering

        return steering(self.kl, theme)

    def _summarize(self) -> Summary:
        texts, table = self.outputs["prompt_text"].values, self.table.reset_index()
        table["prompt"] = [tail(texts[number].strip(), 32) for number in table["prompt"]]
        table["prompt"] = table["prompt"].mask(np.arange(len(table)) % self.kl[0].size > 0, "")
        table["scale"] = table["scale"].map("{:g}".format)
        title = "Steering", f"{self.kl.attrs['site']} of {base_name(self.kl.attrs['model'])}"
        return Summary(*title, tables={"outputs": table}, float_format=".2f", most_lines=60)


@each_warning_once()
def steering_sweep(
    llm: Any,
    prompts: Any,
    vector: Any,
    *,
    layers: Layers = None,
    scales: float | Iterable[float] = (-2.0, -1.0, 1.0, 2.0),
    site: str = "resid_post",
    match_norm: bool = False,
    positions: Positions = None,
    params: Any = None,
    layer: Layers = NOT_GIVEN,
) -> SteeringResult:
    """Generate from each prompt at each scale, in each layer on its own, all in one batch.

    A second batch measures the damage. Scale 0, the plain model, is always among the results.
    A sweep has at most 10,000 outputs.

    Args:
        llm: An ordinary ``vllm.LLM``.
        prompts: One or several: texts, lists of token ids or chats. A chat that ends with the
            assistant goes on inside that message.
        vector: As for ``Steer``: one for all layers, or one for each.
        layers: Where to try it. By default, the layers that an xarray ``vector`` has.
        scales: What to multiply it by.
        params: ``vllm.SamplingParams``. By default, 32 greedy tokens.

    ``site``, ``match_norm`` and ``positions`` are as for ``Steer``.

    >>> steering_sweep(llm, "My week has been", direction, layers=[6, 12], scales=[-4, 4])
    """
    client, layers = Client(llm), lasting_layers(one_spelling(layers, layer), "layers")
    require_generation(client)
    params, factors = one_sample_params(params, max_tokens=32), _scales(scales)
    asked, facts = tokenized_prompts(client, prompts, "prompts", "predict"), discover(client)
    require_site(facts, "logits", (None,), "read")
    vectors = _vectors(facts, site, layers, vector)
    cells = [(layer, scale) for layer, scale in product(vectors, factors) if scale]
    if (runs := len(asked) * (len(cells) + 1)) > MOST_RUNS:
        raise UsageError(
            f"This sweep has {runs:,} outputs, and the limit is {MOST_RUNS:,}. Give fewer prompts, "
            "layers or scales."
        )
    where = None if positions is None else check_positions(positions, "positions", kinds=KINDS)
    options: dict[str, Any] = {"site": site, "match_norm": match_norm, "positions": where}
    # The plain model's requests come first, and then each cell's.
    numbers = np.arange(runs).reshape(-1, len(asked))
    steers = [
        Steer(layer, vectors[layer], scale, requests=own.tolist(), **options)
        for (layer, scale), own in zip(cells, numbers[1:], strict=True)
    ]
    every = asked * len(numbers)
    with Block(client, facts, as_list(steers), []) as block:
        block.as_asked = lambda number, request: as_asked(client, every[number], request)
        given = [{"prompt_token_ids": prompt.ids} for prompt in every]
        outputs = [one.outputs[0] for one in llm.generate(given, params, use_tqdm=False)]
    kl, loss = _damage(client, facts, every, [one.token_ids for one in outputs], steers, len(asked))
    places = {cell: place for place, cell in enumerate(cells, 1)}
    grid = numbers[[[places.get((layer, scale), 0) for scale in factors] for layer in vectors]]
    coordinates = prompt_coordinates(client, asked) | {"layer": list(vectors), "scale": factors}
    found = {"output": np.array([one.text for one in outputs], object), "kl": kl, "loss": loss}
    about, grid = {"model": client.model, "site": site}, grid.transpose(2, 0, 1)
    return SteeringResult(
        *(xr.DataArray(values[grid], coordinates, _DIMS, n, about) for n, values in found.items())
    )


def _scales(given: Any) -> list[float]:
    some = items(given if is_several(given) else [given], "scales", "numbers", most=MOST_RUNS)
    if not (scales := {number(one, "Each of scales") for one in some} - {0}):
        raise UsageError(f"scales={short(given)} steers nothing. Give a number other than 0.")
    return sorted({0.0, *scales})


def _vectors(facts: ModelFacts, site: str, layers: Layers, vector: Any) -> dict[Any, np.ndarray]:
    if layers is None:
        dims = [dim for dim in LAYER_DIMS if dim in getattr(vector, "coords", ())]
        if not dims:
            raise UsageError("steering_sweep needs layers=, or an xarray vector with its layers.")
        layers = np.atleast_1d(vector[dims[0]]).tolist()
    places = site_places(facts, site, layers, "layers")
    if places[0][1] is None:
        raise UsageError(f"steering_sweep goes through layers, and {site} has none. Use Steer.")
    vectors = layer_vectors(facts, places, layers, vector, "vector")
    by_layer: dict[Any, np.ndarray] = {
        layer: one for (_, layer), one in zip(places, vectors[:, 0], strict=True)
    }
    return {layer: by_layer[layer] for layer in sorted(by_layer)}


def _damage(
    client: Client,
    facts: ModelFacts,
    prompts: list[Prompt],
    outputs: list[Any],
    steers: list[Steer],
    plain: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The first ``plain`` requests are the plain model's.

    Each request reads the plain output under its steering, and then its own output without.
    """
    count, longest = len(prompts), client.config.model_config.max_model_len - 1
    outputs = [list(ids)[: longest - len(p.ids)] for p, ids in zip(prompts, outputs, strict=True)]
    completions = outputs[:plain] * (count // plain) + outputs[plain:]
    options = CaptureOptions("resid_post", layers=-1, tokens="prompt")
    # The first block has warned of first tokens, if that was due.
    again = [replace(one, positions="all") if one.positions is None else one for one in steers]
    recorded = read_completions(client, prompts + prompts[plain:], completions, options, again)
    stored = recorded.rows["resid_post"].variable

    def streams(request: int, prompt: Prompt) -> np.ndarray:
        return np.asarray(stored[predicting_rows(recorded, request, prompt), 0].values)

    kl, loss = np.zeros(count), np.full(count, np.nan)
    for place, (prompt, ids) in enumerate(zip(prompts, outputs, strict=True)):
        if not ids:
            kl[place] = np.nan
            continue
        own = streams(place if place < plain else place + count - plain, prompt)
        loss[place] = -read_out(client, facts, own, np.array(ids), 1)["logprob"].mean()
        if place >= plain:
            pair = streams(place % plain, prompt), streams(place, prompt)
            kl[place] = divergence(client, facts, *pair).mean()
    return kl, loss
