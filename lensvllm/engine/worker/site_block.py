"""A worker's side of a block: tap the planned sites, change them, and record them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch

from lensvllm.engine.discovery.model import Probe
from lensvllm.engine.discovery.routers import tap_router
from lensvllm.engine.discovery.structure import as_items, given_items
from lensvllm.engine.monkeypatch import watch_module
from lensvllm.engine.point import Point
from lensvllm.engine.protocol import StagePlan, Tap
from lensvllm.engine.worker.block import StepWatcher
from lensvllm.engine.worker.edits.editor import Editor
from lensvllm.engine.worker.expert_math import ExpertMath
from lensvllm.engine.worker.model_runners import Batch
from lensvllm.engine.worker.recorder import Recorder
from lensvllm.engine.worker.site_access import Ranks, SiteAccess
from lensvllm.engine.worker.tap_backends.eager_hooks import keep_to_one_stream, unfuse_activations
from lensvllm.errors import UsageError
from lensvllm.plan.recording import FINAL
from lensvllm.plan.sites import Origin, site_named


class Observer(Protocol):
    """Something with taps of its own, which see the values after every change."""

    moe_layers: Collection[int]
    """The layers for which ``routed`` is called."""

    def attach(self, undo: ExitStack) -> None: ...
    def begin(self, batch: Batch) -> None: ...
    def routed(self, layer: int, hidden_states: torch.Tensor, ids: torch.Tensor) -> None: ...
    def end(self, batch: Batch) -> None: ...


class Tapper(StepWatcher):
    """Every rank has one. Ranks that do not record tap only what they must change or share."""

    def __init__(
        self,
        worker: Any,
        mark: str,
        tokens: str | None,
        plan: StagePlan,
        hooks: dict[int, Any],
        probe: Probe,
        undo: ExitStack,
    ) -> None:
        """``undo`` takes the spool away, so it must outlive the taps."""
        super().__init__(worker, mark, tokens)
        self.probe, self.ranks = probe, Ranks()
        self.observer: Observer | None = None
        self.editor = Editor(self, self.ranks, plan.edits, hooks)
        _refuse_unseen_changes(probe, plan, self.editor)
        is_recording = bool(plan.fields) and worker.rank == plan.ranks[0]
        self.recorder = Recorder(plan, self.device, undo) if is_recording else None
        self._taps_planned = [
            tap
            for tap in plan.taps
            if is_recording or self.editor.changes(tap) or _is_shared_work(tap)
        ]
        self._looks_inside_mlps = any(
            tap.site in ("mlp_hidden", "shared_expert_out")
            or site_named(tap.site).origin is Origin.MODULE
            for tap in plan.taps
        )
        self._fired: list[int] = []
        self._rows = 0

    def attach(self, undo: ExitStack) -> None:
        if self._looks_inside_mlps or self.observer:
            unfuse_activations(undo)
            keep_to_one_stream(undo, self.probe.structure)
        routed: dict[int, dict[str, int]] = defaultdict(dict)
        places: dict[tuple[str, bool], dict[int, Point]] = defaultdict(dict)
        for number, tap in enumerate(self._taps_planned):
            if tap.point is None:
                assert tap.layer is not None
                routed[tap.layer][tap.site] = number
            else:
                places[tap.point.module, tap.point.is_input][number] = tap.point
        for (name, is_input), points in places.items():
            for see in self._seers(points):
                _watch(undo, self.probe.structure.modules[name], is_input, see)
        for layer in {*routed, *(self.observer.moe_layers if self.observer else ())}:
            self._attach_router(undo, layer, routed[layer])
        if self.observer:
            self.observer.attach(undo)

    def begin(self, batch: Batch) -> None:
        self._fired = [0] * len(self._taps_planned)
        self._rows = batch.rows
        self.editor.begin(batch)
        if self.recorder:
            self.guard(self.recorder.begin, batch, self.schedule)
        if self.observer:
            self.guard(self.observer.begin, batch)

    def end(self, batch: Batch) -> None:
        if self._fired.count(1) != len(self._fired):
            number = next(number for number, count in enumerate(self._fired) if count != 1)
            raise RuntimeError(
                f"the tap for {self._taps_planned[number]} fired {self._fired[number]} times in "
                "one step, not once: the model ran by a path that bypasses it. Build the LLM "
                "with enforce_eager=True."
            )
        self.editor.end()
        if self.observer:
            self.guard(self.observer.end, batch)
        if self.recorder:
            self.guard(self.recorder.end, batch.request_ids, True)

    def skip(self) -> None:
        if self.recorder:
            self.recorder.skip(self.eager.always_eager)

    def _seers(self, points: dict[int, Point]) -> list[Any]:
        """What sees the taps of one module's input or output."""
        accesses = {n: SiteAccess(point, self.ranks, self.device) for n, point in points.items()}
        if any(self.editor.changes(self._taps_planned[number]) for number in points):
            # One tensor can have two names, so none is recorded until all are changed.
            return [self.tap(partial(self._see, accesses), in_step=True)]
        return [
            self.tap(partial(self._record_plain, number, self._taps_planned[number].slots, access))
            if access.point.is_plain and self.recorder
            else self.tap(partial(self._see, {number: access}), in_step=True)
            for number, access in accesses.items()
        ]

    def _record_plain(self, number: int, slots: Any, access: SiteAccess, given: Any) -> None:
        """The usual case, kept short: the stager adds the two halves of a stream as it copies."""
        assert self.recorder is not None
        point = access.point
        given = (given,) if isinstance(given, torch.Tensor) else given
        tensors = [given[item] for item in point.items]
        if any(tensor.shape != (self._rows, point.width) for tensor in tensors):
            tensors = [
                t[: self._rows].reshape(-1, point.width) for t in self._tensors(access, given)
            ]
        for name, slot in slots:
            self.recorder.put(name, slot, *tensors)
        self._fired[number] += 1

    def _see(self, accesses: dict[int, SiteAccess], given: Any) -> None:
        items = given if isinstance(given, dict) else as_items(given)
        views = [(self._taps_planned[n], a, self._tensors(a, items)) for n, a in accesses.items()]
        self.editor.change(views)
        for number, (tap, access, tensors) in zip(accesses, views, strict=True):
            if tap.slots and (self.schedule.wanted or not _is_shared_work(tap)):
                self._record(tap, access.read(tensors, slice(self._rows)))
            self._fired[number] += 1

    def _tensors(self, access: SiteAccess, given: Any) -> list[torch.Tensor]:
        assert self.batch is not None
        return access.tensors(given, self.batch.padded_rows)

    def _record(self, tap: Tap, rows: torch.Tensor) -> None:
        if self.recorder:
            for name, slot in tap.slots:
                self.guard(self.recorder.put, name, slot, rows)

    def _attach_router(self, undo: ExitStack, layer: int, numbers: dict[str, int]) -> None:
        experts, rule = self.probe.structure.experts[layer][0], self.probe.rule(layer)
        source, see_logits = self.probe.logits_source(layer), None
        if (number := numbers.pop("router_logits", None)) is not None:
            point = Point("the router", [source[1] if source else 0], rule.experts)
            (see_logits,) = self._seers({number: point})
            if source:
                watch_module(undo, source[0], after=see_logits)
        taps = {site: self._taps_planned[number] for site, number in numbers.items()}
        math = ExpertMath(experts) if "expert_output_norm" in taps else None
        # vLLM applies this factor to the experts' output; Transformers has it in the weights.
        scale = experts.runner.routed_scaling_factor
        reroute = self.editor.router(layer, rule, scale, sees_logits=source is None)
        observer = self.observer if self.observer and layer in self.observer.moe_layers else None

        def see_choice(weights: torch.Tensor, ids: torch.Tensor, hidden: torch.Tensor) -> None:
            # Some kernels ask for unsigned ids, for which torch has few operations.
            ids = ids.view(torch.int32) if ids.dtype is torch.uint32 else ids
            if reroute:
                self.attempt(reroute, weights, ids)
            if len(ids) != self._rows:
                weights, ids, hidden = (rows[: self._rows] for rows in (weights, ids, hidden))
            if math and self.schedule.wanted:
                outputs = self.ranks.add_up(math.outputs(hidden, ids))
                self._record(taps["expert_output_norm"], outputs.float().norm(dim=-1))
            if "expert_ids" in taps:
                scaled = weights if scale == 1 else weights.float() * scale
                self._record(taps["expert_ids"], ids)
                self._record(taps["expert_weights"], scaled)
            if observer:
                self.guard(observer.routed, layer, hidden, ids)
            for number in numbers.values():
                self._fired[number] += 1

        see = self.tap(see_choice, in_step=True)
        tap_router(undo, self, experts, None if source else see_logits, see)


