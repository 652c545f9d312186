"""Learning an MoE layer's routing rule from one real forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from lensvllm.engine.discovery.structure import MoELayer, as_items, as_rows
from lensvllm.engine.monkeypatch import require
from lensvllm.engine.taps import ModuleTap, RouterTap, Tap, TapGuard
from lensvllm.plan.routing import SCORINGS, UNKNOWN, RoutingRule

LogitsSource = tuple[Any, int] | None
"""A module and an item of its output; or ``None`` for the logits that the router is given."""

_SCALE_NAMES = ("routed_scaling_factor", "moe_routed_scaling_factor", "route_scale")


class RouterFinder:
    def __init__(self, experts: MoELayer, guard: TapGuard, config: Any) -> None:
        require(experts.runner, "is_monolithic", "_apply_quant_method", "routed_scaling_factor")
        require(experts.runner, "router.top_k", "moe_config.num_logical_experts")
        require(experts.runner, "shared_experts", "moe_config.in_dtype")
        self.experts = experts
        self._guard = guard
        self._config = config
        self._count = int(experts.runner.moe_config.num_logical_experts)
        self._logits: list[tuple[LogitsSource, np.ndarray]] = []
        self._choices: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._rows = 0
        self._exact = True

    def taps(self) -> Iterator[Tap]:
        guarded, see_given = self._guard.guarded, partial(self._see_logits, None)
        yield RouterTap(self.experts.runner, guarded(see_given), guarded(self._see_choice))
        if self._routes_in_transformers:
            for module in self.experts.block.modules():
                yield ModuleTap(module, after=self._guard.guarded(partial(self._see_gate, module)))

    def conclude(self) -> None:
        """Set ``rule``, ``source`` and ``problems``, which says why a site cannot be had."""
        runner, self.source = self.experts.runner, None
        self.rule = replace(self._declared_rule(), scoring=UNKNOWN)
        self.problems: dict[str, str] = {}
        self._first_experts: list[int] = []
        if problem := self._choice_problem():
            self.problems["router"] = problem
            return
        weights, ids = (tensor.double().cpu().numpy() for tensor in self._choices[0])
        ids, weights = ids.astype(np.int64), weights * runner.routed_scaling_factor
        self._first_experts = ids[0, weights[0] >= weights[0].max() / 2].tolist()
        for (source, logits), rule in product(self._logits, self._plausible_rules()):
            if self._reproduces(rule, logits, ids, weights):
                self.source, self.rule = source, rule
                break
        else:
            if self._routes_in_transformers or not self._logits:
                self.problems["router_logits"] = "the gate's scores never reach vLLM's router"
        if self._configured_scale != 1 and self.rule.scale == 1:
            self.problems["expert_weights"] = (
                f"the config scales the weights by {self._configured_scale:g}, and vLLM does so "
                "somewhere that lensvllm cannot see"
            )

    def current_rule(self) -> RoutingRule:
        # Training in place may have changed the bias since discovery.
        return replace(self.rule, bias=self._bias())

    def findings(self) -> dict[str, Any]:
        runner = self.experts.runner
        # To stay inside float16, vLLM then divides the shared experts' output instead of scaling
        # the routed ones', and counts on the model to keep its whole stream at that scale.
        needs_scaled_stream = (
            runner.routed_scaling_factor != 1
            and runner.shared_experts is not None
            and runner.moe_config.in_dtype == torch.float16
        )
        return {
            "rule": vars(self.current_rule()),
            "problems": self.problems,
            "first_experts": self._first_experts,
            "needs_scaled_stream": bool(needs_scaled_stream),
        }

    @property
    def _routes_in_transformers(self) -> bool:
        """There the router is handed hidden states or weights in the place of logits."""
        custom = getattr(self.experts.runner.router, "custom_routing_function", None)
        return ".transformers." in getattr(getattr(custom, "func", custom), "__module__", "")

    @property
    def _configured_scale(self) -> float:
        scales = (getattr(self._config, name, None) for name in _SCALE_NAMES)
        return next((float(scale) for scale in scales if isinstance(scale, int | float)), 1.0)

    def _see_gate(self, module: Any, output: Any) -> None:
        for item, value in enumerate(as_items(output)):
            self._see_logits((module, item), value)

    def _see_logits(self, source: LogitsSource, value: Any) -> None:
        self._rows = self._guard.padded_rows
        logits = as_rows(value, self._rows, self._count)
        if logits is not None and logits.is_floating_point():
            self._logits.append((source, logits.double().cpu().numpy()))
            self._exact &= logits.dtype == torch.float32

    def _see_choice(self, weights: torch.Tensor, ids: torch.Tensor, _: torch.Tensor) -> None:
        self._choices.append((weights.clone(), ids.clone()))

    def _choice_problem(self) -> str | None:
        router = self.experts.runner.router
        if len(self._choices) != 1:
            return f"its router ran {len(self._choices)} times in one step, not once"
        if getattr(router, "zero_expert_type", None) is not None:
            return "its router rewrites the ids of zero-computation experts"
        weights, ids = self._choices[0]
        if ids.shape != (self._rows, router.top_k) or weights.shape != ids.shape:
            return (
                f"its router chose experts of shape {tuple(ids.shape)} for {self._rows} tokens "
                f"and top {router.top_k}, as with fused shared experts or sharded tokens"
            )
        if ids.long().min() < 0 or ids.long().max() >= self._count:
            return f"its router chose ids outside 0 to {self._count - 1}"
        return None

    def _bias(self) -> tuple[float, ...] | None:
        owners = [self.experts.runner.router]
        if self._routes_in_transformers:
            owners += self.experts.block.modules()
        for owner in owners:
            bias = getattr(owner, "e_score_correction_bias", None)
            if isinstance(bias, torch.Tensor) and bias.numel() == self._count:
                return tuple(bias.double().flatten().tolist())
        return None

    def _declared_rule(self) -> RoutingRule:
        runner = self.experts.runner
        router, groups, top_groups = runner.router, 1, 1
        if self._routes_in_transformers:
            groups, top_groups = (getattr(self._config, n, 1) for n in ("n_group", "topk_group"))
        elif getattr(router, "use_grouped_topk", True):
            groups = getattr(router, "num_expert_group", 1)
            top_groups = getattr(router, "topk_group", 1)
        return RoutingRule(
            experts=self._count,
            top_k=int(router.top_k),
            scoring=getattr(router, "scoring_func", "softmax"),
            renormalize=bool(getattr(router, "renormalize", True)),
            scale=float(getattr(router, "routed_scaling_factor", 1) * runner.routed_scaling_factor),
            groups=int(groups or 1),
            top_groups=int(top_groups or groups or 1),
            bias=self._bias(),
            recomputed=bool(runner.is_monolithic),
        )

    def _plausible_rules(self) -> Iterator[RoutingRule]:
        """The declared rule first. A custom routing function may not follow it."""
        rule = self._declared_rule()
        for grouped, scoring, renormalize, scale in product(
            (rule, replace(rule, groups=1, top_groups=1)),
            sorted(SCORINGS, key=lambda scoring: scoring != rule.scoring),
            (rule.renormalize, not rule.renormalize),
            (rule.scale, self._configured_scale, 1.0),
        ):
            yield replace(grouped, scoring=scoring, renormalize=renormalize, scale=scale)

    def _reproduces(
        self, rule: RoutingRule, logits: np.ndarray, ids: np.ndarray, weights: np.ndarray
    ) -> bool:
        tolerance = 1e-3 if self._exact and self._choices[0][0].dtype == torch.float32 else 5e-2
        if rule.experts % rule.groups:
            return False
        if not np.allclose(rule.weights(logits, ids), weights, rtol=tolerance, atol=1e-4):
            return False
        ranking = rule.ranking(logits)
        cut = np.sort(ranking, -1)[:, -rule.top_k]
        agrees = np.take_along_axis(ranking, ids, -1).min(-1) >= cut - np.abs(cut) * tolerance / 4
        # Two groups can tie in half precision, and the engine may then take either.
        return bool(agrees.mean() > 0.75)
