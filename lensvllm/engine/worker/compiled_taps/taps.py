"""A worker's compiled taps: where they sit in the model, and the buffers that they fill."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.protocol import Point, TappedSite
from lensvllm.engine.taps import ModuleTap, RouterTap, Tap
from lensvllm.engine.worker.compiled_taps.buffers import ChoiceTap, RowsTap, TapBuffers
from lensvllm.engine.worker.compiled_taps.operator import call_tap
from lensvllm.engine.worker.interventions.routing_rule import TorchRule, must_choose_again
from lensvllm.plan.sites import Place

Callback = Callable[[list[torch.Tensor]], None]


class InstalledTaps:
    def __init__(
        self,
        model: DiscoveredModel,
        sites: Sequence[TappedSite],
        dtype: torch.dtype,
        rows: int,
        device: torch.device,
        records: bool,
    ) -> None:
        """``dtype`` is the stream's. The other arguments are those of ``TapBuffers``."""
        self.structure = model.structure
        self.numbers: dict[Place, int] = {}
        """A router's ids and weights share a tap."""
        self._kinds: list[RowsTap | ChoiceTap] = []
        self._at_modules: dict[tuple[Any, bool], tuple[int, Point]] = {}
        self._at_routers: dict[Any, tuple[int | None, int]] = {}
        for site in sites:
            if point := site.point:
                number = self._add(
                    (site.site, site.layer), RowsTap(point.width, dtype, point.scale)
                )
                self._place(number, self.structure.modules[point.module], point)
        named = {(site.site, site.layer) for site in sites}
        for layer in self.structure.experts:
            if ("expert_ids", layer) in named:
                self._add_router(model, layer, ("router_logits", layer) in named, device)
        self.buffers = TapBuffers(self._kinds, rows, device, records)

    @property
    def tapped_modules(self) -> set[Any]:
        return {module for module, _ in self._at_modules} | set(self._at_routers)

    def operator_taps(self) -> Iterator[Tap]:
        """What goes on the model. The compiler traces these, and finds only the operator."""
        for (module, _), (number, point) in self._at_modules.items():
            yield ModuleTap.at(module, point, partial(_call_on_items, number, point.items))
        for runner, (logits, choice) in self._at_routers.items():
            see_logits = None if logits is None else partial(call_tap, logits)
            yield RouterTap(runner, see_logits, partial(_call_on_choice, choice))

    def callbacks(self, taps: Iterable[Tap]) -> dict[int, list[Callback]]:
        """By number, what lets the operator stand in for the hooks of a block's own taps."""
        found: dict[int, list[Callback]] = defaultdict(list)
        for tap in taps:
            if isinstance(tap, ModuleTap):
                number, point = self._at_modules[tap.module, tap.before is not None]
                found[number].append(partial(_pass_to_module_tap, tap, point.items))
                continue
            logits, choice = self._at_routers[tap.runner]
            if tap.see_logits and logits is not None:
                found[logits].append(partial(_unpacked, tap.see_logits))
            found[choice].append(partial(_unpacked, tap.see_choice))
        return found

    def follow_rules(self, model: DiscoveredModel) -> None:
        """Training in place may have changed a router's bias."""
        for (site, layer), number in self.numbers.items():
            tap = self._kinds[number]
            if site == "expert_ids" and isinstance(tap, ChoiceTap) and tap.rule:
                tap.rule.set_bias(model.rule(layer or 0).bias)

    def _add(self, place: Place, kind: RowsTap | ChoiceTap) -> int:
        self.numbers[place] = len(self._kinds)
        self._kinds.append(kind)
        return self.numbers[place]

    def _place(self, number: int, module: Any, point: Point) -> None:
        assert not point.is_shared
        assert not point.earlier
        assert (module, point.is_input) not in self._at_modules
        self._at_modules[module, point.is_input] = number, point

    def _add_router(
        self, model: DiscoveredModel, layer: int, has_logits: bool, device: torch.device
    ) -> None:
        runner, rule = self.structure.experts[layer][0].runner, model.rule(layer)
        source, logits = model.logits_source(layer), None
        if has_logits:
            kind = RowsTap(rule.experts, torch.float32, is_logits=True)
            logits = self._add(("router_logits", layer), kind)
            if source:
                self._place(logits, source[0], Point("the router", [source[1]], rule.experts))
        own = TorchRule(rule, device) if must_choose_again(rule, source is None) else None
        choice = ChoiceTap(rule.top_k, logits, own, runner.routed_scaling_factor, source is None)
        number = self.numbers["expert_weights", layer] = self._add(("expert_ids", layer), choice)
        self._at_routers[runner] = None if source else logits, number


def _call_on_items(number: int, items: Any, given: Any) -> None:
    given = (given,) if isinstance(given, torch.Tensor) else given
    call_tap(number, *[given[item] for item in items])


def _call_on_choice(number: int, weights: torch.Tensor, ids: torch.Tensor, hidden: Any) -> None:
    call_tap(number, weights, ids)


def _pass_to_module_tap(tap: ModuleTap, items: Any, tensors: list[torch.Tensor]) -> None:
    given = dict(zip(items, tensors, strict=True))
    if tap.before:
        tap.before((), given)
    if tap.after:
        tap.after(given)


def _unpacked(function: Callable[..., None], tensors: list[torch.Tensor]) -> None:
    function(*tensors)
