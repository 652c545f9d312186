"""Proving compiled taps against an eager capture of the same requests."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from lensvllm.engine.client.discover import ordinary_tokens
from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.client.offline_llm.generation import run_forced
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import EngineError
from lensvllm.interventions.classes import BiasRouter, Steer
from lensvllm.plan.sites import ROUTER
from lensvllm.recording.capture import record
from lensvllm.recording.options import CaptureOptions
from lensvllm.trace import Trace

TOLERANCES = {"float32": 5e-3, "float16": 3e-2, "bfloat16": 0.15, "quantized": 0.2}
"""Compiled code rounds differently, and a GPU's float32 attention has only ten bits."""
_MOST_OTHER_EXPERTS = 0.3
_NEW_TOKENS = 8
_SHORT = (7, 5, 9)
"""No graph has this many requests or rows, so their steps are padded."""
_CHANGED: dict[str, Any] = {"requests": [1, 3], "positions": slice(1, None)}
_DIRECTIONS = 32


class TapProof:
    """Each site in turn is recorded and changed: in large steps, small ones and decoding.

    Making one takes the eager captures, so the taps must not be in the model yet.
    """

    def __init__(
        self,
        client: EngineClient,
        facts: ModelFacts,
        sites: Mapping[str, list[int]],
        buffer_rows: int,
        tolerance: float | None,
    ) -> None:
        self._client, self._facts, self._sites = client, facts, sites
        model = client.config.model_config
        usual = TOLERANCES["quantized" if model.quantization else facts.stream_dtype]
        self._tolerance = usual if tolerance is None else tolerance
        self._new_tokens = min(_NEW_TOKENS, model.max_model_len // 2)
        lengths = [max(buffer_rows + 1, _SHORT[-1])] * 2 + [*_SHORT]
        most = model.max_model_len - self._new_tokens
        tokens = iter(ordinary_tokens(client, sum(lengths)))
        self._prompts = [list(islice(tokens, min(length, most))) for length in lengths]
        self._eager = self._capture_each()

    def compare(self) -> float:
        """The largest median relative error. Rounding flips some experts, so no one row counts."""
        largest = 0.0
        for eager, compiled in zip(self._eager, self._capture_each(), strict=True):
            parts = (2 * eager["request"] + eager["generated"]).rename("part")
            for name in map(str, eager.data_vars):
                errors = _errors(name, eager[name], compiled[name]).groupby(parts).median()
                is_ids = name == "expert_ids"
                self._judge(name, errors, max(self._tolerance, _MOST_OTHER_EXPERTS * is_ids))
                largest = max(largest, 0 if is_ids else float(errors.max()))
        return largest

    def _judge(self, name: str, errors: xr.DataArray, tolerance: float) -> None:
        worst = errors.max("part")
        if not (is_wrong := np.ravel(worst > tolerance)).any():
            return
        first = int(is_wrong.argmax())
        place = "".join(f" of layer {int(worst[dim][first])}" for dim in worst.dims)
        raise EngineError(
            f"With compiled taps, {name.removesuffix('_projection')}{place} differs from an eager "
            f"capture by {np.ravel(worst)[first]:.2g} (tolerance {tolerance:g}), so they have been "
            "taken out again, and blocks go on running eagerly. A model that magnifies rounding "
            "may need a higher tolerance=. Otherwise try without that site, and please report it "
            f"for {self._client.model}."
        )

    def _capture_each(self) -> list[xr.Dataset]:
        options = [self._for_rows(site) for site in self._sites if site not in ROUTER]
        if routing := [site for site in self._sites if site in ROUTER]:
            options.append(self._for_routers(routing))
        return [self._capture(one) for one in options]

    def _for_rows(self, site: str) -> dict[str, Any]:
        layers, rng = self._sites[site], np.random.default_rng(0)
        # Each layer takes back what the one before it added, or float16 would overflow.
        vector = rng.normal(size=self._facts.hidden)
        steering = [
            Steer(some, vector, scale, site=site, match_norm=True, **_CHANGED)
            for some, scale in ((layers[::2] or None, 0.5), (layers[1::2], -0.5))
            if some != []
        ]
        # Projections show an error as well as whole rows do, and a large model's stay small.
        project = rng.normal(size=(_DIRECTIONS, self._facts.hidden))
        options = {"sites": site, "project": project, "interventions": steering}
        return options | ({"layers": layers} if layers else {})

    def _for_routers(self, sites: list[str]) -> dict[str, Any]:
        biased = {layer: [0] for layer in self._sites.get("router_logits", ())}
        changes = [BiasRouter(biased, 8.0, **_CHANGED)] if biased else []
        return {"sites": sites, "moe_layers": self._sites[sites[0]], "interventions": changes}

    def _capture(self, options: dict[str, Any]) -> xr.Dataset:
        changes = options.pop("interventions")
        with record(self._client, None, CaptureOptions(**options), changes, "w-", False) as sink:
            for prompts in (self._prompts[:2], self._prompts[2:]):
                run_forced(self._client, prompts, self._new_tokens)
        trace = Trace(sink.source)
        names = [name for name in trace.dataset.data_vars if trace.dataset[name].ndim > 1]
        return trace.dataset[names].load()


def _errors(name: str, eager: xr.DataArray, compiled: xr.DataArray) -> xr.DataArray:
    """For each token and layer."""
    a, b = eager.to_numpy(), compiled.to_numpy()
    if name == "expert_ids":
        errors = 1 - (a[..., :, None] == b[..., None, :]).any(-1).mean(-1)
    else:
        gaps, lengths = (np.linalg.norm(rows.astype(float), axis=-1) for rows in (a - b, a))
        errors = np.nan_to_num(gaps / np.maximum(lengths, 1e-30), nan=np.inf)
    return eager.isel({eager.dims[-1]: 0}, drop=True).copy(data=errors)
