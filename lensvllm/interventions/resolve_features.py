"""Turning a change to an SAE's features into edits.

Each adds the change in a feature's value times its row of the decoder. So whatever the SAE fails
to reconstruct stays in the stream.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.engine.discovery.sae_places import find_place, output_place
from lensvllm.engine.protocol import Edit, FeatureRead
from lensvllm.errors import UsageError, warn
from lensvllm.interventions.classes import AblateFeature, ClampFeature, SteerFeature
from lensvllm.interventions.resolve_activations import Resolved, site_places
from lensvllm.interventions.targets import Target
from lensvllm.plan import arguments
from lensvllm.plan.vectors import MOST_DIRECTIONS, as_array
from lensvllm.sae.sae import LoadedSAE

FeatureChange = SteerFeature | ClampFeature | AblateFeature


class SAEReader:
    """Checks each SAE once, however many of a block's interventions have it."""

    def __init__(self) -> None:
        self._loaded: dict[int, tuple[str, LoadedSAE]] = {}

    def read(self, given: FeatureChange) -> tuple[str, LoadedSAE]:
        """A key that no ``features=`` can have, and the SAE."""
        if id(given.sae) not in self._loaded:
            sae = LoadedSAE.of(given.sae, f"{type(given).__name__}'s SAE")
            self._loaded[id(given.sae)] = f"#{len(self._loaded)}", sae
        return self._loaded[id(given.sae)]


def resolve_feature(
    facts: ModelFacts, number: int, given: FeatureChange, reader: SAEReader
) -> Resolved:
    key, sae = reader.read(given)
    weights, encoding = sae.weights, sae.weights.encoding
    place = find_place(facts, sae.completed(), encoding, sae.called)
    read = str(place.site), place.layer
    (written,) = site_places(facts, *output_place(place.output_site or read[0], place.layer))
    asked = arguments.integers(given.feature, "feature", most=MOST_DIRECTIONS)
    ids = arguments.numbers_below(asked, encoding.size, "feature", "the SAE has features")
    if len(set(ids)) < len(ids):
        raise UsageError(f"feature={arguments.short(ids)} names one twice. Name each once.")
    only_adds = isinstance(given, SteerFeature)
    name = "scale" if only_adds else "value"
    amounts = _amounts(getattr(given, name, 0.0), name, given.feature, len(ids))
    rows = weights.decoder_rows(ids)
    constant = as_array(amounts[None] @ rows, f"The decoder times {name}")
    account = {"features": ids, name: amounts.tolist()}
    is_rescaled = encoding.normalization in ("constant_norm_rescale", "layer_norm")
    if only_adds and (encoding.is_transcoder or not is_rescaled):
        edits = [Edit(number, "add", *written, constant)]
        return Resolved(edits, Target.of(given), account, rows[None])
    if doubt := sae.centring_doubt():
        warn(doubt)
    encoder, own = weights.without_decoder, ids
    # Only the competition for a top k needs the other features.
    if only_adds or not encoding.k:
        key, encoder, own = f"{key}.{number}", encoder.only(ids), list(range(len(ids)))
    edits = [
        Edit(number, "encode", *read, features=FeatureRead(key, encoder.encoding, own)),
        Edit(number, "decode", *written, np.concatenate([rows * (only_adds - 1), constant])),
    ]
    return Resolved(edits, Target.of(given), account, rows[None], saes={key: encoder})


def _amounts(given: Any, name: str, features: Any, count: int) -> np.ndarray:
    if not arguments.is_several(given):
        return np.full(count, arguments.number(given, name))
    amounts = arguments.items(given, name, most=MOST_DIRECTIONS, ordered=True)
    if len(amounts) != count or isinstance(features, set | frozenset):
        raise UsageError(f"{name} must be one number, or one for each of a list of features.")
    return np.array([arguments.number(one, f"Each of {name}") for one in amounts])
