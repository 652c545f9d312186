"""What the workers found out about their model, joined into one account."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lensvllm.engine.discovery.sites_across_ranks import Found, StageLocator
from lensvllm.engine.protocol import Point
from lensvllm.plan.attention import AttentionRule
from lensvllm.plan.routing import RoutingRule
from lensvllm.plan.sites import ROUTER, SITES, Origin, Place, site_named

Findings = dict[str, Any]

_UNPROVEN = (
    "nothing that its last layer returns reproduces the model's own final hidden state, so its "
    "residual stream is not understood"
)
_SEVERAL = "its layers do not return one vector a token, as when a model has several streams"
_SPLIT = (
    "ranks hold different parts of the stream, which are not one partial sum and a whole residual; "
    "use pipeline_parallel_size in the place of tensor_parallel_size"
)


@dataclass(frozen=True)
class EngineSettings:
    """What is needed of vLLM's configuration, as plain data. The dicts go into stores."""

    is_moe: bool
    vocabulary_size: int
    generates: bool
    has_lora: bool
    versions: dict[str, str]
    model: dict[str, Any]
    parallel: dict[str, Any]
    engine: dict[str, Any]


@dataclass
class ModelFacts:
    """Here a site may also be a module's name. Such a site, like ``embed``, has no layer."""

    model: str
    workers: list[Findings]
    settings: EngineSettings
    ask: Callable[[str], list[Any]]
    """Puts a question to every worker. What few captures need is asked for on first use."""
    rules: dict[int, RoutingRule] = field(default_factory=dict, init=False)
    _first_experts: dict[int, list[int]] = field(default_factory=dict, init=False)
    _items: dict[int, list[int]] = field(default_factory=dict, init=False)
    _partial_layers: set[int] = field(default_factory=set, init=False)
    """Those whose first item is one rank's part of a sum."""
    _problems: dict[tuple[str, int | None], str] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        by_stage = defaultdict(list)
        for worker in sorted(self.workers, key=lambda worker: worker["rank"]):
            by_stage[worker["stage"]].append(worker)
        self.stages = [by_stage[stage] for stage in sorted(by_stage)]
        first = self.stages[0][0]
        self.layer_count: int = first["layer_count"]
        self.hidden: int = first["hidden"]
        self.deepstack_layers: list[int] = first["deepstack_layers"]
        self.stream_scale: float = first["stream"]["scale"]
        dtypes = {worker["stream"]["dtype"] for worker in self.workers}
        self.stream_dtype: str = dtypes.pop() if len(dtypes) == 1 else "float32"
        self._layers: dict[int, tuple[int, str]] = {}
        self._lengths: dict[int, list[float]] = {}
        self.kinds: dict[int, str] = {}
        """What each layer is made of, such as ``Mamba + MoE``."""
        for stage, ranks in enumerate(self.stages):
            for layer in ranks[0]["stream"]["layers"]:
                self._layers[number := layer["number"]] = stage, layer["module"]
                self._lengths[number], self.kinds[number] = layer["lengths"], layer["kind"]
        # vLLM's layers return the stream in two halves. By its name a layer gives their sum.
        self._layer_modules = {name: number for number, (_, name) in self._layers.items()}
        if first["stream"]["embed_argument"] is None:
            self._problems["embed", None] = "layer 0 does not take one tensor as its input"
        self._judge_stream()
        self._judge_routers()

    @property
    def is_moe(self) -> bool:
        has_unfused = self.settings.is_moe and any(w["may_have_experts"] for w in self.workers)
        return has_unfused or bool(self.rules)

    @property
    def vocabulary_size(self) -> int:
        return self.settings.vocabulary_size

    @property
    def final_norm(self) -> str | None:
        """The name of that module."""
        return self.stages[-1][0]["final_norm"]  # type: ignore[no-any-return]

    @cached_property
    def compiled_places(self) -> set[Place] | None:
        """Where the model has compiled taps, if it has any."""
        taps = self.workers[0]["compiled_taps"]
        return taps and {(site, layer) for site, layer in taps["places"]}

    @cached_property
    def modules(self) -> dict[str, int]:
        """The stage of each module that returns a row for every token, by name."""
        locators = enumerate(self._locators)
        return {name: stage for stage, locator in locators for name in locator.module_names}

    @cached_property
    def inputs(self) -> dict[str, int]:
        """Like ``modules``, for the names that ``input_site`` gives."""
        return {name: stage for stage, one in enumerate(self._locators) for name in one.inputs}

    def input_site(self, units: str, layer: int) -> str | None:
        """The site of what enters the ``"experts"``, or the projection of the ``"heads"``."""
        named = self._locators[self._layers[layer][0]].inputs.items()
        return next((name for name, own in named if own == (units, layer)), None)

    def can_change(self, site: str, layer: int | None) -> bool:
        """Whether a change to a site that has no ``problem`` reaches nothing else."""
        locator = self._locators[self.stage_of(site, layer)] if site == "mlp_in" else None
        return locator is None or locator.has_own_input(layer or 0)

    def head_count(self, layer: int) -> int:
        return self._locators[self._layers[layer][0]].head_count(layer)

    def problem(self, site: str, layers: Sequence[int | None] | None = None) -> str | None:
        """Why a site cannot be had in one of the given layers, or of those that have it."""
        if site in self._layer_modules:
            return self.problem("resid_post", (self._layer_modules[site],))
        origin = site_named(site).origin
        if origin is Origin.MODULE:
            found = self._find(site, None)
            return found if isinstance(found, str) else None
        if SITES[site].is_read_out:
            read = layers if origin is Origin.LENS else (self.layer_count - 1,)
            return self._head_problem() or self.problem("resid_post", read)
        if SITES[site].is_routing and origin is not Origin.ROUTER:
            problem = self.problem("expert_ids", layers)
        else:
            problem = self._problems.get(
                ("resid_post" if origin is Origin.ADDITION else site, None)
            )
        if problem:
            return problem
        every = self.rules if SITES[site].is_routing else self._layers
        if layers is None:
            layers = self.having(site, every) or list(every)
        for layer in layers:
            if problem := self._problem_in(site, layer):
                is_general = all(self._problem_in(site, other) == problem for other in every)
                return f"in {'every layer' if is_general else f'layer {layer}'}, {problem}"
        return None

    def having(self, site: str, layers: Iterable[int]) -> tuple[int, ...]:
        """Those of the layers in which the site exists, whether or not it can be had there."""
        if site_named(site).own_layer_dim is None:
            return tuple(layers)
        return tuple(n for n in layers if not self._locators[self._layers[n][0]].lacks(site, n))

    def layers_with(self, site: str) -> list[int]:
        """Where a site that has layers can be had."""
        every = self.rules if SITES[site].is_routing else self._layers
        return [layer for layer in sorted(every) if not self.problem(site, (layer,))]

    def stage_of(self, site: str, layer: int | None) -> int:
        if site_named(site).origin is Origin.MODULE:
            return self.modules[site] if site in self.modules else self.inputs[site]
        return self._layers[layer or 0][0]

    def point(self, site: str, layer: int | None) -> Point | None:
        """Where a site that has no ``problem`` is tapped; ``None`` if at the router."""
        if (named := site_named(site)).is_at_router:
            return None
        if site in self._layer_modules:
            return self.point("resid_post", self._layer_modules[site])
        if named.origin is Origin.EMBEDDING:
            argument = self.stages[0][0]["stream"]["embed_argument"]
            return Point(self._layers[0][1], [argument], self.hidden, is_input=True)
        if named.origin is Origin.STREAM:
            assert layer is not None
            items: list[Any] = self._items[layer]
            whole = Point(self._layers[layer][1], items, self.hidden, scale=self.stream_scale)
            return replace(whole, is_partial=layer in self._partial_layers)
        found = self._find(site, layer)
        assert isinstance(found, Point), found
        return found

    def shape(self, site: str, layer: int | None) -> tuple[int, ...]:
        """The shape of one token's values in one layer."""
        stage = self.stage_of(site, layer)
        if (point := self.point(site, layer)) is None:
            rule = self.rules[layer or 0]
            return (rule.experts if site == "router_logits" else rule.top_k,)
        width = point.whole_width(len(self.stages[stage]))
        if "head_dim" in site_named(site).dims:
            size = self._locators[stage].head_dim(layer or 0)
            return width // size, size
        return (width,)

    def width(self, site: str, layer: int | None) -> int:
        return math.prod(self.shape(site, layer))

    def attention(self, layer: int) -> AttentionRule:
        return self._locators[self._layers[layer][0]].attention(layer)

    def first_token_ratios(
        self, site: str, layers: Iterable[int | None]
    ) -> dict[int | None, float]:
        """By layer: how many times as long the first token's stream is as the others' median.

        The stream's sites have that in every layer, and an MLP's only where it doubles the length.
        """
        ratios: dict[int | None, float] = {}
        for layer in layers:
            if layer is None or (site == "resid_mid" and layer == 0):
                continue
            first, others = self._lengths[layer - (site == "resid_mid")]
            before = self._lengths[layer - 1][0] if layer else others
            builds = site in ("mlp_out", "mlp_hidden") and first > 2 * before
            if others > 0 and (builds or site in ("resid_post", "resid_mid")):
                ratios[layer] = first / others
        return ratios

    def first_token_experts(self, layer: int) -> list[int]:
        """Those to which a first token gives at least half of its largest weight."""
        return self._first_experts.get(layer, [])

    @cached_property
    def _locators(self) -> list[StageLocator]:
        details = dict(zip((w["rank"] for w in self.workers), self.ask("details"), strict=True))
        stages = ([details[worker["rank"]] for worker in ranks] for ranks in self.stages)
        return [StageLocator(ranks, self.stream_scale) for ranks in stages]

    @cached_property
    def _expert_problems(self) -> dict[int, str]:
        return {layer: why for worker in self.ask("expert_problems") for layer, why in worker}

    def _find(self, site: str, layer: int | None) -> Found:
        locator = self._locators[self.stage_of(site, layer)]
        if layer is None:
            return locator.module(site)
        return locator.inner(site, layer, self._items.get(layer))

    def _problem_in(self, site: str, layer: int | None) -> str | None:
        if (origin := SITES[site].origin) is Origin.EXPERTS:
            return self._expert_problems.get(layer or 0)
        if origin not in (Origin.ADDITION, Origin.INNER):
            return self._problems.get((site, layer))
        if origin is Origin.ADDITION and (problem := self._problems.get(("resid_post", layer))):
            return problem
        found = self._find(site, layer)
        return found if isinstance(found, str) else None

    def _head_problem(self) -> str | None:
        if not self.settings.generates:
            return "it was loaded for pooling, without its head"
        if self.settings.has_lora:
            return "with enable_lora, its head depends on the batch that last ran"
        if not self.stages[-1][0]["has_final_norm"]:
            return "no norm of its last layer's stream gives what its head reads"
        return None

    def _judge_stream(self) -> None:
        layers = [layer for ranks in self.stages for layer in ranks[0]["stream"]["layers"]]
        if layers[-1]["proven"] is None:
            problem = _SPLIT if layers[-1]["partial"] else _UNPROVEN
            self._problems["resid_post", None] = problem if layers[-1]["items"] else _SEVERAL
        proofs = defaultdict(set)
        for layer in layers:
            if layer["proven"] is not None:
                proofs[layer["class"], tuple(layer["items"])].add(tuple(layer["proven"]))
        summing = {(one["class"], *one["partial"]) for one in layers if one["proven"] is not None}
        for layer in layers:
            number, of_its_kind = layer["number"], proofs[layer["class"], tuple(layer["items"])]
            if layer["calls"] != 1:
                self._problems["resid_post", number] = f"a step calls it {layer['calls']} times"
            elif layer["proven"] is not None or len(layer["items"]) == 1:
                self._items[number] = layer["proven"] or layer["items"]
            elif len(of_its_kind) == 1:
                self._items[number] = list(next(iter(of_its_kind)))
            else:
                self._problems["resid_post", number] = "its output does not show the stream"
            if partial := [
                item for item in self._items.get(number, ()) if item in layer["partial"]
            ]:
                self._items[number] = sorted(self._items[number], key=partial.__contains__)[::-1]
                self._partial_layers.add(number)
            if layer["partial"] and (
                (layer["class"], *layer["partial"]) not in summing or partial[1:]
            ):
                self._problems["resid_post", number] = _SPLIT

    def _judge_routers(self) -> None:
        for router in (router for ranks in self.stages for router in ranks[0]["routers"]):
            number, rule = router["number"], router["rule"]
            self.rules[number] = RoutingRule(**{**rule, "bias": rule["bias"] and (*rule["bias"],)})
            self._first_experts[number] = router["first_experts"]
            for name, problem in router["problems"].items():
                for site in ROUTER if name == "router" else (name,):
                    self._problems[site, number] = problem
            if router["needs_scaled_stream"] and self.stream_scale == 1:
                self._problems["expert_weights", number] = (
                    "vLLM in float16 leaves the routed scaling factor out, and so computes another "
                    "model; build the LLM with dtype='bfloat16'"
                )
        if not self.rules:
            for site in ROUTER:
                self._problems[site, None] = (
                    "its experts do not run in vLLM's fused MoE layer, where routers are tapped"
                    if self.is_moe
                    else "it is a dense model, with no routers"
                )
