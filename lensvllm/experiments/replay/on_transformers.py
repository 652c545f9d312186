"""Running a replay's requests through a Transformers model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from lensvllm.engine.client.provenance import plain_config, versions
from lensvllm.engine.client.vocabulary import read_vocabulary
from lensvllm.errors import UsageError, first_sentence, warn
from lensvllm.experiments.replay.on_vllm import Replayed, Values
from lensvllm.experiments.replay.plan import ReplayPlan
from lensvllm.plan.arguments import integers
from lensvllm.plan.layers import are_numbers, format_layers, layers_needed, resolve_layers
from lensvllm.plan.layout import Layout
from lensvllm.plan.routing import SCORINGS, UNKNOWN, RoutingRule
from lensvllm.plan.sites import LOGITS, SITES, Origin, module_site, site_named, with_logit_sites
from lensvllm.reference import load_model, reference_sites
from lensvllm.reference.images import ImageInputs
from lensvllm.reference.loading import load_tokenizer
from lensvllm.store.header import Header

_TRIAL_TOKENS = 16
_BIAS = "e_score_correction_bias"


class TransformersBackend:
    """One forward pass a request, with no cache and no padding."""

    def __init__(self, model: Any, plan: ReplayPlan) -> None:
        vocabulary = None
        if isinstance(model, str | os.PathLike):
            model, tokenizer = load_model(model), load_tokenizer(model)
            vocabulary = None if tokenizer is None else read_vocabulary(tokenizer, 0)
        self._model, self._plan = model, plan
        self._name = model.name_or_path or type(model).__name__
        size = model.get_input_embeddings().num_embeddings
        plan.require_fit(self._name, size, vocabulary)
        # Ordinary tokens, as special ones crowd the two ends of a vocabulary.
        self._trial_ids = size // 8 + 37 * np.arange(_TRIAL_TOKENS) % max(size // 4, 1)
        self._sites, trial = self._available()
        self._routed = trial.get("moe_layer", np.empty(0, int)).tolist()
        self._layout = layout = self._lay_out(trial)
        rules = {layer: self._rule(layer, trial) for layer in layout.moe_layers}
        self.header = Header(layout, self._provenance(), plan.snapshot.vocabulary, rules)

    def run(self) -> Iterator[Replayed]:
        images = ImageInputs(self._model)
        for original in self._plan.originals():
            # One more token, for the log-probability that the last row gives it.
            ids, media = original.request.token_ids[: original.fed + 1], original.request.media
            pictures = self._plan.images.pictures(original.number, original.request)
            with images.given(pictures, media[0].get("options", {}) if media else {}):
                found = self._run(ids, self._sites)
            values = {site: self._chosen(found, site)[original.positions] for site in self._sites}
            yield Replayed(original, iter([values]), np.full(len(original.positions), -1))

    def _run(self, ids: np.ndarray, sites: list[str]) -> Values:
        options = self._plan.options
        named = not LOGITS.isdisjoint(sites)
        with _evaluating(self._model):
            return reference_sites(
                self._model,
                ids,
                sites=sites,
                routing=False,
                candidates=options.candidates,
                logit_tokens=options.logit_tokens if named else None,
            )

    def _available(self) -> tuple[list[str], Values]:
        """The sites to record, and their values for a few tokens."""
        options, modules = self._plan.options, [name for name, _ in self._model.named_modules()]
        asked = with_logit_sites(options.sites or (), options.logit_tokens)
        sites = [site for site in SITES if site in asked]
        for pattern in (name for name in asked if site_named(name).origin is Origin.MODULE):
            sites += [name for name in modules if fnmatchcase(name, pattern)] or [pattern]
        sites = list(dict.fromkeys(sites))
        try:
            return sites, self._run(self._trial_ids, sites)
        except UsageError:
            if not self._plan.is_as_recorded or self._plan.is_reduced:
                raise
            problems = {site: why for site in sites if (why := self._problem(site))}
            if len(problems) in (0, len(sites)):
                raise
        warn(f"The replay leaves out {', '.join(problems)}. {next(iter(problems.values()))}.")
        sites = [site for site in sites if site not in problems]
        return sites, self._run(self._trial_ids, sites)

    def _problem(self, site: str) -> str | None:
        try:
            self._run(self._trial_ids[:2], [site])
        except UsageError as error:
            return first_sentence(error)
        return None

    def _lay_out(self, trial: Values) -> Layout:
        options, (_, count, hidden) = self._plan.options, trial["resid_post"].shape
        layers = resolve_layers(options.layers, count, self._name, "layers")
        modules = (name for name in self._sites if site_named(name).origin is Origin.MODULE)
        custom = tuple(module_site(name, trial[name].shape[1], hidden) for name in modules)
        layout = Layout(tuple(self._sites), hidden, layers, custom=custom)
        sizes: dict[str, int] = {}
        for site in self._sites:
            for dim, size in zip(layout.site(site).dims, trial[site].shape[1:], strict=True):
                if sizes.setdefault(dim, size) != size:
                    raise UsageError(
                        f"In {self._name}, {site} has another {dim} than the sites before it. "
                        "Replay it on its own, with sites=."
                    )
        if "moe_layer" in sizes:
            experts, top_k = (trial[site].shape[-1] for site in ("router_logits", "expert_ids"))
            routed = self._moe_layers(layers, count)
            layout = replace(layout, moe_layers=routed, experts=experts, top_k=top_k)
        if "logit_token" in sizes:
            ids = list(dict.fromkeys(integers(options.logit_tokens, "logit_tokens")))
            layout = replace(layout, coordinates={"logit_token": ids})
        widths = {dim: size for dim, size in sizes.items() if dim not in layout.sizes}
        layered = (site for site in self._sites if layout.site(site).layer_dim == "layer")
        by_site = {site: _layers_with(trial[site], layers) for site in layered}
        for site, needed in layers_needed(by_site, layers, options.layers).items():
            if lacking := [layer for layer in needed if layer not in by_site[site]]:
                raise UsageError(
                    f"Transformers shows no {site} in layers {format_layers(lacking)} of "
                    f"{self._name}. Choose other layers= or sites=."
                )
        return replace(layout, widths=widths).in_layers(by_site)

    def _moe_layers(self, layers: tuple[int, ...], count: int) -> tuple[int, ...]:
        asked = self._plan.options.moe_layers
        named = layers if asked is None else resolve_layers(asked, count, self._name, "moe_layers")
        routed = tuple(layer for layer in named if layer in self._routed)
        if not routed or (routed != named and are_numbers(asked)):
            raise UsageError(
                f"Cannot record routing in layers {format_layers(named)}: the MoE layers of "
                f"{self._name} are {format_layers(self._routed)}. Choose those with moe_layers=."
            )
        return routed

    def _chosen(self, found: Values, site: str) -> np.ndarray:
        layout = self._layout
        if (dim := layout.site(site).layer_dim) is None:
            return found[site]
        routed = [self._routed.index(layer) for layer in layout.moe_layers]
        return found[site][:, routed if dim == "moe_layer" else list(layout.layer_axes[dim])]

    def _rule(self, layer: int, trial: Values) -> RoutingRule:
        """The original's rule with this model's own bias, if that reproduces its choices."""
        layout, place = self._layout, self._routed.index(layer)
        unknown = RoutingRule(layout.experts, layout.top_k, UNKNOWN)
        rule = self._plan.snapshot.rules.get(layer, unknown)
        if rule.scoring not in SCORINGS or rule.experts != layout.experts:
            return unknown
        rule = replace(rule, top_k=layout.top_k, recomputed=False)
        if rule.bias is not None:
            biases = [v for name, v in self._model.state_dict().items() if name.endswith(_BIAS)]
            if len(biases) != len(self._routed):
                return unknown
            rule = replace(rule, bias=tuple(biases[place].double().flatten().tolist()))
        logits, ids = (trial[site][:, place] for site in ("router_logits", "expert_ids"))
        # Half precision rounds the weights, and settles some near ties the other way.
        weighs = np.allclose(
            rule.weights(logits, ids), trial["expert_weights"][:, place], 0.03, 1e-3
        )
        chooses = (np.sort(rule.choose(logits)[0]) == np.sort(ids)).all(-1).mean() >= 0.75
        return rule if weighs and chooses else unknown

    def _provenance(self) -> dict[str, Any]:
        config = self._model.config
        quantization: Any = getattr(config, "quantization_config", None)
        quantization = quantization.to_dict() if hasattr(quantization, "to_dict") else quantization
        method = (quantization or {}).get("quant_method")
        provenance = {
            "model": self._name,
            "library": "Transformers",
            "revision": getattr(config, "_commit_hash", None),
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "quantization": getattr(method, "value", method),
            "config": plain_config(config),
            "versions": versions(),
            "interventions": [],
        }
        # How queries and keys make a pattern follows from the config, and only engines report it.
        original = self._plan.snapshot.attributes
        rules = original.get("attention", {})
        layers = self._layout.layers_of(self._layout.site("q"))
        if original.get("model") == self._name and {*map(str, layers)} <= {*rules}:
            provenance["attention"] = rules
        return provenance


def _layers_with(values: np.ndarray, layers: tuple[int, ...]) -> list[int]:
    return [layer for layer in layers if not np.isnan(values[:, layer]).all()]


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """A trainer's model has dropout on, and gets it back."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