def _watch(undo: ExitStack, module: Any, is_input: bool, see: Any) -> None:
    if is_input:
        watch_module(undo, module, lambda args, kwargs: see(given_items(args, kwargs)))
    else:
        watch_module(undo, module, after=see)


def _refuse_unseen_changes(probe: Probe, plan: StagePlan, editor: Editor) -> None:
    """Some modules' outputs are passed over by the model, or by what is read out of it."""
    gates = [source[0] for n in probe.structure.experts if (source := probe.logits_source(n))]
    reads_out = any(field.name == FINAL.name for field in plan.fields)
    for tap in plan.taps:
        if tap.point is None or tap.point.is_input or not editor.changes(tap):
            continue
        module = probe.structure.modules[tap.point.module]
        if module in gates:
            raise UsageError(
                f"{tap.site} may choose its experts before it returns, so a change to its output "
                "would not reach them. Change the site router_logits."
            )
        if reads_out and probe.final_norm in module.modules():
            raise UsageError(
                f"Log-probabilities and logits are read from the last layer's stream, so they "
                f"would miss a change to {tap.site}. Change resid_post, or take vLLM's logprobs."
            )


def _is_shared_work(tap: Tap) -> bool:
    """Whether recording it takes every rank."""
    if tap.point is None:
        return tap.site == "expert_output_norm"
    return bool(tap.slots) and (tap.point.parts is not None or tap.point.is_partial)
